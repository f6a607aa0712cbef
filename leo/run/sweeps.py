"""Sweeps: a sequence of values for a setting gives a run for each combination, each in its own directory."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from leo.checks import UsageError
from leo.run import identity
from leo.settings import Recipe
from leo.settings.options import flatten_dict, merge, unflatten_key
from leo.settings.run import RUNTIME_ONLY_FIELDS
from leo.storage.directory import Description, RunDirectory
from leo.storage.files import read_json, write_json
from leo.storage.migrations import migrate_metadata

_MAX_NAME_LENGTH = 200  # file systems allow 255 bytes


def expand_sweep(recipe: Recipe, overrides: dict[str, Any]) -> list[dict[str, Any]]:
    """The overrides of each run, with `out` in the sweep's directory. If nothing is swept, `[overrides]`."""
    if not (axes := find_sweep_axes(recipe, overrides)):
        return [overrides]
    for name, values in axes.items():
        if name in RUNTIME_ONLY_FIELDS or not values:
            raise UsageError(f"{name} takes one value, but is {values}.")
    as_lists = merge(overrides, *map(unflatten_key, axes, axes.values(), strict=True))
    digest = identity.compute_digest({name: x for name, x in as_lists.items() if name not in RUNTIME_ONLY_FIELDS})
    parent = Path(overrides.get("out") or identity.RUNS_DIRECTORY / f"{identity.slugify(recipe.name)}-sweep-{digest}")
    points = {}
    for values in itertools.product(*axes.values()):
        name = _format_directory_name(dict(zip(axes, values, strict=True)))
        points[name] = merge(overrides, *map(unflatten_key, axes, values, strict=True), {"out": parent / name})
    return list(points.values())


def find_sweep_axes(recipe: Recipe, overrides: dict[str, Any]) -> dict[str, list[Any]]:
    """The values of each swept setting, by its dotted name. Array elements become Python values."""
    return {
        name: [x.tolist() if hasattr(x, "tolist") else x for x in values]
        for name, values in flatten_dict(overrides).items()
        if recipe.settings.is_sweep(name, values)
    }


@dataclass(frozen=True)
class SweepDirectory:
    """The parent of a sweep's run directories. Its `sweep.json` describes every run, so that all can be resumed."""

    path: Path

    def write_runs(self, descriptions: dict[Path, Description]) -> None:
        """Write `sweep.json`, from the description of each run directory."""
        write_json(self.path / "sweep.json", {"runs": {path.name: x for path, x in descriptions.items()}})

    def read_runs(self) -> dict[Path, Description]:
        """The description of each run directory, including those of runs that have not started."""
        planned = read_json(file)["runs"] if (file := self.path / "sweep.json").exists() else {}
        started = [RunDirectory(file.parent) for file in sorted(self.path.glob("*/run.json"))]
        descriptions = {self.path / Path(name).name: migrate_metadata(x) for name, x in planned.items()}
        return descriptions | {run.path: run.read_description() for run in started}


def _format_directory_name(point: dict[str, Any]) -> str:
    values = {name: int(x) if isinstance(x, float) and x.is_integer() else x for name, x in point.items()}
    name = ",".join(f"{name}={quote(str(x), safe='')}" for name, x in values.items())
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[:_MAX_NAME_LENGTH]}-{identity.compute_digest(values)}"
