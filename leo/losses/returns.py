"""Multi-step returns."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Shaped

from leo.checks import typed
from leo.losses.reduce import to_float

_EPSILON = 1e-12


@typed
def lambda_returns(
    reward: Shaped[ArrayLike, "time *rest"],
    discount: Shaped[ArrayLike, "time *rest"],
    next_value: Float[ArrayLike, "time *rest"],
    lambda_: Shaped[ArrayLike, "..."],
) -> Float[Array, "time *rest"]:
    """`G[t] = reward[t] + discount[t] * ((1 - lambda_[t]) * next_value[t] + lambda_[t] * G[t + 1])`.

    The last step bootstraps fully, and no gradient flows through the result. With maximal Q-values as `next_value`
    this is Peng's Q(λ), which underestimates optimal values where the actions taken were not greedy.

    Args:
        reward: The reward of each step.
        discount: γ, or 0 where the return ends.
        next_value: The value of the state after each step.
        lambda_: A scalar, or an array whose axes are the leading axes of `reward`. 0 cuts the trace.

    >>> import numpy as np
    >>> lambda_returns(np.array([0.0, 1.0]), np.array([0.5, 0.0]), np.array([0.5, 0.9]), 0.5).tolist()
    [0.375, 1.0]
    """
    reward, discount, next_value, trace = map(to_float, (reward, discount, next_value, lambda_))
    trace = jnp.broadcast_to(trace.reshape(trace.shape + (1,) * (reward.ndim - trace.ndim)), reward.shape)

    def step(next_return: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, discount, next_value, trace = inputs
        result = reward + discount * ((1 - trace) * next_value + trace * next_return)
        return result, result

    last = next_value[-1].astype(jnp.result_type(reward, discount, next_value, trace))
    _, returns = jax.lax.scan(step, last, (reward, discount, next_value, trace), reverse=True)
    return jax.lax.stop_gradient(returns)


@typed
def td_error_trace(
    value: Float[ArrayLike, "time *rest"], one_step_target: Float[ArrayLike, "time *rest"], gamma: float
) -> Float[Array, "time *rest"]:
    """A factor for λ that shortens a binary goal's trace before each step that moves away from that goal.

        steps_lost[t] = max(1 - one_step_target[t] / value[t], 0) / (1 - gamma)
        factor[t] = exp(-steps_lost[t + 1])

    It is a soft version of the cut in Watkins's Q(λ), with the TD error in place of the action's advantage, so it needs
    no further forward pass. In a stochastic environment it also cuts unlucky steps, which overestimates values unless λ
    is annealed to 0.

    Args:
        value: The value of the state before each step, in [0, 1].
        one_step_target: `reward + discount * next_value`.
        gamma: The discount factor. At 1, any negative TD error cuts the trace.
    """
    value = jnp.asarray(value)
    steps_lost = jax.nn.relu(value - one_step_target) / ((1 - gamma) * value + _EPSILON)
    return jax.lax.stop_gradient(jnp.exp(-jnp.roll(steps_lost, -1, axis=0)))


@typed
def generalised_advantages(
    reward: Shaped[ArrayLike, "time *rest"],
    discount: Shaped[ArrayLike, "time *rest"],
    value: Float[ArrayLike, "time *rest"],
    next_value: Float[ArrayLike, "time *rest"],
    lambda_: Shaped[ArrayLike, "..."],
) -> Float[Array, "time *rest"]:
    """Generalised advantage estimates (Schulman et al., 2016): `lambda_returns(...) - value`, without a gradient."""
    return jax.lax.stop_gradient(lambda_returns(reward, discount, next_value, lambda_) - value)
