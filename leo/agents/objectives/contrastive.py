"""Contrastive RL's objective (Eysenbach et al., 2022), in the form of JaxGCRL (Bortkiewicz et al., 2025)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from leo.agents.agent import Metrics
from leo.agents.objectives.objective import Objective
from leo.agents.relabel import DiscountedGoals
from leo.agents.stream import Minibatch, Rows, Stream
from leo.checks import typed
from leo.losses.reduce import weighted_mean
from leo.nets import ContrastiveControl
from leo.nets.factored import distance, pairwise_distances
from leo.nets.network import stop_gradient

ActionNoiseSample = Float[Array, "rows axes"]  # standard normal noise for the actor's reparameterised sample


class Contrastive(Objective[ActionNoiseSample]):
    """An InfoNCE critic that classifies each sample's future goal within the minibatch, and a SAC-style actor.

    Attributes:
        gamma: The discount factor of the geometric distribution over future steps.
        logsumexp_penalty: The weight of the squared log of the softmax's denominator.
        entropy: The actor's target entropy per action dimension.
        bc_weight: The weight of the actor's behaviour-cloning loss, for offline data.
    """

    gamma: float
    logsumexp_penalty: float = 0.1
    entropy: float = -0.5
    bc_weight: float = 0.0

    @typed
    def rows(self, stream: Stream, key: PRNGKeyArray) -> Rows[ActionNoiseSample]:
        """One sample per transition, with a goal from its future and the noise for the actor's action."""
        label_key, noise_key = jax.random.split(key)
        labels = DiscountedGoals(gamma=self.gamma)(stream, label_key)
        return labels.rows(jax.random.normal(noise_key, stream.action[:, :, None].shape))

    @typed
    def loss(
        self, network: ContrastiveControl, batch: Minibatch[ActionNoiseSample]
    ) -> tuple[Float[Array, ""], Metrics]:
        """The sum of the critic, actor and temperature losses. Each has a gradient only for its own parameters."""
        goal_embeddings, weight = network.embed_goals(batch.goal), batch.weight
        logits = -pairwise_distances(network.pair((batch.obs, batch.action)), goal_embeddings)
        log_normalizer = jax.nn.logsumexp(logits, axis=1, b=(weight + 1e-30)[None])
        critic_loss = weighted_mean(
            log_normalizer - jnp.diag(logits) + self.logsumexp_penalty * log_normalizer**2, weight
        )

        action, log_prob = network.sample(batch.obs, batch.goal, batch.target)
        temperature, entropy = jnp.exp(network.log_temperature), -weighted_mean(log_prob, weight)
        cost = distance(stop_gradient(network.pair)((batch.obs, action)), stop_gradient(goal_embeddings))
        cost += self.bc_weight * ((action - batch.action) ** 2).mean(axis=1)
        actor_loss = weighted_mean(cost, weight) - stop_gradient(temperature) * entropy
        temperature_loss = temperature * stop_gradient(entropy - self.entropy * action.shape[1])
        metrics = {"critic_loss": critic_loss, "actor_loss": actor_loss, "entropy": entropy}
        return critic_loss + actor_loss + temperature_loss, metrics
