"""Losses on Q-values and state values."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Integer, Shaped

from leo.checks import typed
from leo.losses.policy import log_prob
from leo.losses.reduce import mean_over_goals, to_float


@typed
def all_goals_loss(
    q: Float[ArrayLike, "*batch goals actions"],
    action: Integer[ArrayLike, "*batch"],
    reward: Shaped[ArrayLike, "*batch goals"],
    discount: Shaped[ArrayLike, "*batch goals"],
    next_q: Float[ArrayLike, "*batch goals actions"],
) -> Float[Array, ""]:
    """One-step Q-learning for all goals, as in the LEO paper. `all_goals_td_loss` is the tuned variant.

    The mean of `0.5 * (q[..., action] - stop_gradient(reward + discount * max(next_q)))**2`.

    Args:
        q: `Q(s, g, a)`.
        action: The action taken.
        reward: Each goal's reward.
        discount: γ, or 0 where the goal was achieved or the episode terminated.
        next_q: `Q(s', g, a)`.

    >>> import numpy as np
    >>> q = np.array([[0.0, 0.5], [0.0, 0.25]])  # two goals, two actions
    >>> float(all_goals_loss(q, 1, np.array([1.0, 0.0]), np.array([0.0, 1.0]), q))
    0.0625
    """
    chosen = jnp.take_along_axis(jnp.asarray(q), jnp.asarray(action)[..., None, None], axis=-1)[..., 0]
    return chosen_action_loss(chosen, to_float(reward) + to_float(discount) * jnp.max(next_q, axis=-1))


@typed
def chosen_action_loss(
    q: Float[ArrayLike, "*batch goals"],
    target: Shaped[ArrayLike, "*batch goals"],
    row_weight: Shaped[ArrayLike, "*batch"] | None = None,
    goal_weight: Shaped[ArrayLike, " goals"] | None = None,
) -> Float[Array, ""]:
    """The weighted mean of `0.5 * (q - target)**2`, or 0 if all weights are 0.

    Args:
        q: Each goal's Q-value for the action taken.
        target: The regression target. It receives no gradient.
        row_weight: The relative weight of each sample.
        goal_weight: The relative weight of each goal.
    """
    error = jnp.asarray(q) - jax.lax.stop_gradient(to_float(target))
    return mean_over_goals(0.5 * error**2, row_weight, goal_weight)


@typed
def chosen_action_cross_entropy(
    logit: Float[ArrayLike, "*batch goals"],
    target: Shaped[ArrayLike, "*batch goals"],
    row_weight: Shaped[ArrayLike, "*batch"] | None = None,
    goal_weight: Shaped[ArrayLike, " goals"] | None = None,
) -> Float[Array, ""]:
    """The weighted mean of `-target * log(q) - (1 - target) * log(1 - q)`, where `q = sigmoid(logit)`.

    The arguments are those of `chosen_action_loss`, with `target` in [0, 1]. The minimum is the same, but the gradient
    with respect to `logit`, `q - target`, does not vanish for small values.
    """
    error = optax.sigmoid_binary_cross_entropy(jnp.asarray(logit), jax.lax.stop_gradient(to_float(target)))
    return mean_over_goals(jnp.asarray(error), row_weight, goal_weight)


@typed
def cql_loss(
    logits: Float[ArrayLike, "*batch goals actions"],
    action: Integer[ArrayLike, "*batch"],
    row_weight: Shaped[ArrayLike, "*batch"] | None = None,
) -> Float[Array, ""]:
    """The conservative Q-learning regulariser: the mean of `logsumexp(logits) - logits[..., action]`.

    It lowers the values of actions that an offline data set lacks. See Kumar et al., "Conservative Q-Learning for
    Offline Reinforcement Learning" (2020).

    Args:
        logits: The outputs for all goals and actions, before any sigmoid.
        action: The action taken.
        row_weight: The relative weight of each sample.
    """
    actions = jnp.broadcast_to(jnp.asarray(action)[..., None], jnp.shape(logits)[:-1])
    return -mean_over_goals(log_prob(logits, actions), row_weight)


@typed
def value_cloning_loss(
    value: Float[ArrayLike, "*batch"],
    teacher_q: Float[ArrayLike, "*batch actions"],
    weight: Shaped[ArrayLike, "*batch"] | None = None,
) -> Float[Array, ""]:
    """The mean of `0.5 * (value - max(teacher_q))**2`, weighted by `weight`. `teacher_q` receives no gradient."""
    return chosen_action_loss(jnp.asarray(value)[..., None], jnp.max(teacher_q, axis=-1, keepdims=True), weight)
