"""The format version and atomic writes, which all stored files share, and the compilation cache."""

import json
import os
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from leo.checks import UsageError

VERSION = 3  # of every file format
PARTIAL = ".partial"  # the suffix of a file or directory that is still being written


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path`, so that after a crash it has either its old content or all of `content`."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write `content` atomically, with the current format version."""
    write_atomically(path, json.dumps(content | {"version": VERSION}, indent=1).encode())


def read_json(path: Path) -> dict[str, Any]:
    """Read what `write_json` wrote. Raises `UsageError` if it is corrupt or has a later format version."""
    try:
        content = json.loads(path.read_bytes())
        version = content["version"]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is corrupt ({type(error).__name__}: {error}).") from None
    require_version(version, path)
    return content


def require_version(version: object, path: Path) -> None:
    """Raise `UsageError` if this release cannot read the format `version` of the file at `path`."""
    if version not in range(1, VERSION + 1):
        raise UsageError(f"{path} has format version {version}, and this leo-rl reads up to {VERSION}. Upgrade leo-rl.")


def enable_compilation_cache() -> None:
    """Enable JAX's persistent compilation cache in the user's cache directory, unless a directory is already set."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        compilation_cache.set_cache_dir(platformdirs.user_cache_dir("leo-rl"))
        compilation_cache.reset_cache()  # JAX reads the directory at its first compilation, which may have happened
