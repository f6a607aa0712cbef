"""Checkpoints: directories named by their step, each with Orbax's arrays and a manifest of counters and checksums.

A checkpoint is renamed to its step only when it is complete, so a killed process leaves all of it or none.
"""

import contextlib
import glob
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.multihost_utils import sync_global_devices

from leo.checks import UsageError
from leo.storage import migrations
from leo.storage.arrays import Arrays, describe, require_same
from leo.storage.files import VERSION, require_version, write_atomically

_MANIFEST = "manifest.json"
_MAX_CHECKPOINTS = 2

# `position`: the host's counters. `arrays`: each array's dtype and shape. `files`: each file's CRC-32. And `version`.
Manifest = dict[str, Any]


class Checkpoint(NamedTuple):
    """A checkpoint whose checksums are valid."""

    path: Path
    manifest: Manifest


def save_checkpoint(directory: Path, step: int, states: dict[int, Arrays], counters: dict[str, Any]) -> None:
    """Save each seed's arrays and the host's `counters`, and delete old checkpoints. Every process must call this."""
    import orbax.checkpoint as ocp

    partial, final = directory / "partial", directory / str(step)
    if jax.process_index() == 0:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    sync_global_devices("checkpoint directory exists")
    try:
        with _link_for_orbax(partial) as link, ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
            checkpointer.save(link / "arrays", _to_orbax_tree(states))
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        shutil.rmtree(partial, ignore_errors=True)
        raise OSError(f"Cannot write a checkpoint in {directory}: {str(error).split(' [')[0]}") from error
    if jax.process_index() == 0:
        arrays, files = describe(next(iter(states.values()))), _compute_checksums(partial)
        _write_manifest(partial, {"version": VERSION, "position": counters, "arrays": arrays, "files": files})
        shutil.rmtree(final, ignore_errors=True)  # only a corrupt checkpoint can have this step
        partial.rename(final)
        for path in [path for path in list_checkpoints(directory) if int(path.name) <= step][_MAX_CHECKPOINTS:]:
            shutil.rmtree(path)
    sync_global_devices("checkpoint is complete")


def update_counters(directory: Path, step: int, counters: dict[str, Any]) -> None:
    """Replace the counters of the checkpoint at `step` without writing its arrays again."""
    if jax.process_index() == 0 and (manifest := _read_manifest(path := directory / str(step))):
        _write_manifest(path, manifest | {"position": counters})


def find_latest_checkpoint(directory: Path, warn: Callable[[str], None]) -> Checkpoint | None:
    """The latest valid checkpoint, or None if there are no checkpoints. `warn` is called for each corrupt one."""
    for path in (paths := list_checkpoints(directory)):
        if (manifest := _read_manifest(path)) and manifest["files"].items() <= _compute_checksums(path).items():
            return Checkpoint(path, manifest)
        warn(f"The checkpoint {path} is corrupt. Trying the previous one.")
    if paths:
        raise UsageError(f"Every checkpoint in {directory} is corrupt. Nothing was changed; choose another --out.")
    return None


def read_latest_manifest(directory: Path) -> Manifest | None:
    """The latest valid manifest. Unlike `find_latest_checkpoint`, this does not read the arrays."""
    return next(filter(None, map(_read_manifest, list_checkpoints(directory))), None)


def list_checkpoints(directory: Path) -> list[Path]:
    """The checkpoints in `directory`, latest first."""
    return sorted((path for path in directory.glob("*") if path.name.isdecimal()), key=lambda path: -int(path.name))


def restore_checkpoint(checkpoint: Checkpoint, shapes: dict[int, Arrays]) -> dict[int, Arrays]:
    """Each seed's arrays, with the shardings of `shapes`, regardless of the devices that saved them."""
    import orbax.checkpoint as ocp

    stored, expected = checkpoint.manifest["arrays"], next(iter(shapes.values()))
    match = migrations.match_arrays(stored, expected)
    targets = {seed: {old: state[name] for name, old in match.stored_names.items()} for seed, state in shapes.items()}
    kept = {name: x for name, x in stored.items() if name not in match.dropped}
    require_same(kept, describe(next(iter(targets.values()))), checkpoint.path)
    tree = _to_orbax_tree(targets)
    arguments = ocp.args.PyTreeRestore(tree, ocp.checkpoint_utils.construct_restore_args(tree), partial_restore=True)
    with _open_arrays(checkpoint.path) as path, ocp.PyTreeCheckpointer() as checkpointer:
        restored = checkpointer.restore(path, arguments)

    def get_array(seed: int, name: str) -> Any:
        if (x := shapes[seed][name]).size and name not in match.added:
            return restored[str(seed)][match.stored_names[name]]
        return jnp.zeros_like(x, device=x.sharding)

    return {seed: {name: get_array(seed, name) for name in expected} for seed in shapes}


def _to_orbax_tree(states: dict[int, Arrays]) -> dict[str, Arrays]:
    """Orbax accepts neither integer keys nor empty arrays."""
    return {str(seed): {k: x for k, x in state.items() if x.size} for seed, state in states.items()}


@contextlib.contextmanager
def _link_for_orbax(directory: Path) -> Iterator[Path]:
    """An absolute path to `directory` without `[`, `*` or `?`, because Orbax uses paths as unescaped glob patterns."""
    directory = directory.resolve()
    if glob.escape(str(directory)) == str(directory):
        yield directory
        return
    with tempfile.TemporaryDirectory() as temporary:
        (link := Path(temporary, "checkpoint")).symlink_to(directory)
        yield link


@contextlib.contextmanager
def _open_arrays(checkpoint: Path) -> Iterator[Path]:
    """A path from which Orbax can restore the arrays of `checkpoint`, which is not modified."""
    if (checkpoint / "arrays" / "manifest.ocdbt").exists():
        with _link_for_orbax(checkpoint) as link:
            yield link / "arrays"
        return
    import tensorstore

    # Up to leo-rl 0.3, Orbax did not merge its per-process databases under a path with square brackets.
    with tempfile.TemporaryDirectory() as temporary:
        merged = shutil.copytree(checkpoint.resolve() / "arrays", Path(temporary, "arrays"), copy_function=os.symlink)
        parent, *children = (
            tensorstore.KvStore.open({"driver": "ocdbt", "base": f"{path.as_uri()}/"}).result()
            for path in (merged, *merged.glob("ocdbt.process_*"))
        )
        for child in children:
            for key in child.list().result():
                parent[key] = child[key]
        yield merged


def _write_manifest(checkpoint: Path, manifest: Manifest) -> None:
    write_atomically(checkpoint / _MANIFEST, json.dumps(manifest | {"crc": _compute_crc(manifest)}).encode())


def _read_manifest(checkpoint: Path) -> Manifest | None:
    try:
        manifest = json.loads((checkpoint / _MANIFEST).read_bytes())
        version, crc = manifest["version"], manifest.pop("crc")
    except OSError, ValueError, KeyError:
        return None
    require_version(version, checkpoint)
    return manifest if crc == _compute_crc(manifest) else None


def _compute_crc(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps({k: x for k, x in manifest.items() if k != "version"}, sort_keys=True).encode())


def _compute_checksums(checkpoint: Path) -> dict[str, int]:
    files = (file for file in (checkpoint / "arrays").rglob("*") if file.is_file())
    return {file.relative_to(checkpoint).as_posix(): zlib.crc32(file.read_bytes()) for file in files}
