"""The metrics and settings of runs as one DataFrame."""

from pathlib import Path
from typing import Any

from leo.checks import UsageError, typed
from leo.settings.options import flatten_dict
from leo.storage.directory import RunDirectory, get_scored_goals


@typed
def results(*runs: str | Path) -> Any:
    """A pandas DataFrame with a row for each run, seed and log point: `run`, `seed`, `step`, metrics and settings.

    Per-goal metrics are dicts keyed by goal name.

    Args:
        runs: Run directories, or directories that contain runs and sweeps at any depth.
    """
    import pandas

    if not runs:
        raise UsageError("Give one or more run directories.")
    rows = []
    for directory in dict.fromkeys(directory for run in runs for directory in RunDirectory.find_all(run)):
        description = directory.read_description()
        settings = {"recipe": description["recipe"]} | flatten_dict(description["settings"])
        goals = get_scored_goals(description)
        for record in directory.read_records():
            record |= {k: dict(zip(goals, x, strict=True)) for k, x in record.items() if isinstance(x, list)}
            index = {"run": str(directory.path), "seed": record["seed"], "step": record["step"]}
            rows.append(index | record | {name: x for name, x in settings.items() if name not in record})
    return pandas.DataFrame(rows)
