"""Private copies of Craftax's modules with some functions replaced. The installed package is not modified."""

import importlib.util
from types import SimpleNamespace
from typing import Any

import jax

from leo.envs.craftax.choice import choice


def load_patched_module(name: str) -> Any:
    """A private copy of the module `name`, in which `jax.random.choice` is the faster `choice`."""
    spec: Any = importlib.util.find_spec(name)
    module: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.jax = patch_namespace(jax, random=patch_namespace(jax.random, choice=choice))
    return module


def patch_namespace(module: Any, **replacements: Any) -> SimpleNamespace:
    """A copy of the attributes of `module`, with `replacements`."""
    return SimpleNamespace(**vars(module) | replacements)
