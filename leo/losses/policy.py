"""Losses on policies: those of PPO, and policy distillation."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Integer, Shaped

from leo.checks import typed
from leo.losses.reduce import weighted_mean


@typed
def log_prob(
    logits: Float[ArrayLike, "*batch actions"], action: Integer[ArrayLike, "*batch"]
) -> Float[Array, "*batch"]:
    """The log-probability of each action under `softmax(logits)`."""
    return jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.asarray(action)[..., None], axis=-1)[..., 0]


@typed
def entropy(
    logits: Float[ArrayLike, "*batch actions"], weight: Shaped[ArrayLike, "*batch"] | None = None
) -> Float[Array, ""]:
    """The mean entropy of `softmax(logits)`, weighted by `weight`."""
    log_p = jax.nn.log_softmax(logits)
    return weighted_mean(-(jnp.exp(log_p) * log_p).sum(axis=-1), weight)


@typed
def ppo_policy_loss(
    log_prob: Float[ArrayLike, "*batch"],
    old_log_prob: Float[ArrayLike, "*batch"],
    advantage: Float[ArrayLike, "*batch"],
    clip: Float[ArrayLike, ""],
    weight: Shaped[ArrayLike, "*batch"] | None = None,
) -> Float[Array, ""]:
    """PPO's clipped surrogate loss (Schulman et al., 2017): the mean of `-min(ratio * A, clip(ratio, 1 ± clip) * A)`.

    Args:
        log_prob: The log-probability of the action taken. `ratio` is `exp(log_prob - old_log_prob)`.
        old_log_prob: The same under the policy that collected the data.
        advantage: `A` is this, normalised to zero mean and unit variance over the batch.
        clip: The clipping range of `ratio`.
        weight: The relative weight of each sample.
    """
    advantage, old_log_prob = jax.lax.stop_gradient((jnp.asarray(advantage), jnp.asarray(old_log_prob)))
    centred = advantage - weighted_mean(advantage, weight)
    advantage = centred / (jnp.sqrt(weighted_mean(centred**2, weight)) + 1e-8)
    ratio = jnp.exp(log_prob - old_log_prob)
    return -weighted_mean(jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage), weight)


@typed
def clipped_value_loss(
    value: Float[ArrayLike, "*batch"],
    old_value: Float[ArrayLike, "*batch"],
    target: Float[ArrayLike, "*batch"],
    clip: Float[ArrayLike, ""],
    weight: Shaped[ArrayLike, "*batch"] | None = None,
) -> Float[Array, ""]:
    """The mean of `0.5 * max((value - target)**2, (clip(value, old_value ± clip) - target)**2)`."""
    old_value, target = jax.lax.stop_gradient((jnp.asarray(old_value), jnp.asarray(target)))
    clipped = jnp.clip(value, old_value - clip, old_value + clip)
    return weighted_mean(0.5 * jnp.maximum((value - target) ** 2, (clipped - target) ** 2), weight)


@typed
def policy_cloning_loss(
    logits: Float[ArrayLike, "*batch actions"],
    teacher_q: Float[ArrayLike, "*batch actions"],
    temperature: Float[ArrayLike, ""] | int = 0.0,
    weight: Shaped[ArrayLike, "*batch"] | None = None,
) -> Float[Array, ""]:
    """The cross-entropy of the policy towards `softmax(teacher_q / temperature)`, or at 0 towards the argmax.

    `teacher_q` receives no gradient. `weight` is the relative weight of each sample.
    """
    teacher_q, is_soft = jax.lax.stop_gradient(jnp.asarray(teacher_q)), jnp.asarray(temperature) > 0
    greedy = jax.nn.one_hot(teacher_q.argmax(axis=-1), teacher_q.shape[-1])
    target = jnp.where(is_soft, jax.nn.softmax(teacher_q / jnp.where(is_soft, temperature, 1.0)), greedy)
    return weighted_mean(-(target * jax.nn.log_softmax(logits)).sum(axis=-1), weight)
