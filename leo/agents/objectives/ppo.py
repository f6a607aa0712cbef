"""PPO's objective."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer, PRNGKeyArray, PyTree

from leo import losses
from leo.agents.agent import Goals, Metrics
from leo.agents.objectives.objective import Objective
from leo.agents.stream import Minibatch, Rows, Stream
from leo.checks import UsageError, require_fraction, require_positive, typed
from leo.losses.bounded import is_mixed
from leo.nets import ActorCritic, Outputs, WithTarget
from leo.nets.bounded import select_bounded


class PolicyNotes(NamedTuple):
    """The outputs that PPO stores while acting."""

    log_prob: Array
    value: Array


class PPOTarget(NamedTuple):
    """The outputs of the policy that collected a sample, and its advantage."""

    old: PolicyNotes
    advantage: Array


class PPO(Objective[PPOTarget]):
    """Goal-conditioned PPO (Schulman et al., 2017). A GAE trace ends with its episode or where the goal changes.

    Attributes:
        gamma: The discount factor.
        lambda_: GAE's λ.
        clip: The clipping range of the probability ratio and of the value.
        entropy: The weight of the entropy bonus.
        value: The weight of the value loss.
    """

    gamma: float
    lambda_: float = 0.95
    clip: float = 0.2
    entropy: float = 0.005
    value: float = 0.5

    def __check_init__(self) -> None:
        require_fraction(lambda_=self.lambda_)
        require_positive(clip=self.clip)

    @typed
    def act(
        self, network: ActorCritic | WithTarget, obs: PyTree, goal: Goals, key: PRNGKeyArray
    ) -> tuple[Integer[Array, " batch"], PolicyNotes]:
        """Sample actions, and return them with the notes that `rows` takes."""
        logits, value = network(obs, goal)
        action = jax.random.categorical(key, logits)
        return action, PolicyNotes(losses.log_prob(logits, action), value)

    @typed
    def rows(self, network: ActorCritic | WithTarget, stream: Stream, notes: PolicyNotes) -> Rows[PPOTarget]:
        """One sample per transition, with its advantage."""
        if stream.replayed:
            raise UsageError(
                f"PPO is on-policy, but stream.replayed is {stream.replayed}. Pass stream.played(), and omit data."
            )
        goal = stream.goal[..., None]
        reward, discount = (x[..., 0] for x in stream.reward_and_discount(self.gamma, goal))
        continues = stream.continues(goal)[..., 0]
        next_value = stream.next_values(notes.value, ~continues & (discount > 0), lambda *x: network(*x).value)
        trace = jnp.where(continues, self.lambda_, 0.0)
        advantage = losses.generalised_advantages(reward, discount, notes.value, next_value, trace)
        return stream.rows(PPOTarget(notes, advantage))

    @typed
    def loss(
        self, network: ActorCritic | WithTarget, batch: Minibatch[PPOTarget], outputs: Outputs | None = None
    ) -> tuple[Float[Array, ""], Metrics]:
        """The clipped policy and value losses, minus the entropy bonus. Pass `outputs` to save a forward pass."""
        (old, advantage), weight = batch.target, batch.weight
        if len(weight) < 2:
            raise UsageError("PPO normalises advantages over a minibatch, so minibatch_size must be at least 2.")
        logits, value = outputs or network(batch.obs, batch.goal)
        log_prob, old_value = losses.log_prob(logits, batch.action), old.value
        if is_mixed(bounded := select_bounded(network.bounded, batch.goal)):
            scale = losses.value_scale(old_value[:, None], bounded)[:, 0]
            value, old_value, advantage = value / scale, old_value / scale, advantage / scale
        metrics = {
            "policy_loss": losses.ppo_policy_loss(log_prob, old.log_prob, advantage, self.clip, weight),
            "value_loss": losses.clipped_value_loss(value, old_value, old_value + advantage, self.clip, weight),
            "entropy": losses.entropy(logits, weight),
        }
        loss = metrics["policy_loss"] + self.value * metrics["value_loss"] - self.entropy * metrics["entropy"]
        return loss, metrics
