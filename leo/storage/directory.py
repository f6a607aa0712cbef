"""A run directory: its description, metrics, agent files and lock."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from leo.checks import UsageError
from leo.storage.files import PARTIAL, read_json, write_json
from leo.storage.migrations import migrate_metadata

LogRecord = dict[str, Any]  # one line of metrics.jsonl
Description = dict[str, Any]  # the content of run.json
_DESCRIPTION, _LOCK = "run.json", ".lock"


@dataclass(frozen=True)
class RunDirectory:
    """The files of one run, under `path`."""

    path: Path

    @classmethod
    def find_all(cls, path: str | Path) -> list[RunDirectory]:
        """The run at `path`, or every run at any depth below it. With none, `path` itself, whose readers raise."""
        path, runs = Path(path).expanduser(), []
        for parent, children, files in os.walk(path, followlinks=True):
            if _DESCRIPTION in files:
                runs.append(Path(parent))
                children.clear()
        return [cls(run) for run in sorted(runs) or [path]]

    @property
    def checkpoints(self) -> Path:
        """The directory of checkpoints."""
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        """`metrics.jsonl`, which has a log record for each seed and log point."""
        return self.path / "metrics.jsonl"

    @property
    def recording(self) -> Path:
        """The directory of the transitions that the setting `record` writes."""
        return self.path / "transitions"

    @property
    def description_file(self) -> Path:
        """`run.json`."""
        return self.path / _DESCRIPTION

    def get_agent_path(self, seed: int) -> Path:
        """The path of the agent file of `seed`."""
        return self.path / f"agent-seed{seed}.safetensors"

    def find_agents(self) -> dict[int, Path]:
        """The agent files that exist, by seed."""
        matches = (re.fullmatch(r"agent-seed(\d+)\.safetensors", path.name) for path in self.path.glob("*"))
        return {seed: self.get_agent_path(seed) for seed in sorted(int(match[1]) for match in matches if match)}

    def read_description(self) -> Description:
        """The content of `run.json`, with current setting names."""
        if not self.description_file.is_file():
            raise UsageError(f"{self.path} is not a run directory: it has no {_DESCRIPTION}.")
        return migrate_metadata(read_json(self.description_file))

    def write_description(self, description: Description) -> None:
        """Write `run.json`."""
        write_json(self.description_file, description)

    def read_records(self) -> list[LogRecord]:
        """The log records in `metrics.jsonl`, without a last line that is still being written."""
        if not self.metrics.exists():
            return []
        return [json.loads(line) for line in self.metrics.read_bytes().split(b"\n")[:-1]]

    def append_records(self, records: list[LogRecord]) -> int:
        """Append `records` to `metrics.jsonl`, and return its size in bytes."""
        try:
            with self.metrics.open("ab") as file:
                file.write("".join(json.dumps(record) + "\n" for record in records).encode())
                file.flush()
                os.fsync(file.fileno())  # the next checkpoint stores this size
                return file.tell()
        except OSError as error:
            raise OSError(f"Cannot write {self.metrics}: {error.strerror}.") from error

    def truncate_metrics(self, size: int) -> None:
        """Truncate `metrics.jsonl` to `size` bytes, which drops the records that were written after a checkpoint."""
        if self.append_records([]) < size:
            raise UsageError(f"{self.metrics} is shorter than it was at the last checkpoint. Restore it to resume.")
        os.truncate(self.metrics, size)

    def contains_run(self) -> bool:
        """Whether a run has started here. Raises `UsageError` if the directory contains other files instead."""
        if self.description_file.exists():
            return True
        if self.path.is_file() or any(path.name not in (_LOCK, _DESCRIPTION + PARTIAL) for path in self.path.glob("*")):
            raise UsageError(f"{self.path} already contains files that are not a run's. Choose another --out.")
        return False

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Create and lock the directory. The operating system releases the lock if this process is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise UsageError(f"Another process is training in {self.path}.") from None
        with lock:
            yield


def get_scored_goals(description: Description) -> list[str]:
    """The names of a run's goals that are not auxiliary. Per-goal lists in its log records follow this order."""
    return [name for name in description["goals"] if name not in description.get("auxiliary_goals", ())]
