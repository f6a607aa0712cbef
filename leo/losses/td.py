"""The tuned all-goals TD loss, and its terms."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Shaped

from leo.checks import typed
from leo.losses.bounded import BoundedMask, is_mixed, to_value, value_scale, where_bounded
from leo.losses.reduce import scale_gradient, to_float
from leo.losses.regression import Regression, natural_loss

ACTION_GAP = 0.85
INVERSE_VALUE_EXPONENT = 0.5
_VALUE_EPSILON = 0.01  # bounds the inverse-value weight


@typed
def all_goals_td_loss(
    logit: Float[ArrayLike, "*batch goals"],
    target: Shaped[ArrayLike, "*batch goals"],
    value: Float[ArrayLike, "*batch goals"],
    row_weight: Shaped[ArrayLike, "*batch"] | None = None,
    *,
    bounded: BoundedMask = True,
    action_gap: Float[ArrayLike, ""] | float = ACTION_GAP,
    inverse_value_exponent: Float[Array, ""] | float = INVERSE_VALUE_EXPONENT,
    regression: Regression = natural_loss,
) -> Float[Array, ""]:
    """The loss of `leo_pqn`: cross-entropy towards advantage-learning targets, weighted by inverse value.

    With `Q = sigmoid(logit)` and `V = value`, the gradient of each goal's term with respect to `logit` is

        (Q - y) * (V + 0.01) ** -inverse_value_exponent,   where y = max(target - action_gap * max(V - Q, 0), 0).

    The weight scales the gradient only, so the returned loss is the unweighted mean. A real-reward goal has
    `Q = logit`, squared error and an unclipped `y`. Its weight is 1, or in a mixed set `real_reward_weight`.

    Args:
        logit: Each goal's output for the action taken, before any sigmoid. Only this receives a gradient.
        target: `reward + discount * max_a Q(s', g, a)`, or the result of `lambda_returns`.
        value: `max_a Q(s, g, a)`, from the parameters that `target` was computed with.
        row_weight: The relative weight of each sample.
        bounded: Whether the goals are binary, or a mask over the goals of a mixed set.
        action_gap: See `advantage_learning_target`.
        inverse_value_exponent: See `inverse_value_weight`.
        regression: The loss from `logit` to `y`. With `squared_error`, `action_gap=0` and
            `inverse_value_exponent=0`, the result equals `all_goals_loss`.
    """
    logit = jnp.asarray(logit)
    target = advantage_learning_target(target, to_value(logit, bounded), value, action_gap, bounded)
    weight = where_bounded(
        bounded,
        inverse_value_weight(where_bounded(bounded, value, 1.0), inverse_value_exponent),
        real_reward_weight(value, bounded),
    )
    return regression(scale_gradient(logit, weight), target, row_weight, bounded)


@typed
def advantage_learning_target(
    target: Shaped[ArrayLike, "*shape"],
    q: Float[ArrayLike, "*shape"],
    value: Float[ArrayLike, "*shape"],
    action_gap: Float[ArrayLike, ""] | float = ACTION_GAP,
    bounded: BoundedMask = True,
) -> Float[Array, "*shape"]:
    """The advantage-learning target `target - action_gap * max(value - q, 0)`, clipped at 0 where `bounded`.

    At the fixed point the optimal values are unchanged and the gaps between actions grow by `1 / (1 - action_gap)`,
    so approximation error changes the greedy action less often. See Bellemare et al., "Increasing the Action Gap: New
    Operators for Reinforcement Learning" (2016). No gradient flows through the result.

    Args:
        target: The Q-learning target.
        q: `Q(s, g, a)` of the action taken.
        value: `max_a Q(s, g, a)`.
        action_gap: The paper's α, in [0, 1).
        bounded: Which goals are binary.

    >>> float(advantage_learning_target(0.5, q=0.25, value=0.75, action_gap=0.5))
    0.25
    """
    target = to_float(target) - action_gap * jax.nn.relu(jnp.asarray(value) - q)
    return jax.lax.stop_gradient(where_bounded(bounded, jax.nn.relu(target), target))


@typed
def inverse_value_weight(
    value: Float[ArrayLike, "*shape"], exponent: Float[Array, ""] | float = INVERSE_VALUE_EXPONENT
) -> Float[Array, "*shape"]:
    """The weight `(value + 0.01) ** -exponent` of a binary goal's error. No gradient flows through it.

    A distant goal has a small value and small gaps between actions, so it needs a smaller absolute error than a near
    one. At `exponent=1` the relative error is minimised.

    Args:
        value: `max_a Q(s, g, a)`, in [0, 1].
        exponent: 0 weights all goals equally.

    >>> float(inverse_value_weight(0.24, exponent=0.5))
    2.0
    """
    return (jax.lax.stop_gradient(jnp.asarray(value)) + _VALUE_EPSILON) ** -exponent


@typed
def real_reward_weight(value: Float[ArrayLike, "*batch goals"], bounded: BoundedMask) -> Float[Array, "*batch goals"]:
    """The weight that balances real-reward goals against the binary goals that share their trunk.

    For a real-reward goal in a mixed set it is `max(sqrt(binary_count / real_count), 1) / value_scale**2`, and
    otherwise 1. The denominator makes the trunk's gradient independent of the reward's scale, like the target
    normalisation of PopArt (van Hasselt et al., 2016). The numerator gives both kinds of goal an equal gradient norm,
    if the goals' gradients are independent.

    Args:
        value: State values, as in `value_scale`.
        bounded: Which goals are binary.
    """
    value = jnp.asarray(value)
    if not is_mixed(bounded):
        return jnp.ones_like(value)
    binary_count = to_float(jnp.broadcast_to(jnp.asarray(bounded), value.shape)).sum(axis=-1, keepdims=True)
    count_ratio = binary_count / jnp.maximum(value.shape[-1] - binary_count, 1)
    return where_bounded(bounded, 1.0, jnp.sqrt(jnp.maximum(count_ratio, 1)) / value_scale(value, bounded) ** 2)
