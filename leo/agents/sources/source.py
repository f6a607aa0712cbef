"""The interface of a source of streams."""

import abc
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from leo.agents.agent import Agent, Progress
from leo.agents.stream import Stream
from leo.checks import UsageError
from leo.envs import Task
from leo.goals import GoalRecord
from leo.nets import Memory
from leo.nets.memory import HiddenState

SourceState = dict[str, Any]
_RESERVED_ENTRIES = ("agent", "metric_sums")  # checkpoints store them beside the source's entries


class Source[State: Mapping[str, Any]](abc.ABC):
    """Produces one stream for each update. Both methods run under `jit`.

    `State` is a dict of pytrees of arrays, which is checkpointed. Its entry `record` is the `GoalRecord` that the run
    logs.

    Attributes:
        task: The task that the transitions belong to.
        length: The number of time steps in a stream.
    """

    task: Task
    length: int

    @abc.abstractmethod
    def init(self, agent: Agent) -> State:
        """The state before the first stream."""

    @abc.abstractmethod
    def step(self, agent: Agent, state: State, progress: Progress, key: PRNGKeyArray) -> tuple[State, Stream]:
        """The next state, with the entries, shapes and dtypes of `state`, and the next stream."""


def check_source(source: Source) -> None:
    """Raise `UsageError` if `source` lacks an attribute or a method of `Source`."""
    for name in ("init", "step", "task", "length"):
        if not hasattr(source, name):
            raise UsageError(
                f"{type(source).__name__} has no attribute {name!r}. A Source needs init, step, task and length."
            )


def init_source(source: Source, agent: Agent) -> SourceState:
    """`source.init(agent)`, checked against the `Source` interface."""
    check_source(source)
    state, method = source.init(agent), f"{type(source).__name__}.init"
    if not isinstance(state, Mapping) or not isinstance(state.get("record"), GoalRecord):
        raise UsageError(f"{method} must return a dict with the entry 'record', such as GoalRecord.empty(task.goals).")
    for name, entry in state.items():
        if name in _RESERVED_ENTRIES:
            raise UsageError(f"{method} returned the entry {name!r}, which is reserved. Use another name.")
        if isinstance(entry, int | float):
            raise UsageError(f"{method} returned a Python number as {name!r}. Use an array, so that it is updated.")
    return dict(state)


def step_source(
    source: Source, agent: Agent, state: SourceState, progress: Progress, key: PRNGKeyArray
) -> tuple[SourceState, Stream]:
    """`source.step(agent, state, progress, key)`, checked against the `Source` interface."""
    expected, method = _describe_arrays(state), f"{type(source).__name__}.step"
    match source.step(agent, dict(state), progress, key):
        case (Mapping() as next_state, Stream() as stream):
            actual = _describe_arrays(next_state)
        case _:
            raise UsageError(f"{method} must return the next state, which is a dict, and a Stream.")
    for name in expected | actual:
        if actual.get(name) != expected.get(name):
            raise UsageError(
                f"In the state that {method} returned, {name} is {actual.get(name, 'missing')}, "
                f"but in the state from init it is {expected.get(name, 'absent')}."
            )
    if len(stream.goal) != source.length:
        raise UsageError(f"{method} returned {len(stream.goal)} time steps, but its length is {source.length}.")
    return dict(next_state), replace(stream, progress=progress)


def recompute_notes(
    agent: Agent, stream: Stream, hidden_state: HiddenState, progress: Progress, key: PRNGKeyArray
) -> Stream:
    """Recompute the `notes` and hidden states of `stream` with the current parameters, and mark it as off-policy.

    Args:
        agent: Its `act` provides the notes.
        stream: Transitions whose observations have no hidden state attached.
        hidden_state: The hidden state before each sequence's first step: `{}` for an agent without memory.
        progress: The fraction of the run that is complete.
        key: For `agent.act`.
    """
    memory = Memory(agent)

    def step(hidden_state: HiddenState, inputs: tuple[Any, Any, Array, Array, Array]) -> tuple[HiddenState, tuple]:
        obs, next_obs, goal, ended, key = inputs
        obs = memory.attach(obs, hidden_state)
        hidden_state, notes = memory.step(obs), agent.act(obs, goal, progress, key)[1]
        return memory.clear(hidden_state, ended), (obs, memory.attach(next_obs, hidden_state), notes)

    inputs = stream.obs, stream.next_obs, stream.goal, stream.ended, jax.random.split(key, len(stream.goal))
    obs, next_obs, notes = jax.lax.scan(step, hidden_state, inputs)[1]
    return replace(stream, obs=obs, next_obs=next_obs, notes=notes, progress=progress, replayed=stream.goal.shape[1])


def _describe_arrays(tree: PyTree) -> dict[str, str]:
    leaves = jax.tree.leaves_with_path(eqx.filter(tree, eqx.is_array))
    return {jax.tree_util.keystr(path, simple=True, separator="."): f"{x.dtype}{list(x.shape)}" for path, x in leaves}
