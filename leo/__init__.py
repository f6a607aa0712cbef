"""All-goals reinforcement learning in JAX and Equinox. Each name in `__init__.pyi` is imported at its first use."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
