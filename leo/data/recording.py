"""Recording a run's transitions: a directory with a JSON index and one raw binary file for each array."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jaxtyping import PRNGKeyArray, PyTree

from leo.agents import Agent, Progress, Source, Stream
from leo.agents.sources.source import SourceState, check_source, init_source, step_source
from leo.checks import UsageError
from leo.data import provenance
from leo.data.transitions import Transitions
from leo.envs import Task
from leo.fields import strip_hidden_state
from leo.storage.arrays import flatten_with_paths, unflatten_from_paths
from leo.storage.files import VERSION, require_version, write_atomically

INDEX = "transitions.json"
_STATE_PREFIX = "state-"  # of the files with sampled environment states


@dataclass
class Recording(Source[SourceState]):
    """Writes the streams of another source to `directory`. A resumed run overwrites what followed its checkpoint.

    Attributes:
        source: Produces the streams.
        directory: Where the files are written.
    """

    source: Source
    directory: Path

    def __post_init__(self) -> None:
        check_source(self.source)
        self.task, self.length = self.source.task, self.source.length
        self._write_error: OSError | None = None

    def init(self, agent: Agent) -> SourceState:
        return init_source(self.source, agent) | {"recorded": {"streams": jnp.zeros((), int)}}

    def step(
        self, agent: Agent, state: SourceState, progress: Progress, key: PRNGKeyArray
    ) -> tuple[SourceState, Stream]:
        source_state = {name: entry for name, entry in state.items() if name != "recorded"}
        next_state, stream = step_source(self.source, agent, source_state, progress, key)
        index, arrays = state["recorded"]["streams"], flatten_with_paths(_get_recorded_fields(stream))
        states = provenance.sample_states(self.task, next_state.get("actors"), sum(x.nbytes for x in arrays.values()))
        index = io_callback(self._try_write, jax.ShapeDtypeStruct((), index.dtype), index, arrays, states)
        return next_state | {"recorded": {"streams": index}}, stream

    def check_files(self, stream_count: int, stream_size: int) -> None:
        """Raise `UsageError` unless the files contain the `stream_count` streams of `stream_size` steps so far."""
        if not (step_count := stream_count * stream_size):
            return
        try:
            index = _read_index(self.directory)
            if index["steps"] < step_count:
                raise UsageError(f"{INDEX} lists only {index['steps']:,} steps.")
            _map_arrays(self.directory, "", index["arrays"], step_count)
        except (OSError, ValueError, KeyError) as error:
            raise UsageError(
                f"This run has recorded {step_count:,} steps in {self.directory}, but they are missing or incomplete: "
                f"{error} Restore that directory to resume, or start a new run with --init."
            ) from None

    def raise_if_failed(self) -> None:
        """Raise the `OSError` of a failed write. Call this after each compiled call, which cannot raise it cleanly."""
        if error := self._write_error:
            raise OSError(f"Cannot write the recording in {self.directory}: {error.strerror or error}") from error

    def _try_write(self, stream_index: Any, arrays: dict[str, Any], states: dict[str, Any]) -> np.ndarray:
        if self._write_error is None:
            try:
                self._write(int(stream_index), *jax.tree.map(np.asarray, (arrays, states)))
            except OSError as error:
                self._write_error = error
        return np.asarray(stream_index) + 1

    def _write(self, stream_index: int, arrays: dict[str, np.ndarray], states: dict[str, np.ndarray]) -> None:
        sequence_count = arrays["terminated"].shape[1]
        stream_size = sequence_count * self.length
        self.directory.mkdir(exist_ok=True)
        # Sequence-major, so that the steps of each sequence are consecutive rows.
        rows = {
            name: x.swapaxes(0, 1).reshape(sequence_count * self.length, *x.shape[2:]) for name, x in arrays.items()
        }
        index = {"version": VERSION, "steps": (stream_index + 1) * stream_size, "goals": self.task.goals.names}
        index["arrays"] = _append_arrays(self.directory, "", rows, stream_index)
        if states:
            count = len(next(iter(states.values())))
            # The row whose next state each one is, and the row of the step taken from it. Zeros mean no sample.
            row = stream_index * stream_size + (np.arange(count) + 1) * self.length - 1
            states = states | {"row": row, "next_row": row + stream_size - self.length + 1}
            index["state_count"] = (stream_index + 1) * count
            index["states"] = _append_arrays(self.directory, _STATE_PREFIX, states, stream_index)
        write_atomically(self.directory / INDEX, json.dumps(index).encode())


def read(directory: Path, task: Task) -> Transitions:
    """The memory-mapped recording in `directory`. Raises `UsageError` if it is of another task than `task`."""
    index = _read_index(directory)
    arrays = _map_arrays(directory, "", index["arrays"], index["steps"])
    template = _get_recorded_fields(jax.eval_shape(lambda: Stream.zeros(task, (1, 1))))
    if (expected := flatten_with_paths(template).keys()) != arrays.keys():
        raise UsageError(f"it has the arrays {list(arrays)}, but this task needs {list(expected)}.")
    data = replace(Transitions(**unflatten_from_paths(template, arrays)), goals=tuple(index["goals"]))
    states = _map_arrays(directory, _STATE_PREFIX, index.get("states", {}), index.get("state_count", 0))
    provenance.check_task(data, states, task)
    return data


def _read_index(directory: Path) -> dict[str, Any]:
    if not (directory / INDEX).exists():
        raise UsageError(f"{INDEX} does not exist.")
    index = json.loads((directory / INDEX).read_bytes())
    require_version(index["version"], directory / INDEX)
    return index


def _append_arrays(directory: Path, prefix: str, arrays: dict[str, np.ndarray], block_index: int) -> dict[str, list]:
    """Write each array as block `block_index` of its file, which then ends. Return the dtypes and row shapes."""
    for i, x in enumerate(arrays.values()):
        with (directory / f"{prefix}{i}.bin").open("ab") as file:
            # A version 2 recording has no states, and zeros mark them as absent. Zero transitions would be learned.
            if prefix != _STATE_PREFIX and file.tell() < block_index * x.nbytes:
                raise OSError(f"{i}.bin no longer holds the steps that were recorded earlier.")
            file.truncate(block_index * x.nbytes)
            file.write(x.tobytes())
    return {name: [x.dtype.name, x.shape[1:]] for name, x in arrays.items()}


def _map_arrays(directory: Path, prefix: str, specs: dict[str, list], row_count: int) -> dict[str, np.ndarray]:
    arrays = {}
    for i, (name, (dtype, shape)) in enumerate(specs.items()):
        path, size = directory / f"{prefix}{i}.bin", row_count * math.prod(shape) * np.dtype(dtype).itemsize
        if not path.exists() or path.stat().st_size < size:
            raise UsageError(f"{path.name}, which holds {name}, is missing or shorter than {size:,} bytes.")
        shape = (row_count, *shape)
        arrays[name] = np.memmap(path, dtype, "r", shape=shape) if size else np.zeros(shape, dtype)
    return arrays


def _get_recorded_fields(stream: Stream) -> dict[str, PyTree]:
    names = "obs", "action", "next_obs", "terminated", "truncated", "outcome"
    return strip_hidden_state({name: getattr(stream, name) for name in names})
