"""A target network."""

from typing import Any, Self

import equinox as eqx
import optax
from jaxtyping import PyTree

from leo.checks import require_fraction, typed
from leo.nets.network import Frozen, Goals, Network, trainable


class _FrozenCopy(Frozen):
    network: Any


class WithTarget(Network):
    """An `online` network with a target network, which objectives bootstrap from.

    Before each gradient step the target is updated by Polyak averaging with step size `rate`. Calls and attribute
    lookups are forwarded to `online`.
    """

    online: Any
    lagging: _FrozenCopy
    rate: float = eqx.field(static=True)

    @typed
    def __init__(self, online: Network, rate: float) -> None:
        require_fraction(rate=rate)
        self.online, self.lagging, self.rate = online, _FrozenCopy(online), rate

    @property
    def target(self) -> Any:
        """The target network."""
        return self.lagging.network

    def for_bootstrap(self) -> Any:
        return self.target

    @typed
    def track(self, obs: PyTree, goal: Goals) -> Self:
        online = self.online.track(obs, goal)
        (new, rest), old = eqx.partition(online, trainable(online)), eqx.filter(self.target, trainable(online))
        target = eqx.combine(optax.incremental_update(new, old, self.rate), rest)
        return eqx.tree_at(lambda pair: (pair.online, pair.lagging.network), self, (online, target))

    def __call__(self, *inputs: Any) -> Any:
        return self.online(*inputs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "online":
            raise AttributeError(name)
        return getattr(self.online, name)
