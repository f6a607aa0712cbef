"""Wrappers that turn Equinox and Flax Linen modules into trunks."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from leo.checks import typed
from leo.fields import to_vector
from leo.nets.network import Trunk, make_stateful_layer_error, require_pure


class VectorTrunk(Trunk):
    """Wraps a vector-to-vector `module`, such as `eqx.nn.MLP`, which is applied to `to_vector` of each input."""

    module: Callable[[Array], Array]
    width: int = eqx.field(static=True)

    @typed
    def __init__(self, module: Callable[..., Array], example: PyTree) -> None:
        require_pure(module)
        self.module = module
        self.width = eqx.filter_eval_shape(lambda f, x: f(to_vector(x)), module, example).shape[-1]

    @typed
    def __call__(self, inputs: PyTree) -> Float[Array, "batch {self.width}"]:
        return jax.vmap(lambda sample: self.module(to_vector(sample)))(inputs)


class _Linen(eqx.Module):
    module: Any = eqx.field(static=True)
    params: PyTree

    def __call__(self, x: Array) -> Array:
        return self.module.apply({"params": self.params}, x)


@typed
def linen_trunk(module: Any, example: PyTree, *, key: PRNGKeyArray) -> VectorTrunk:
    """Wrap a vector-to-vector Flax Linen `module` as a trunk, initialised with `key` for inputs like `example`."""
    from flax.errors import InvalidRngError

    variables = module.init(key, to_vector(example))
    if collections := sorted(set(variables) - {"params"}):
        raise make_stateful_layer_error(f"BatchNorm or another layer with {collections[0]}")
    try:
        return VectorTrunk(_Linen(module, variables["params"]), example)
    except InvalidRngError as error:
        raise make_stateful_layer_error("Dropout or another stochastic layer") from error
