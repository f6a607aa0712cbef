"""Which run directory a command refers to, and whether the run there has the same settings, task and data."""

import hashlib
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from leo.checks import UsageError
from leo.data import Transitions
from leo.envs import Task, fingerprint
from leo.run import display
from leo.settings import RECIPES, Recipe, Settings
from leo.settings.options import flatten_dict
from leo.storage import migrations
from leo.storage.directory import Description, RunDirectory
from leo.trained.saving import find_task_mismatch

RUNS_DIRECTORY = Path("runs")
INPUT_PATH_FIELDS = ("data", "init")


def find_run_directory(recipe: Recipe, settings: Settings, override_names: Collection[str]) -> RunDirectory:
    """`settings.out`, or the directory under runs/ that the same command created, or else a new one there."""
    if settings.out is not None:
        return RunDirectory(settings.out.expanduser())
    name = slugify(f"{recipe.name}-{settings.env}")
    for path in sorted(RUNS_DIRECTORY.glob(f"{name}*/run.json")):
        directory = RunDirectory(path.parent)
        try:
            if not list_setting_differences(directory.read_description(), recipe, settings, override_names):
                return directory
        except UsageError:  # corrupt, or written by a later release
            continue
    has_overrides = set(override_names) & set(flatten_dict(settings.identity())) - {"env"}
    if has_overrides or RunDirectory(RUNS_DIRECTORY / name).description_file.exists():
        name += "-" + compute_digest(settings.identity())
    return RunDirectory(RUNS_DIRECTORY / name)


def slugify(name: str) -> str:
    """`name` with only characters that are safe in a directory name."""
    return re.sub(r"[^\w-]+", "-", name)


def compute_digest(values: dict[str, Any]) -> str:
    """An eight-character hash of `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:8]


def list_setting_differences(
    stored: Description, recipe: Recipe, settings: Settings, override_names: Collection[str]
) -> list[str]:
    """How a command differs from the one that started the run `stored`.

    For a built-in recipe only the settings that either command overrides are compared, so that a run is still found
    after a release changes a preset. For a custom recipe, whose presets the user edits, all settings are compared.
    """
    if stored["recipe"] != recipe.name:
        return [f"the recipe was {stored['recipe']}, now {recipe.name}"]
    previous = migrations.restore_settings(recipe, stored["settings"])
    before, now = flatten_dict(previous.identity()), flatten_dict(settings.identity())
    overridden = {"env", "preset", *override_names, *get_override_names(stored, recipe)}
    same_paths = dict(resolve_input_paths(settings).items() & stored.get("paths", {}).items())
    compared = overridden if recipe.name in RECIPES else {*before, *now}
    compared -= {*same_paths, *migrations.find_changed_defaults(previous, settings)}
    return [
        f"{name} was {before.get(name)}, now {now.get(name)}"
        for name in now | before
        if name in compared and before.get(name) != now.get(name)
    ]


def get_override_names(stored: Description, recipe: Recipe) -> list[str]:
    """The names of the settings that the user gave to the run `stored`."""
    return stored["asked"] if "asked" in stored else migrations.infer_overridden_names(recipe, stored["settings"])


def resolve_input_paths(settings: Settings) -> dict[str, str]:
    """The absolute paths of the settings `data` and `init`, where they exist on disk."""
    paths = {name: path.expanduser() for name in INPUT_PATH_FIELDS if (path := getattr(settings, name))}
    return {name: str(path.resolve()) for name, path in paths.items() if path.exists()}


def find_input_change(stored: Description, current: Description, task: Task, data: Transitions | None) -> str | None:
    """How the task or the data set has changed since the run `stored` started, if it has."""
    if mismatch := find_task_mismatch(stored, task):
        return mismatch
    checksum = data.sampled_checksum() if data is not None and stored["version"] < 3 else current["data"]
    if stored.get("data") != checksum:
        return "its data set has changed"
    before, now = (description.get("task", {}).get("fingerprint") for description in (stored, current))
    if before and now and not fingerprint.is_comparable(before, now):
        display.log_message("JAX's random numbers have changed since this run started, so its task is not verified.")
    elif before and now and fingerprint.has_changed(before, now):
        return f"the dynamics, observations or goals of {stored['task']['name']} have changed"
    return None
