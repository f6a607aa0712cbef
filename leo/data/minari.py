"""Reading Minari's storage formats. Minari's own loader is not used, since it imports the code that a file names."""

import io
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from leo.checks import UsageError, import_extra
from leo.data.transitions import Transitions, flatten_fields

HDF5_NAME, METADATA_NAME = "main_data.hdf5", "metadata.json"
_KEYS = "observations", "actions", "rewards", "terminations", "truncations"
_JPEG_SIGNATURE = np.frombuffer(b"\xff\xd8\xff\xe0\x00\x10JFIF", np.uint8)


def read_directory(directory: Path) -> Transitions:
    """The data set whose `metadata.json` is in `directory`, in the arrow or parquet format."""
    metadata = json.loads((directory / METADATA_NAME).read_bytes())
    if (data_format := metadata.get("data_format", "hdf5")) == "hdf5":
        raise UsageError(f"its {HDF5_NAME} is missing.")
    if data_format not in ("arrow", "parquet"):
        raise UsageError(f"Minari's data_format is {data_format!r}, but must be hdf5, arrow or parquet.")
    dataset = import_extra("pyarrow.dataset", "minari")
    spaces = {f"{name}s": json.loads(metadata[f"{name}_space"]) for name in ("observation", "action")}

    def read_episode(index: int) -> dict[str, PyTree]:
        if not (path := directory / str(index)).is_dir():
            raise UsageError(f"the directory of episode {index} is missing.")
        table = dataset.dataset(str(path), format=data_format, ignore_prefixes=["_", ".", METADATA_NAME]).to_table()
        columns = {name: table[name].combine_chunks() for name in _KEYS}
        episode = {name: _decode_arrow(column, spaces.get(name, {})) for name, column in columns.items()}
        # Every column is padded to the length of the observations.
        return jax.tree.map(lambda x: x[:-1], episode) | {"observations": episode["observations"]}

    return _join_episodes([read_episode(index) for index in range(metadata["total_episodes"])])


def read_hdf5(file: Any) -> Transitions:
    """The data set in an open `h5py.File`."""
    return _join_episodes(
        [{name: _decode_hdf5(file[f"episode_{i}"][name]) for name in _KEYS} for i in range(len(file))]
    )


def _decode_hdf5(node: Any) -> PyTree:
    if hasattr(node, "keys"):
        if all(name.startswith("_index_") for name in node):
            return tuple(_decode_hdf5(node[f"_index_{i}"]) for i in range(len(node)))
        return {name: _decode_hdf5(node[name]) for name in node}
    x = node[()]
    # JPEG frames are rows of bytes: of variable length, or a matrix if all happen to have the same length.
    first_row = np.asarray(x[0] if len(x) else ())
    if first_row.dtype == np.uint8 and first_row.ndim == 1 and np.array_equal(first_row[:10], _JPEG_SIGNATURE):
        return _decode_jpeg([frame.tobytes() for frame in x])
    return x


def _decode_arrow(column: Any, space: dict[str, Any]) -> PyTree:
    pyarrow = import_extra("pyarrow", "minari")
    if space.get("type") == "Dict":
        return {name: _decode_arrow(column.field(name), part) for name, part in space["subspaces"].items()}
    if space.get("type") == "Tuple":
        return tuple(_decode_arrow(column.field(str(i)), part) for i, part in enumerate(space["subspaces"]))
    if pyarrow.types.is_binary(column.type):
        return _decode_jpeg(column.to_pylist())
    if pyarrow.types.is_fixed_size_list(column.type):
        shape = (
            np.shape(space["nvec"]) if "nvec" in space else np.atleast_1d(space["shape" if "shape" in space else "n"])
        )
        return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), *shape)
    return column.to_numpy(zero_copy_only=False)


def _decode_jpeg(frames: list[bytes]) -> np.ndarray:
    image = import_extra("PIL.Image", "minari")
    return np.stack([np.asarray(image.open(io.BytesIO(frame), formats=["JPEG"])) for frame in frames])


def _join_episodes(episodes: list[dict[str, PyTree]]) -> Transitions:
    if not episodes:
        raise UsageError("it has no episodes.")
    steps = []
    for index, episode in enumerate(episodes):
        obs, action, reward, terminated, truncated = (episode[name] for name in _KEYS)
        for name, x in flatten_fields(episode).items():
            if len(x) != (expected := len(reward) + name.startswith("observations")):
                raise UsageError(f"{name} of episode {index} has {len(x)} rows, but must have {expected}.")
        before, after = jax.tree.map(lambda x: x[:-1], obs), jax.tree.map(lambda x: x[1:], obs)
        steps.append((before, action, after, terminated, truncated, reward))
    *arrays, reward = jax.tree.map(lambda *parts: np.concatenate(parts), *steps)
    return Transitions(*arrays, reward=reward)
