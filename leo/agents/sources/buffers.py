"""Replay buffers on the device. They store sequences: one environment's part of a stream."""

from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Integer, PRNGKeyArray

from leo.agents.stream import Stream
from leo.checks import UsageError, typed
from leo.envs import Task
from leo.fields import RecurrentObs, strip_hidden_state
from leo.nets import Memory
from leo.nets.memory import HiddenState

_MIN_SEQUENCES_PER_GOAL = 128  # a goal with fewer is sampled proportionally less, to avoid overfitting to them


class Buffer(eqx.Module):
    """Sequences, and the agent's hidden state at the start of each."""

    sequences: Stream  # with the axes [sequence, time], and None for its notes and optional fields
    hidden_state: HiddenState

    def __init__(self, task: Task, length: int, capacity: int, memory: Memory | None) -> None:
        self.sequences = Stream.zeros(task, (capacity // length, length))
        self.hidden_state = (memory or Memory(None)).init(capacity // length)

    def __len__(self) -> int:
        return len(self.sequences.goal)

    def read(self, indices: Integer[Array, " count"]) -> tuple[Stream, HiddenState]:
        """The sequences at `indices` as a stream without notes, and their initial hidden states."""
        stream = jax.tree.map(lambda x: x[indices].swapaxes(0, 1), self.sequences)
        return stream, {name: x[indices] for name, x in self.hidden_state.items()}

    def _write(self, indices: Integer[Array, " envs"], stream: Stream) -> Self:
        stored = strip_hidden_state(replace(stream.strip_run_fields(), notes=None, achieved_before=None))
        hidden_states = stream.obs.memory if isinstance(stream.obs, RecurrentObs) else {}
        sequences = jax.tree.map(lambda old, x: old.at[indices].set(x.swapaxes(0, 1)), self.sequences, stored)
        hidden_state = {name: old.at[indices].set(hidden_states[name][0]) for name, old in self.hidden_state.items()}
        return _replace_fields(self, sequences=sequences, hidden_state=hidden_state)

    def _check_capacity(self, stream: Stream, setting: str) -> None:
        if stream.goal.shape[1] > len(self):
            raise UsageError(f"{setting} must hold one rollout, which has {stream.goal.size} transitions.")


class Replay(Buffer):
    """A ring buffer of the most recent sequences, sampled uniformly.

    Args:
        task: The task that the transitions belong to.
        length: Steps in a sequence, which is the rollout's length.
        capacity: Transitions to store, rounded down to whole sequences.
        memory: The agent's, if it is recurrent.
    """

    next_index: Integer[Array, ""]
    filled: Integer[Array, ""]

    @typed
    def __init__(self, task: Task, length: int, capacity: int, memory: Memory | None = None) -> None:
        super().__init__(task, length, capacity, memory)
        self.next_index = self.filled = jnp.zeros((), int)

    @typed
    def add(self, stream: Stream) -> Self:
        """The buffer with its oldest sequences overwritten by those of `stream`."""
        self._check_capacity(stream, "replay_size")
        size, count = len(self), stream.goal.shape[1]
        return _replace_fields(
            self._write((self.next_index + jnp.arange(count)) % size, stream),
            next_index=(self.next_index + count) % size,
            filled=jnp.minimum(self.filled + count, size),
        )

    @typed
    def sample_indices(self, count: int, key: PRNGKeyArray) -> Integer[Array, " count"]:
        """The indices of `count` sequences, sampled with replacement."""
        return jax.random.randint(key, (count,), 0, self.filled)


class RareReplay(Buffer):
    """Retains the sequences in which rare goals become achieved. The arguments are those of `Replay`.

    Each sequence is assigned to the least frequently achieved goal that becomes achieved in it. New sequences evict the
    unassigned ones, and then the oldest of the goals that have the most, so goals converge to equal capacity. A goal is
    sampled in proportion to `1 / sqrt(1 + occurrences)`.

    Attributes:
        assigned_goal: Each sequence's goal. The number of goals stands for none.
        insertion_index: The number of sequences that had been assigned to that goal before it.
        insertion_counts: The number of sequences ever assigned to each goal, and to none.
        occurrences: The number of streams in which each goal became achieved.
    """

    assigned_goal: Integer[Array, " sequences"]
    insertion_index: Integer[Array, " sequences"]
    insertion_counts: Integer[Array, " goals+1"]
    occurrences: Integer[Array, " goals"]

    @typed
    def __init__(self, task: Task, length: int, capacity: int, memory: Memory | None = None) -> None:
        super().__init__(task, length, capacity, memory)
        goal_count = len(task.goals)
        self.assigned_goal, self.insertion_index = jnp.full(len(self), goal_count, int), jnp.zeros(len(self), int)
        self.insertion_counts, self.occurrences = jnp.zeros(goal_count + 1, int), jnp.zeros(goal_count, int)

    @typed
    def add(self, stream: Stream, key: PRNGKeyArray) -> Self:
        """The buffer with the sequences of `stream` inserted. `key` breaks ties between equally rare goals."""
        self._check_capacity(stream, "rare_replay_size")
        achieved, no_goal = stream.newly_achieved.any(axis=0), len(self.occurrences)
        frequency = jnp.where(achieved, self.occurrences[None] + jax.random.uniform(key, achieved.shape), jnp.inf)
        goal = jnp.where(achieved.any(axis=1), frequency.argmin(axis=1), no_goal)
        age = self.insertion_counts[self.assigned_goal] - self.insertion_index
        indices = jax.lax.top_k(jnp.where(self.assigned_goal == no_goal, jnp.inf, age), len(goal))[1]
        rank_in_stream = jnp.tril(goal[:, None] == goal[None], -1).sum(axis=1)
        return _replace_fields(
            self._write(indices, stream),
            assigned_goal=self.assigned_goal.at[indices].set(goal),
            insertion_index=self.insertion_index.at[indices].set(self.insertion_counts[goal] + rank_in_stream),
            insertion_counts=self.insertion_counts.at[goal].add(1),
            occurrences=self.occurrences + achieved.any(axis=0).astype(int),
        )

    @typed
    def sample_indices(self, count: int, key: PRNGKeyArray) -> Integer[Array, " count"]:
        """The indices of `count` sequences, sampled with replacement. All are 0 until a goal has become achieved."""
        sequence_counts = jnp.bincount(self.assigned_goal, length=len(self.insertion_counts))[:-1]
        weights = (self.occurrences + 1.0) ** -0.5 / jnp.maximum(sequence_counts, _MIN_SEQUENCES_PER_GOAL)
        return jax.random.choice(key, len(self), (count,), p=jnp.append(weights, 0)[self.assigned_goal])


def _replace_fields(buffer: Any, **changes: Any) -> Any:
    return eqx.tree_at(lambda old: [getattr(old, name) for name in changes], buffer, list(changes.values()))
