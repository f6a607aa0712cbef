"""An all-goals objective for continuous actions, in which a value is a distance between embeddings."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Integer, PRNGKeyArray

from leo.agents.agent import Metrics
from leo.agents.objectives.objective import Objective
from leo.agents.objectives.q_learning import compute_all_goals_returns
from leo.agents.objectives.td3 import compute_actor_loss
from leo.agents.stream import Minibatch, Rows, Stream, flatten
from leo.checks import UsageError, require_fraction, require_positive, typed
from leo.losses.reduce import mean_over_goals, weighted_mean
from leo.nets import FactoredValues
from leo.nets.factored import distance
from leo.nets.network import stop_gradient

GoalIndices = Integer[Array, " goals"]
Returns = Float[Array, "rows goals"]
_MIN_RETURN, _HUBER_DELTA, _VALUE_WEIGHT = 1e-8, 0.3, 10
_NEAR_GOAL_CANDIDATES = 64  # a near goal has the highest return among this many random goals
_AWR_BETA = 3  # the inverse temperature of the behaviour-cloning weights, per step of progress towards the goal


class AllGoalsMetric(Objective[Returns]):
    """The value, latent-dynamics and actor losses of a `FactoredValues` network.

    Each goal's log-value is fitted to an upper expectile of its log λ-return, so no maximum over actions is needed.
    `δ(s, a)` is fitted to `φ(s') - φ(s)`. The actor minimises the distance from `φ(s) + δ(s, a)` to its goal.

    Attributes:
        gamma: The discount factor, below 1.
        lambda_: The λ of the returns. It is constant over the run.
        expectile: 0.5 evaluates the behaviour policy, and higher values approach the optimal one.
        action_penalty: As in `TD3`.
        bc_weight: The weight of advantage-weighted behaviour cloning (AWR), for offline data.
        max_goals: The most goals that one update trains. The others are learned through their features.
        arrival_weight: The extra weight of an achieved goal, as a fraction of the total weight of all goals. Only these
            targets anchor a goal's embedding to its states.
        near_goals: The fraction of the actor's samples that have a near goal rather than a uniform one.
    """

    gamma: float
    lambda_: float = 0.9
    expectile: float = 0.9
    action_penalty: float = 1e-3
    bc_weight: float = 0.0
    max_goals: int = 512
    arrival_weight: float = 0.0
    near_goals: float = 0.0

    def __check_init__(self) -> None:
        require_fraction(lambda_=self.lambda_, expectile=self.expectile)
        require_fraction(arrival_weight=self.arrival_weight, near_goals=self.near_goals)
        require_positive(max_goals=self.max_goals)
        if self.gamma == 1:
            raise UsageError("gamma must be below 1, or all reachable goals have the same value.")

    @typed
    def columns(self, stream: Stream, key: PRNGKeyArray) -> GoalIndices:
        """The goal indices to train: all, or `max_goals` at random. Goals in `stream.seen` replace the others."""
        goal_count = len(stream.seen)
        sampled = jax.random.choice(key, goal_count, (min(goal_count, self.max_goals),), p=stream.seen + 1e-9)
        return jnp.where(stream.seen, jnp.arange(goal_count), sampled) if goal_count <= self.max_goals else sampled

    @typed
    def rows(self, network: FactoredValues, stream: Stream, columns: GoalIndices, key: PRNGKeyArray) -> Rows[Returns]:
        """One sample per transition, with a return for each goal index in `columns`, and one goal for the actor."""
        stream = replace(stream, outcome=jax.tree.map(lambda x: x[..., columns], stream.outcome))
        compute_values = partial(network.values, goal=columns)
        values = compute_values(flatten(stream.obs)).reshape(*stream.goal.shape, -1)
        returns = compute_all_goals_returns(stream, values, compute_values, self.gamma, self.lambda_)
        return replace(stream, goal=columns[_sample_actor_goals(returns, self.near_goals, key)]).rows(returns)

    @typed
    def loss(
        self, network: FactoredValues, batch: Minibatch[Returns], columns: GoalIndices
    ) -> tuple[Float[Array, ""], Metrics]:
        """The sum of the three losses. Each has a gradient only for its own parameters."""
        embedding, next_embedding = network.state(batch.obs), stop_gradient(network.state(batch.next_obs))
        error = jnp.log(jnp.maximum(batch.target, _MIN_RETURN)) - network.log_values(embedding, columns)
        cost = jnp.where(error > 0, self.expectile, 1 - self.expectile) * optax.huber_loss(error, delta=_HUBER_DELTA)
        cost *= 1 + self.arrival_weight * len(columns) * (batch.target == 1)
        value_loss = _VALUE_WEIGHT * mean_over_goals(cost, batch.weight)

        embedding = stop_gradient(embedding)
        dynamics_error = network.pair((batch.obs, batch.action)) - (next_embedding - embedding)
        step_loss = weighted_mean((dynamics_error**2).sum(axis=1), batch.weight)

        critic, out = stop_gradient(network), network.actor(network.goals.join(batch.obs, batch.goal))
        predicted_embedding = embedding + critic.pair((batch.obs, jnp.tanh(out)))
        goal_embedding = critic.embed_goals(batch.goal)
        steps_before, steps_after, predicted_steps = (
            distance(x, goal_embedding)[:, None] / (1 - self.gamma)
            for x in (embedding, next_embedding, predicted_embedding)
        )
        awr_weight = jnp.exp(_AWR_BETA * jnp.clip(steps_before - steps_after, -1, 1))
        actor_loss = compute_actor_loss(
            out[:, None], -predicted_steps, batch, self.action_penalty, self.bc_weight, awr_weight / awr_weight.mean()
        )
        metrics = {"value_loss": value_loss, "step_loss": step_loss, "actor_loss": actor_loss}
        return value_loss + step_loss + actor_loss, metrics


def _sample_actor_goals(
    returns: Float[Array, "time envs goals"], near_fraction: float, key: PRNGKeyArray
) -> Integer[Array, "time envs"]:
    """Sample an index along the goal axis: of a near goal with probability `near_fraction`, and otherwise uniform."""
    candidate_key, uniform_key, choice_key = jax.random.split(key, 3)
    time, envs, goal_count = returns.shape
    candidates = jax.random.randint(candidate_key, (1, envs, _NEAR_GOAL_CANDIDATES), 0, goal_count)
    best = jnp.take_along_axis(returns, candidates, axis=2).argmax(axis=2, keepdims=True)
    near = jnp.take_along_axis(candidates, best, axis=2)[..., 0]
    uniform = jax.random.randint(uniform_key, (time, envs), 0, goal_count)
    return jnp.where(jax.random.bernoulli(choice_key, float(near_fraction), (time, envs)), near, uniform)
