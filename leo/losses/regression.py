"""Regression losses from network outputs to value targets.

Each takes outputs before any sigmoid, their targets, the samples' weights, and which goals are binary.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float

from leo.checks import UsageError
from leo.losses.bounded import BoundedMask, to_value, where_bounded
from leo.losses.reduce import mean_over_goals, to_float
from leo.losses.values import chosen_action_loss

GoalValues = Float[Array, "*batch goals"]
Regression = Callable[[GoalValues, GoalValues, ArrayLike | None, BoundedMask], Float[Array, ""]]


def squared_error(
    out: GoalValues, target: GoalValues, weight: ArrayLike | None, bounded: BoundedMask
) -> Float[Array, ""]:
    """The mean of `0.5 * (to_value(out) - target)**2`, as in the LEO paper."""
    return chosen_action_loss(to_value(out, bounded), target, weight)


def natural_loss(
    out: GoalValues, target: GoalValues, weight: ArrayLike | None, bounded: BoundedMask
) -> Float[Array, ""]:
    """Binary cross-entropy for binary goals, and half the squared error for real-reward goals.

    For both kinds the gradient with respect to `out` is `to_value(out) - target`. Unlike that of `squared_error`, it
    does not vanish for the small values of distant goals.
    """
    target = jax.lax.stop_gradient(to_float(target))
    binary_error = jnp.asarray(optax.sigmoid_binary_cross_entropy(out, target))
    return mean_over_goals(where_bounded(bounded, binary_error, 0.5 * (out - target) ** 2), weight)


def cross_entropy(
    out: GoalValues, target: GoalValues, weight: ArrayLike | None, bounded: BoundedMask
) -> Float[Array, ""]:
    """`natural_loss`, which raises `UsageError` if no goal is binary."""
    if bounded is False:
        raise UsageError("Cross-entropy fits values in [0, 1] only. Goals with real rewards need squared_error.")
    return natural_loss(out, target, weight, bounded)
