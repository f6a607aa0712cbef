"""Array helpers that the losses share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike


def to_float(x: ArrayLike) -> Array:
    """Convert `x` to a floating-point array. Rewards and masks are often boolean."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)


def weighted_mean(x: Array, weight: ArrayLike | None) -> Array:
    """`sum(weight * x) / sum(weight)`, or 0 if all weights are 0."""
    if weight is None:
        return x.mean()
    weight = jnp.broadcast_to(to_float(weight), x.shape)
    total = weight.sum()
    return (weight * x).sum() / jnp.where(total > 0, total, 1)


def mean_over_goals(error: Array, row_weight: ArrayLike | None, goal_weight: ArrayLike | None = None) -> Array:
    """The mean of `error`, of shape [*batch, goals], with optional weights for samples and goals."""
    if goal_weight is None:
        return weighted_mean(error.mean(axis=-1), row_weight)
    sample_weight = 1.0 if row_weight is None else to_float(row_weight)[..., None]
    return weighted_mean(error, sample_weight * jnp.broadcast_to(to_float(goal_weight), error.shape))


def scale_gradient(x: Array, scale: ArrayLike) -> Array:
    """The identity on `x`, whose gradient is multiplied elementwise by `scale`."""
    constant = jax.lax.stop_gradient(x)
    return constant + (x - constant) * scale
