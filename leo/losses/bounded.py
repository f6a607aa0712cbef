"""The two kinds of goal. A binary goal's value is bounded by [0, 1], and a real-reward goal's value is unbounded."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from leo.checks import typed
from leo.losses.reduce import to_float

# A bool if all goals are of one kind. For a mixed set, a mask that broadcasts against [*batch, goals].
BoundedMask = bool | Sequence[bool] | Bool[ArrayLike, "..."]


def is_mixed(bounded: BoundedMask) -> bool:
    """Whether `bounded` is a mask, rather than one bool for all goals."""
    return not isinstance(bounded, bool)


def where_bounded(bounded: BoundedMask, if_bounded: ArrayLike, if_unbounded: ArrayLike) -> Array:
    """Select `if_bounded` for binary goals, and `if_unbounded` for real-reward goals."""
    if not is_mixed(bounded):
        return jnp.asarray(if_bounded if bounded else if_unbounded)
    return jnp.where(*jnp.broadcast_arrays(jnp.asarray(bounded), if_bounded, if_unbounded))


@typed
def to_value(out: Float[ArrayLike, "*shape"], bounded: BoundedMask) -> Float[Array, "*shape"]:
    """Convert network outputs to values: `sigmoid(out)` where `bounded`, and `out` elsewhere."""
    return where_bounded(bounded, jax.nn.sigmoid(out), out)


@typed
def value_scale(value: Float[ArrayLike, "*batch goals"], bounded: BoundedMask) -> Float[Array, "*batch goals"]:
    """The magnitude of each goal's values, for normalising its errors. No gradient flows through it.

    It is 1 for a binary goal. For a real-reward goal it is the root mean square of `value` over the batch, and at
    least 1.

    Args:
        value: State values. A scale computed from the targets would correlate with them, and bias the regression.
        bounded: Which goals are binary.
    """
    value = jax.lax.stop_gradient(jnp.asarray(value))
    is_real, batch_axes = jnp.broadcast_to(~jnp.asarray(bounded), value.shape), tuple(range(value.ndim - 1))
    square_sum, count = (x.sum(batch_axes, keepdims=True) for x in (jnp.where(is_real, value**2, 0), to_float(is_real)))
    return jnp.where(is_real, jnp.sqrt(jnp.maximum(square_sum / jnp.maximum(count, 1), 1)), 1)
