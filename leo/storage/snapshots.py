"""Snapshots, which make `resume --steps` reversible: before a run's length changes, it is copied to `previous/steps-N`.

A snapshot is itself a run directory. A run has no snapshot of its current length, unless a change of length was
interrupted. Restoring that snapshot then rolls the change back. Callers must have the run directory's lock.
"""

import shutil
from pathlib import Path

from leo.storage.directory import RunDirectory
from leo.storage.files import PARTIAL, write_atomically

_PARENT, _PREFIX = "previous", "steps-"


def find_snapshots(run: RunDirectory) -> dict[int, RunDirectory]:
    """The snapshots of `run`, keyed by their length in environment steps."""
    paths = {path.name.removeprefix(_PREFIX): path for path in (run.path / _PARENT).glob(f"{_PREFIX}*")}
    return {steps: RunDirectory(paths[str(steps)]) for steps in sorted(map(int, filter(str.isdecimal, paths)))}


def create_snapshot(run: RunDirectory, steps: int) -> Path:
    """Copy `run`, whose length is `steps`, and return the path of the copy."""
    partial, final = _clear_partial(run), run.path / _PARENT / f"{_PREFIX}{steps}"
    try:
        partial.mkdir(parents=True)
        _copy_run(run, partial)
    except OSError as error:
        _clear_partial(run)
        raise OSError(f"Cannot copy the run to {final}, so its length is unchanged: {error}") from error
    return partial.rename(final)


def restore_snapshot(run: RunDirectory, snapshot: RunDirectory) -> None:
    """Replace the files of `run` with those of `snapshot`, and delete the snapshot."""
    for path in _list_training_outputs(run):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    _copy_run(snapshot, run.path)
    snapshot.path.rename(_clear_partial(run))
    _clear_partial(run)


def _copy_run(source: RunDirectory, destination: Path) -> None:
    for path in _list_training_outputs(source):
        (shutil.copytree if path.is_dir() else shutil.copy2)(path, destination / path.name)
    # run.json has the run's length, so writing it last commits the copy.
    write_atomically(RunDirectory(destination).description_file, source.description_file.read_bytes())


def _list_training_outputs(run: RunDirectory) -> list[Path]:
    paths = (run.checkpoints, run.recording, run.metrics, *run.find_agents().values())
    return [path for path in paths if path.exists()]


def _clear_partial(run: RunDirectory) -> Path:
    shutil.rmtree(partial := run.path / _PARENT / PARTIAL, ignore_errors=True)
    return partial
