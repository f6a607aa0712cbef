"""An objective for continuous actions, based on TD3 (Fujimoto et al., 2018)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from leo import losses
from leo.agents.agent import Metrics
from leo.agents.objectives.objective import Objective
from leo.agents.relabel import Labels
from leo.agents.stream import Minibatch, Rows, Stream
from leo.checks import typed
from leo.losses.bounded import is_mixed
from leo.losses.reduce import mean_over_goals, scale_gradient
from leo.nets import WithTarget
from leo.nets.network import stop_gradient


class TD3Target(NamedTuple):
    """The terms of a one-step target, and the noise on its next action."""

    reward: Float[Array, "rows goals"]
    discount: Float[Array, "rows goals"]
    noise: Float[Array, "rows 1 axes"]


class TD3(Objective[TD3Target]):
    """Twin critics that bootstrap from the minimum of their target networks, and an actor that maximises the first.

    The actor maximises the critic's output before the sigmoid, so its gradient does not vanish for distant goals.

    Attributes:
        gamma: The discount factor.
        smoothing: The standard deviation of the target policy's noise, which is clipped at 2.5 times this.
        action_penalty: The weight of the actor's squared output before the tanh, which keeps it from saturating.
        bc_weight: The weight of the actor's behaviour-cloning loss (TD3+BC), for offline data.
    """

    gamma: float
    smoothing: float = 0.2
    action_penalty: float = 1e-3
    bc_weight: float = 0.0

    @typed
    def all_goals_rows(self, stream: Stream, key: PRNGKeyArray) -> Rows[TD3Target]:
        """One sample per transition, with targets for every goal, for an `AllGoalsControl`."""
        noise = self._sample_noise((*stream.goal.shape, 1, stream.action.shape[-1]), key)
        return stream.rows(TD3Target(*stream.reward_and_discount(self.gamma), noise))

    @typed
    def rows(self, stream: Stream, labels: Labels, key: PRNGKeyArray) -> Rows[TD3Target]:
        """One sample for each of `labels`, for a `GoalControl`."""
        reward, discount = (x[..., None] for x in stream.reward_and_discount(self.gamma, labels.goal))
        return labels.rows(
            TD3Target(reward, discount, self._sample_noise((*reward.shape, stream.action.shape[-1]), key))
        )

    @typed
    def loss(self, network: WithTarget, batch: Minibatch[TD3Target]) -> tuple[Float[Array, ""], Metrics]:
        """The sum of the critic and actor losses. Each has a gradient only for its own parameters."""
        (reward, discount, noise), online, target_network = batch.target, network.online, network.target
        bounded = online.get_bounded(batch.goal)
        next_action = jnp.clip(jnp.tanh(target_network.actor(batch.next_obs, batch.goal)) + noise, -1, 1)
        next_logit = jnp.minimum(*target_network.critics(batch.next_obs, batch.goal, next_action))
        target = reward + discount * losses.to_value(next_logit, bounded)
        logits = online.critics(batch.obs, batch.goal, batch.action[:, None])
        q = losses.to_value(logits[0], bounded)
        weight = losses.real_reward_weight(q, bounded)
        first, second = (losses.natural_loss(scale_gradient(x, weight), target, batch.weight, bounded) for x in logits)

        out = online.actor(batch.obs, batch.goal)
        score = stop_gradient(online).critics(batch.obs, batch.goal, jnp.tanh(out))[0]
        score = score / losses.value_scale(q, bounded) if is_mixed(bounded) else score
        actor_loss = compute_actor_loss(out, score, batch, self.action_penalty, self.bc_weight)
        return first + second + actor_loss, {"critic_loss": first + second, "actor_loss": actor_loss, "q": q.mean()}

    def _sample_noise(self, shape: tuple[int, ...], key: PRNGKeyArray) -> Array:
        return self.smoothing * jnp.clip(jax.random.normal(key, shape), -2.5, 2.5)


def compute_actor_loss(
    out: Float[Array, "rows goals axes"],
    score: Float[Array, "rows goals"],
    batch: Minibatch,
    action_penalty: float,
    bc_weight: float,
    awr_weight: Float[Array, "rows goals"] | float = 1.0,
) -> Float[Array, ""]:
    """Compute the mean of `action_penalty * out**2 - score + bc_weight * awr_weight * (tanh(out) - action)**2`.

    Args:
        out: The actor's outputs before the tanh.
        score: The critic's output for the actor's actions.
        batch: Provides the actions taken and the sample weights.
        action_penalty: As in `TD3`.
        bc_weight: As in `TD3`.
        awr_weight: The relative weight of each behaviour-cloning term.
    """
    cost = action_penalty * (out**2).mean(axis=-1) - score
    if bc_weight:
        cost += bc_weight * awr_weight * ((jnp.tanh(out) - batch.action[:, None]) ** 2).mean(axis=-1)
    return mean_over_goals(cost, batch.weight)
