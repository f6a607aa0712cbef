"""The base classes of networks and trunks."""

import abc
from typing import Any, Self

import equinox as eqx
import jax
from jaxtyping import Array, Float, Integer, PyTree

from leo.checks import UsageError, typed

Goals = Integer[Array, " batch"]


class Frozen(eqx.Module):
    """A submodule that the optimiser does not update."""


class Trunk(eqx.Module):
    """Maps each input of a batch to `width` features."""

    width: eqx.AbstractVar[int]

    @abc.abstractmethod
    def __call__(self, inputs: PyTree) -> Float[Array, "batch width"]:
        """Compute the features of each input."""

    def track(self, inputs: PyTree) -> Self:
        """Return the trunk with its running input statistics, if any, updated from `inputs`."""
        return self


class Network(eqx.Module):
    """A model that a `Learner` can train. All of its methods take a batch."""

    def track(self, obs: PyTree, goal: Goals) -> Self:
        """Return the network with its running input statistics updated. By default each trunk tracks `obs`."""
        is_leaf = _make_type_check(Trunk | Frozen)
        return jax.tree.map(lambda x: x.track(obs) if isinstance(x, Trunk) else x, self, is_leaf=is_leaf)

    def for_bootstrap(self) -> Any:
        """The network that targets are computed from: this one, unless it is a `WithTarget`."""
        return self


def find_modules[Module](tree: PyTree, kind: type[Module]) -> list[Module]:
    """Find the outermost modules of type `kind` in `tree`, outside any `Frozen` module."""
    return [x for x in jax.tree.leaves(tree, is_leaf=_make_type_check(kind | Frozen)) if isinstance(x, kind)]


def find_network_modules(tree: PyTree, kind: Any) -> list[Any]:
    """`find_modules`, without the copies in a `Learner`'s optimiser state, which has the structure of its network."""

    def is_learner(node: object) -> bool:
        return hasattr(node, "opt_state")

    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind | Network | Frozen) or is_learner(x))
    return find_modules([node.network if is_learner(node) else node for node in nodes], kind)


@typed
def trainable(network: PyTree) -> PyTree:
    """A filter for `eqx.partition`: True for the floating-point arrays outside any `Frozen` module."""
    return jax.tree.map(eqx.is_inexact_array, network, is_leaf=_make_type_check(Frozen))


def stop_gradient[Tree](tree: Tree) -> Tree:
    """Apply `jax.lax.stop_gradient` to the array leaves of `tree`."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, tree)


def require_pure(module: PyTree) -> None:
    """Raise `UsageError` for Equinox layers that need a PRNG key or mutable state."""
    if any(layer.p and not layer.inference for layer in find_modules(module, eqx.nn.Dropout)):
        raise make_stateful_layer_error("Dropout")
    if stateful := find_modules(module, eqx.nn.StateIndex):
        raise make_stateful_layer_error(f"BatchNorm or another layer with an {type(stateful[0]).__name__}")


def make_stateful_layer_error(layer: str) -> UsageError:
    """Make the error for an unsupported stochastic or stateful `layer`."""
    return UsageError(
        f"The network has {layer}, but networks receive no PRNG key or mutable state, because acting and training "
        "must compute the same values. Use LayerNorm, weight decay, or leo.nets.InputNorm."
    )


def _make_type_check(kind: Any) -> Any:
    return lambda x: isinstance(x, kind)
