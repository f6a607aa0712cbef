"""A data set as a source of streams."""

from dataclasses import dataclass
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from leo.agents import Agent, Progress, Source, Stream, recompute_notes
from leo.checks import UsageError
from leo.data.conversion import GoalReader, convert_steps
from leo.data.transitions import Transitions
from leo.envs import Task
from leo.goals import GoalRecord, SeenGoals
from leo.nets import Memory


class OfflineState(TypedDict):
    """The state of an `Offline` source."""

    record: GoalRecord


@dataclass
class Offline(Source[OfflineState]):
    """Samples sequences with uniformly random start indices from a data set, which stays on the host or on disk.

    Each sequence's commanded goal is sampled uniformly from the goals seen so far.

    Attributes:
        task: Defines the goals.
        data: Transitions that have passed `checked`.
        sequences: The number of sequences in a stream.
        length: Steps in a sequence.
    """

    task: Task
    data: Transitions
    sequences: int
    length: int

    def __post_init__(self) -> None:
        indices = {name: i for i, name in enumerate(self.data.goals)}
        self._goal_indices = np.array([indices[name] for name in self.task.goals.names] if indices else [], int)
        self._goal_reader = GoalReader(self.task) if self.data.outcome is None else None
        self._shapes = jax.eval_shape(lambda: Stream.zeros(self.task, (self.length, self.sequences)))

    def init(self, agent: Agent) -> OfflineState:
        if Memory(agent).cells:
            raise UsageError("A data set contains no hidden states, so memory must be 0.")
        return {"record": GoalRecord.empty(self.task.goals)}

    def step(
        self, agent: Agent, state: OfflineState, progress: Progress, key: PRNGKeyArray
    ) -> tuple[OfflineState, Stream]:
        index_key, goal_key, notes_key = jax.random.split(key, 3)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._sample(np.zeros(2, np.uint32)))
        obs, action, next_obs, terminated, truncated, goal_inputs = jax.pure_callback(
            self._sample, shapes, jax.random.bits(index_key, (2,), "uint32")
        )
        outcome = self._goal_reader.compute_outcomes(*goal_inputs) if self._goal_reader else goal_inputs
        outcome = jax.tree.map(lambda x, like: x.astype(like.dtype).reshape(like.shape), outcome, self._shapes.outcome)
        record = state["record"].add_achieved(outcome.achieved.any(axis=0))
        goal = jnp.broadcast_to(SeenGoals()(record, (1, self.sequences), goal_key), terminated.shape)
        stream = Stream(obs, goal, action, next_obs, outcome, terminated, truncated, None, record.seen)
        return {"record": record}, recompute_notes(agent, stream, {}, progress, notes_key)

    def _sample(self, seed: Any) -> tuple:
        """On the host: a stream's arrays, and for each of its steps the stored outcome or the inputs of the goals."""
        starts = np.random.default_rng(np.asarray(seed)).integers(len(self.data), size=self.sequences)
        rows = self.data.rows((starts + np.arange(self.length)[:, None]).ravel() % len(self.data))
        shapes = self._shapes
        obs, action, next_obs, terminated, truncated = jax.tree.map(
            lambda x, like: np.asarray(x, like.dtype).reshape(like.shape),
            (*convert_steps(rows, self.task), rows.terminated, rows.truncated),
            (shapes.obs, shapes.action, shapes.next_obs, shapes.terminated, shapes.truncated),
        )
        for before, after in zip(jax.tree.leaves(next_obs), jax.tree.leaves(obs), strict=True):
            truncated[:-1] |= (before[:-1] != after[1:]).any(axis=tuple(range(2, after.ndim)))
        if self._goal_reader:
            goal_inputs = self._goal_reader.read_inputs(rows)
        else:
            goal_inputs = jax.tree.map(
                lambda x: x[:, self._goal_indices].astype(jax.dtypes.canonicalize_dtype(x.dtype)), rows.outcome
            )
        return obs, action, next_obs, terminated, truncated & ~terminated, goal_inputs
