"""Reading a data set from disk. No format can execute code."""

import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from leo.checks import UsageError, import_extra
from leo.data import layouts, minari, recording
from leo.data.transitions import Transitions
from leo.envs import Task

_ZIP_SIGNATURE, _HDF5_SIGNATURE, _NPY_SIGNATURE = b"PK", b"\x89HDF", b"\x93NUMPY"
_OTHER_SIGNATURES = {
    _NPY_SIGNATURE: "it is a single .npy array. Pass the directory that has one .npy file for each key",
    b"PAR1": "it is one parquet file. Pass the directory of the Minari data set",
    b"ARROW1": "it is one arrow file. Pass the directory of the Minari data set",
    b"version https://git-lfs": "it is a Git LFS pointer. Download the file with git lfs pull",
    b"\x1f\x8b": "it is compressed with gzip. Decompress it first",
    b"\x80": "it holds serialized Python objects. Save its arrays with numpy.savez",
}
_CORRUPTION_ERRORS = ValueError, TypeError, LookupError, EOFError, OSError, zipfile.BadZipFile, zlib.error


def read(path: str | Path, task: Task) -> Transitions:
    """Read the transitions at `path`. Validate them with `checked` before use.

    Args:
        path: A `.npz` or HDF5 file, a directory of `.npy` files, a Minari data set, or a run with a recording.
        task: The task that the data belong to.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise UsageError(f"There is no data at {path}: no such file or directory.")
    try:
        return _read_file(path, task) if path.is_file() else _read_directory(path, task)
    except UsageError as error:
        cause = str(error)
    except _CORRUPTION_ERRORS as error:
        is_system_error = isinstance(error, OSError) and error.errno
        cause = f"{error}." if is_system_error else f"it is corrupt or incomplete ({type(error).__name__}: {error})."
    raise UsageError(f"Cannot read the data in {path}: {cause}")


def _read_file(path: Path, task: Task) -> Transitions:
    with path.open("rb") as file:
        header = file.read(32)
    if header.startswith(_ZIP_SIGNATURE):
        return layouts.parse_arrays(_read_npz(path), task.env.episode_steps)
    if header.startswith(_HDF5_SIGNATURE):
        return _read_hdf5(path, task)
    causes = [cause for signature, cause in _OTHER_SIGNATURES.items() if header.startswith(signature)]
    raise UsageError(
        f"{causes[0] if causes else 'it is neither a .npz nor an HDF5 file' if header else 'it is empty'}."
    )


def _read_directory(path: Path, task: Task) -> Transitions:
    for directory in (path, path / "transitions", path / "data"):
        if (directory / recording.INDEX).exists():
            return recording.read(directory, task)
        if (directory / minari.HDF5_NAME).exists():
            return _read_file(directory / minari.HDF5_NAME, task)
    if files := sorted(path.glob("*.npy")):
        arrays = {file.stem: _map_npy(file) for file in files if not layouts.is_ignored(file.stem)}
        return layouts.parse_arrays(arrays, task.env.episode_steps)
    for directory in (path, path / "data"):
        if (directory / minari.METADATA_NAME).exists():
            return minari.read_directory(directory)
    raise UsageError("the directory has no .npy files, recording (--record) or Minari data set.")


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if not layouts.is_ignored(key := name.removesuffix(".npy")):
                with archive.open(name) as file:
                    _check_npy_header(name, file)
                    file.seek(0)
                    arrays[key] = np.lib.format.read_array(file, allow_pickle=False)
    return arrays


def _map_npy(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        _check_npy_header(path.name, file)
    return np.load(path, mmap_mode="r", allow_pickle=False)


def _check_npy_header(name: str, file: IO[bytes]) -> None:
    """Raise `UsageError` for the two faults for which NumPy's message would advise enabling pickle."""
    if file.read(len(_NPY_SIGNATURE)) != _NPY_SIGNATURE:
        raise UsageError(f"{name} is not a NumPy array.")
    file.read(4)  # the format version and the header's length, which may contain a newline
    if b"'|O'" in file.readline(4096):
        raise UsageError(f"{name} holds Python objects. Save numeric arrays, and a dict's fields as KEY.FIELD.")


def _read_hdf5(path: Path, task: Task) -> Transitions:
    h5py = import_extra("h5py", "minari")
    with h5py.File(path, "r") as file:
        if all(name.startswith("episode_") for name in file):
            return minari.read_hdf5(file)
        names: list[str] = []
        file.visit(names.append)
        names = [name for name in names if isinstance(file[name], h5py.Dataset) and not layouts.is_ignored(name)]
        return layouts.parse_arrays({name: np.asarray(file[name]) for name in names}, task.env.episode_steps)
