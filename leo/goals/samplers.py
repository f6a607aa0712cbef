"""Goal samplers, and the per-goal statistics that they read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray, PyTree

from leo.checks import UsageError, typed
from leo.goals.goal_set import GoalSet


class GoalRecord(eqx.Module):
    """Per-goal statistics of a run. The counts decay exponentially with environment steps.

    Attributes:
        seen: Whether the goal has ever been achieved, commanded or not.
        episodes: The number of episodes in which it was achieved.
        successes: The number of times that it was achieved as the first commanded goal of an episode.
        attempts: The number of such first commands that have ended, with or without success.
    """

    seen: Bool[Array, " goals"]
    episodes: Float[Array, " goals"]
    successes: Float[Array, " goals"]
    attempts: Float[Array, " goals"]

    @classmethod
    def empty(cls, goals: GoalSet) -> Self:
        """The record before the first step. A real-reward goal may never be achieved, so it starts as seen."""
        return cls(~jnp.array(goals.bounded_mask), *(jnp.zeros(len(goals)) for _ in range(3)))

    @property
    def live_success(self) -> Float[Array, " goals"]:
        """Each goal's recent success rate as the first command of an episode; 0 before its first attempt."""
        return self.successes / (self.attempts + (self.attempts == 0))

    @typed
    def add_achieved(self, achieved: Bool[Array, "envs goals"]) -> Self:
        """Count the goals that each environment has `achieved` for the first time in its episode."""
        count = achieved.sum(axis=0, dtype=float)
        return replace(self, seen=self.seen | (count > 0), episodes=self.episodes + count)

    @typed
    def add_attempts(
        self, goal: Integer[Array, " envs"], done: Bool[Array, " envs"], success: Bool[Array, " envs"]
    ) -> Self:
        """Count an attempt at `goal` where `done`, and a success where also `success`."""
        return replace(
            self,
            successes=self.successes.at[goal].add((done & success).astype(float)),
            attempts=self.attempts.at[goal].add(done.astype(float)),
        )

    @typed
    def decay(self, factor: float) -> Self:
        """Multiply the counts by `factor`."""
        return replace(
            self, episodes=factor * self.episodes, successes=factor * self.successes, attempts=factor * self.attempts
        )


@dataclass(frozen=True)
class GoalContext:
    """What a goal sampler or scheduler may read before a step. Whatever it does not read is not computed.

    Attributes:
        record: The run's per-goal statistics.
        obs: Each environment's observation, with the agent's hidden state attached if it has one.
        achieved: The goals that are achieved in each environment's current state.
        achieved_in_episode: The goals that have been achieved in each environment's current episode.
        episode_start: Whether the environment has just been reset.
        progress: The fraction of the run that is complete.
        value_fn: The agent's `values`.
    """

    record: GoalRecord
    obs: PyTree
    achieved: Bool[Array, "envs goals"]
    achieved_in_episode: Bool[Array, "envs goals"]
    episode_start: Bool[Array, " envs"]
    progress: Float[ArrayLike, ""]
    value_fn: Callable[[PyTree], Float[Array, "envs goals"]]

    def compute_values(self) -> Float[Array, "envs goals"]:
        """Every goal's value in each environment's current state. The agent needs an all-goals network."""
        return self.value_fn(self.obs)


class GoalSampler(eqx.Module):
    """Samples goals among those seen so far, in proportion to non-negative weights.

    Override `weights` for one distribution, or `compute_env_weights` for a distribution per environment. Where every
    seen goal has weight 0, sampling is uniform over the seen goals, or over all goals while none has been seen.
    """

    def __check_init__(self) -> None:
        cls = type(self)
        if cls.weights is GoalSampler.weights and cls.compute_env_weights is GoalSampler.compute_env_weights:
            raise UsageError(f"{cls.__name__} must define weights(record) or compute_env_weights(context).")

    def weights(self, record: GoalRecord) -> Float[Array, " goals"]:
        """Each goal's unnormalised probability, from the run's `record`."""
        return jnp.ones_like(record.episodes)

    def compute_env_weights(self, context: GoalContext) -> Float[Array, "*envs goals"]:
        """Each goal's unnormalised probability in each environment. By default, `weights(context.record)`."""
        return self.weights(context.record)

    @typed
    def sample_goals(self, context: GoalContext, key: PRNGKeyArray) -> Integer[Array, " envs"]:
        """One goal for each environment of `context`, from `compute_env_weights`."""
        weights, shape = jnp.asarray(self.compute_env_weights(context)), context.achieved.shape
        if weights.shape not in ((), shape[1:], shape):
            raise UsageError(
                f"The weights of {type(self).__name__} have shape {list(weights.shape)}, "
                f"but must be [goals] or [envs, goals], which is {list(shape)}."
            )
        if weights.ndim < 2:
            return _sample_seen(weights, context.record.seen, shape[:1], key)
        keys = jax.random.split(key, len(weights))
        return jax.vmap(lambda x, key: _sample_seen(x, context.record.seen, (), key))(weights, keys)

    @typed
    def __call__(self, record: GoalRecord, shape: tuple[int, ...], key: PRNGKeyArray) -> Integer[Array, "..."]:
        """Independent samples of the given `shape`, from `weights(record)`."""
        return _sample_seen(self.weights(record), record.seen, shape, key)


class SeenGoals(GoalSampler):
    """Uniform over the goals seen so far, as in the LEO paper."""

    def weights(self, record: GoalRecord) -> Float[Array, " goals"]:
        return jnp.ones_like(record.episodes)


class RareGoals(GoalSampler):
    """Prefers goals that few recent episodes achieved: the weight is `(1 + episodes) ** -power`."""

    power: float = 0.5

    def weights(self, record: GoalRecord) -> Float[Array, " goals"]:
        return (1 + record.episodes) ** -self.power


def _sample_seen(weights: Array, seen: Bool[Array, " goals"], shape: tuple[int, ...], key: PRNGKeyArray) -> Array:
    weights = jnp.where(seen, weights, 0).astype(float)
    weights = jnp.where(weights.sum() > 0, weights, (seen | ~seen.any()).astype(float))
    return jax.random.choice(key, len(weights), shape, p=weights)
