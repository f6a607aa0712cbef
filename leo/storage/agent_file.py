"""Saved agents: safetensors files with versioned JSON metadata. Reading one executes and imports nothing."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from leo.checks import UsageError
from leo.storage.arrays import Arrays, describe, require_same
from leo.storage.directory import RunDirectory
from leo.storage.files import VERSION, require_version, write_atomically
from leo.storage.migrations import match_arrays, migrate_metadata

_METADATA_KEY = "leo-rl"


def write_agent(path: Path, arrays: Arrays, metadata: dict[str, Any]) -> None:
    """Write `arrays` and `metadata` to an agent file, atomically."""
    tensors = {name: np.asarray(_unwrap_key(x), order="C") for name, x in arrays.items()}
    header = {_METADATA_KEY: json.dumps({"version": VERSION} | metadata)}
    write_atomically(path, safetensors.numpy.save(tensors, header))


def read_raw_arrays(path: Path) -> Arrays:
    """The NumPy arrays of an agent file, with PRNG keys as their integer data."""
    return safetensors.numpy.load_file(path)


def read_arrays(path: Path, shapes: Arrays) -> Arrays:
    """The arrays of an agent file. Raises `UsageError` unless their paths, dtypes and shapes are those of `shapes`."""
    stored, expected = read_raw_arrays(path), {k: jax.eval_shape(_unwrap_key, x) for k, x in shapes.items()}
    match = match_arrays(stored, expected)
    current_names = {old: name for name, old in match.stored_names.items()}
    arrays = {current_names.get(name, name): x for name, x in stored.items() if name not in match.dropped}
    arrays |= {name: np.zeros(expected[name].shape, expected[name].dtype) for name in match.added}
    require_same(describe(arrays), describe(expected), path)
    return {
        k: jax.random.wrap_key_data(jnp.asarray(x)) if _is_key(shapes[k]) else jnp.asarray(x) for k, x in arrays.items()
    }


def read_metadata(path: Path) -> dict[str, Any]:
    """The metadata of an agent file, with the paths of its arrays under `arrays`."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = json.loads((file.metadata() or {})[_METADATA_KEY]) | {"arrays": list(file.keys())}
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise UsageError(f"{path} is corrupt, or is not a leo-rl agent ({error}).") from None
    require_version(metadata.get("version"), path)
    return migrate_metadata(metadata)


def find_agent_files(path: Path, seed: int | None = None) -> list[Path]:
    """`path` if it is a file, or else the agent files of that run directory: all of them, or that of `seed`."""
    path = path.expanduser()
    if path.is_file():
        return [path]
    if not path.exists():
        raise UsageError(f"There is no file or directory {path}.")
    if not (agents := RunDirectory(path).find_agents()):
        runs = [run.path for run in RunDirectory.find_all(path) if run.path != path]
        advice = f"Name one of its runs, such as {runs[0]}." if runs else "A run saves one with each checkpoint."
        raise UsageError(f"{path} contains no agent. {advice}")
    if seed is not None and seed not in agents:
        raise UsageError(f"{path} has no seed {seed}. Its seeds are {', '.join(map(str, agents))}.")
    return list(agents.values()) if seed is None else [agents[seed]]


def _unwrap_key(x: Any) -> Any:
    return jax.random.key_data(x) if _is_key(x) else x


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
