"""A batch of transition sequences, and the training samples that a learner takes from it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PyTree, Shaped

from leo.checks import UsageError, typed
from leo.envs import Task
from leo.envs.env import zeros
from leo.envs.resets import update_where
from leo.envs.sharding import shard_batch
from leo.fields import RecurrentObs
from leo.goals import Outcome


class Rows[Target](eqx.Module):
    """Training samples. They index into a stream, so no observation is copied.

    Attributes:
        step: The transition's index, `time * envs + env`.
        goal: The goal to learn it for.
        weight: The sample's weight in the loss. 0 excludes it.
        target: Whatever the objective's loss needs, with a leading axis of samples.
    """

    step: Integer[Array, " rows"]
    goal: Integer[Array, " rows"]
    weight: Float[Array, " rows"]
    target: Target


class Minibatch[Target](eqx.Module):
    """`Rows`, with the observations and actions that they index."""

    obs: PyTree
    action: Shaped[Array, "rows ..."]
    next_obs: PyTree
    goal: Integer[Array, " rows"]
    weight: Float[Array, " rows"]
    target: Target


class Stream(eqx.Module):
    """Sequences of consecutive transitions. Every array except `seen` and `progress` starts with [time, envs].

    Attributes:
        obs: The observation before the step.
        goal: The goal that the agent acted for.
        action: The action taken.
        next_obs: The observation of the next state, before any reset.
        outcome: Every goal's outcome in the next state.
        terminated: Whether the next state is terminal.
        truncated: Whether a time limit ended the episode there instead.
        notes: What `Agent.act` returned beside the action.
        seen: The goals that have been achieved so far in the run.
        achieved_before: The goals that were achieved in the state before the step, if the source knows them.
        progress: The fraction of the run that is complete, for objectives with schedules. None outside a run.
        replayed: The number of off-policy sequences. They follow the on-policy ones on the `envs` axis.
    """

    obs: PyTree
    goal: Integer[Array, "time envs"]
    action: Shaped[Array, "time envs ..."]
    next_obs: PyTree
    outcome: Outcome
    terminated: Bool[Array, "time envs"]
    truncated: Bool[Array, "time envs"]
    notes: PyTree
    seen: Bool[Array, " goals"]
    achieved_before: Bool[Array, "time envs goals"] | None = None
    progress: Float[ArrayLike, ""] | None = None
    replayed: int = eqx.field(default=0, static=True)

    @classmethod
    def zeros(cls, task: Task, axes: tuple[int, int]) -> Self:
        """A stream of zeros for `task` with the leading `axes`, and with None for `notes` and `seen`."""
        action = jax.eval_shape(task.env.random_action, jax.random.key(0))
        outcome, obs = jax.eval_shape(task.goals.outcome, task.example_state), task.example_obs
        goal, flag = jnp.zeros((), int), jnp.zeros((), bool)
        return cls(*zeros((obs, goal, action, obs, outcome, flag, flag), axes), notes=None, seen=None)  # pyright: ignore[reportArgumentType]

    def append_replayed(self, other: Stream) -> Self:
        """This stream with the off-policy sequences of `other` appended on the `envs` axis."""
        streams = (replace(stream.strip_run_fields(), achieved_before=None) for stream in (self, other))
        joined = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), *streams)
        return replace(joined, seen=self.seen, progress=self.progress, replayed=self.replayed + other.goal.shape[1])

    def played(self) -> Self:
        """The on-policy sequences: those that the agent has just collected."""
        if not (count := self.goal.shape[1] - self.replayed):
            raise UsageError("An on-policy objective needs on-policy transitions, but this source has none.")
        on_policy = jax.tree.map(lambda x: x[:, :count], self.strip_run_fields())
        return replace(on_policy, seen=self.seen, progress=self.progress)

    def strip_run_fields(self) -> Self:
        """This stream without `seen`, `progress` and `replayed`, so that every array starts with [time, envs]."""
        return replace(self, seen=None, progress=None, replayed=0)

    @property
    def ended(self) -> Bool[Array, "time envs"]:
        """Whether the step terminated or truncated the episode."""
        return self.terminated | self.truncated

    @property
    def newly_achieved(self) -> Bool[Array, "time envs goals"]:
        """The goals that are achieved after the step and were not before it.

        Without `achieved_before`, no goal counts as achieved before the first step of a sequence or an episode.
        """
        achieved, before = self.outcome.achieved, self.achieved_before
        if before is None:
            before = jnp.roll(achieved & self.continues(), 1, axis=0)
        return achieved & ~before

    @typed
    def reward_and_discount(
        self, gamma: float, goal: Integer[Array, "time envs labels"] | None = None
    ) -> tuple[Float[Array, "time envs labels"], Float[Array, "time envs labels"]]:
        """Rewards and discounts for the indices in `goal`, or for all goals.

        The discount is `gamma` times the goal's continuation, and 0 in a terminal state.
        """
        reward, continuation = self.outcome.reward, self.outcome.continuation
        if goal is not None:
            reward, continuation = (jnp.take_along_axis(x, goal, axis=-1) for x in (reward, continuation))
        return reward.astype(float), jnp.where(self.terminated[..., None], 0, gamma * continuation.astype(float))

    @typed
    def continues(self, goal: Integer[Array, "time envs labels"] | None = None) -> Bool[Array, "time envs _"]:
        """Whether the stream has a next step in the same episode and, if `goal` is given, with the same goal."""
        same_episode = ~self.ended.at[-1].set(True)[..., None]
        return same_episode if goal is None else same_episode & (goal == jnp.roll(goal, -1, axis=0))

    @typed
    def next_values(
        self,
        values: Float[Array, "time envs *rest"],
        needed: Bool[Array, "time envs"],
        evaluate: Callable[[PyTree, Array], Array],
    ) -> Float[Array, "time envs *rest"]:
        """The values of `next_obs`, without a second forward pass for most steps.

        Args:
            values: The values of `obs`. By default each step takes those of the following step.
            needed: The steps for which that is invalid, such as the last of a sequence.
            evaluate: Computes their values from `next_obs` and `goal`.
        """
        obs, goal, shifted = flatten((self.next_obs, self.goal, jnp.roll(values, -1, axis=0)))

        def compute(steps: Array) -> Array:
            return evaluate(*shard_batch(jax.tree.map(lambda x: x[steps], (obs, goal))))

        return update_where(needed.ravel(), compute, shifted, needed.shape[1]).reshape(values.shape)

    @typed
    def rows(self, target: PyTree) -> Rows:
        """One sample for each transition, with its own goal. The arrays of `target` start with [time, envs]."""
        return Rows(jnp.arange(self.goal.size), self.goal.ravel(), jnp.ones(self.goal.size), flatten(target))

    @typed
    def take(self, rows: Rows, length: int = 1) -> Minibatch:
        """Gather the transitions of `rows`. A recurrent trunk unrolls over each `length` rows that are consecutive."""
        obs, action, next_obs = jax.tree.map(lambda x: x[rows.step], flatten((self.obs, self.action, self.next_obs)))
        if isinstance(obs, RecurrentObs) and length > 1:
            previous_step = jnp.roll(rows.step, 1)
            follows = (rows.step == previous_step + self.goal.shape[1]) & ~self.ended.ravel()[previous_step]
            obs = replace(obs, follows=follows, length=length)
        return shard_batch(Minibatch(obs, action, next_obs, rows.goal, rows.weight, rows.target))


def flatten(tree: PyTree, axes: int = 2) -> PyTree:
    """Merge the first `axes` axes of each array of `tree`."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, axes), tree)
