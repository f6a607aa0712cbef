"""Experience replay, as a source that wraps another."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from leo.agents.agent import Agent, Progress
from leo.agents.sources.buffers import RareReplay, Replay
from leo.agents.sources.source import Source, SourceState, check_source, init_source, recompute_notes, step_source
from leo.agents.stream import Stream
from leo.checks import UsageError
from leo.nets import Memory


@dataclass
class Replayed(Source[SourceState]):
    """Appends replayed sequences to the streams of another source, with notes from the current parameters.

    Attributes:
        source: Produces the new transitions.
        replay_sequences: Sequences in each stream that are sampled uniformly from a `Replay`.
        replay_size: The capacity of that buffer, in transitions.
        rare_replay_sequences: Sequences in each stream that are sampled from a `RareReplay`.
        rare_replay_size: The capacity of that buffer, in transitions.
        fresh: Whether the stream also contains the new transitions, as its first sequences.
    """

    source: Source
    replay_sequences: int = 32
    replay_size: int = 200_000
    rare_replay_sequences: int = 32
    rare_replay_size: int = 200_000
    fresh: bool = True

    def __post_init__(self) -> None:
        check_source(self.source)
        self.task, self.length = self.source.task, self.source.length
        counts = {"replay": self.replay_sequences, "rare": self.rare_replay_sequences}
        self._entries = {name for name, count in counts.items() if count}
        if not (self.fresh or self._entries):
            raise UsageError(
                "This agent learns from replay alone, so replay_sequences or rare_replay_sequences must be above 0."
            )

    def init(self, agent: Agent) -> SourceState:
        state, memory = init_source(self.source, agent), Memory(agent)
        if conflicts := self._entries & state.keys():
            raise UsageError(f"The state of {type(self.source).__name__} has {min(conflicts)!r}, which Replayed uses.")
        if self.replay_sequences:
            state["replay"] = Replay(self.task, self.length, self.replay_size, memory)
        if self.rare_replay_sequences:
            state["rare"] = RareReplay(self.task, self.length, self.rare_replay_size, memory)
        return state

    def step(
        self, agent: Agent, state: SourceState, progress: Progress, key: PRNGKeyArray
    ) -> tuple[SourceState, Stream]:
        if not self._entries:
            return step_source(self.source, agent, state, progress, key)
        source_key, replay_key, add_key, rare_key, notes_key = jax.random.split(key, 5)
        source_state = {name: entry for name, entry in state.items() if name not in self._entries}
        next_state, stream = step_source(self.source, agent, source_state, progress, source_key)
        samples = []
        if self.replay_sequences:
            next_state["replay"] = replay = state["replay"].add(stream)
            samples.append(replay.read(replay.sample_indices(self.replay_sequences, replay_key)))
        if self.rare_replay_sequences:
            next_state["rare"] = rare = state["rare"].add(stream, add_key)
            samples.append(rare.read(rare.sample_indices(self.rare_replay_sequences, rare_key)))
        streams, hidden_states = zip(*samples, strict=True)
        replayed = replace(jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), *streams), seen=stream.seen)
        hidden_state = jax.tree.map(lambda *x: jnp.concatenate(x), *hidden_states)
        replayed = recompute_notes(agent, replayed, hidden_state, progress, notes_key)
        return next_state, stream.append_replayed(replayed) if self.fresh else replayed
