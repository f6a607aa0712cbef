"""Turning the arguments of `train` and `resume` into validated jobs, before any of them trains or writes a file."""

import uuid
from collections.abc import Collection
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from leo import data as data_sets
from leo import envs
from leo.checks import UsageError
from leo.data import Transitions
from leo.envs import fingerprint
from leo.envs.env import CUSTOM
from leo.run import display, identity, validation
from leo.run.job import Job
from leo.run.references import PYTHON_OBJECT, References
from leo.run.warm_start import inherit_network_settings
from leo.settings import Recipe, Settings, make_task
from leo.settings.options import flatten_dict
from leo.settings.recipe import TASK_FIELDS, load_user_task
from leo.settings.run import RUNTIME_ONLY_FIELDS
from leo.storage import checkpoints, migrations, snapshots
from leo.storage.directory import Description, RunDirectory
from leo.storage.files import VERSION
from leo.trained.saving import make_metadata, restore_run_spec

_PACKAGES = ("leo-rl", "jax", "jaxlib", "equinox", "optax")
# `resume` reuses these. `out` is the directory itself, and `distributed` depends on how the process was launched.
_STORED_RUNTIME_FIELDS = RUNTIME_ONLY_FIELDS - {"out", "distributed"}
_PRESET_INPUT_FIELDS = ("env", "preset", "data", "goals", "task_reward", "init")  # other defaults depend on these


@dataclass
class Planner:
    """Plans the jobs of one command. Runs with the same task and data share one copy of them.

    Attributes:
        recipe: What the user passed as the recipe, resolved. None stands for each stored run's built-in recipe.
        recipe_reference: See `References.recipe`.
        task: What the user passed as the task, if anything.
        data: A data set that the user passed as an object, or to `resume` as its new path.
    """

    recipe: Recipe | None
    recipe_reference: str | None
    task: envs.Task | str | None
    data: Transitions | Path | None
    _inputs: dict[tuple[str, str | None], _Inputs] = field(default_factory=dict)

    def plan_training(self, overrides: dict[str, Any]) -> Job:
        """The job that `train` runs for `overrides`, which contains no sweep."""
        recipe, task = self.recipe, self.task
        assert recipe is not None and not isinstance(task, str)
        task, names = task or load_user_task(overrides), flatten_dict(overrides).keys()
        settings = recipe.configure(task, **inherit_network_settings(recipe, overrides))
        preset_inputs = {name: getattr(settings, name) for name in _PRESET_INPUT_FIELDS}
        defaults = recipe.configure(task, **inherit_network_settings(recipe, preset_inputs))
        task, directory = make_task(settings, task), identity.find_run_directory(recipe, settings, names)
        validation.validate_run(recipe, task, settings)
        paths = identity.resolve_input_paths(settings)
        if not directory.contains_run():
            validation.validate_overrides(settings, defaults, task, names)
            return self._make_job(recipe, task, settings, directory, names, paths, None)
        stored = directory.read_description()
        if differences := identity.list_setting_differences(stored, recipe, settings, names):
            command = self._get_references(settings).format_resume_command(directory.path)
            raise UsageError(
                f"{directory.path} contains another run: {'; '.join(differences)}. "
                f"Choose another --out, or resume that run: {command}"
            )
        runtime = settings.model_dump(include=RUNTIME_ONLY_FIELDS)
        kept = migrations.restore_settings(recipe, stored["settings"] | runtime)
        if kept.model_copy(update={name: getattr(settings, name) for name in paths}).identity() != settings.identity():
            display.log_message(f"The defaults have changed since {directory.path} started. It keeps its settings.")
        return self._make_job(recipe, task, kept, directory, identity.get_override_names(stored, recipe), paths, stored)

    def plan_resume(self, directory: RunDirectory, stored: Description, overrides: dict[str, Any]) -> Job:
        """The job that resumes the run `stored`, with `overrides` of `steps` and of runtime-only settings."""
        if self.recipe is not None and self.recipe.name != stored["recipe"]:
            raise UsageError(f"{directory.path} was trained with {stored['recipe']}, but recipe is {self.recipe.name}.")
        recipe, previous, task = restore_run_spec(stored, directory.path, self.task, self.recipe)
        settings = recipe.settings(**previous.identity() | stored.get("runtime", {}) | overrides, out=directory.path)
        settings = settings.model_copy(update={"steps": _resolve_steps(directory, previous, settings)})
        if self.data is None and settings.data == Path(CUSTOM):
            raise UsageError(f"{directory.path} was given its data as an object. Pass it to leo.resume as data=.")
        if self.data is not None and settings.data is None:
            raise UsageError(f"data would have no effect, since {directory.path} does not learn from a data set.")
        validation.validate_run(recipe, task, settings)
        # The stored absolute paths work from any directory. If they are gone, the project may have been moved.
        paths = identity.resolve_input_paths(settings)
        paths |= {name: path for name, path in stored.get("paths", {}).items() if Path(path).exists()}
        paths |= {"data": str(self.data.expanduser().resolve())} if isinstance(self.data, Path) else {}
        if settings.data and "data" not in paths and self.data is None:
            raise UsageError(f"The data set {settings.data} of {directory.path} was not found. Pass --data PATH.")
        names = [*identity.get_override_names(stored, recipe), *overrides]
        return self._make_job(recipe, task, settings, directory, names, paths, stored)

    def _make_job(
        self,
        recipe: Recipe,
        task: envs.Task,
        settings: Settings,
        directory: RunDirectory,
        override_names: Collection[str],
        paths: dict[str, str],
        stored: Description | None,
    ) -> Job:
        data = self.data if isinstance(self.data, Transitions) else paths.get("data", settings.data)
        key = settings.model_dump_json(include={*TASK_FIELDS, "data"}), paths.get("data")
        if key not in self._inputs:
            self._inputs[key] = _load_inputs(task, settings, data)
        inputs = self._inputs[key]
        description = make_metadata(recipe.name, settings, inputs.task) | {
            "version": VERSION,
            "auxiliary_goals": sorted(task.goals.auxiliary),
            "asked": sorted(set(override_names) & set(flatten_dict(settings.identity()))),
            "runtime": settings.model_dump(include=_STORED_RUNTIME_FIELDS),
            "paths": paths,
            "task": {"name": type(task.env).__name__, "fingerprint": inputs.fingerprint},
            "data": inputs.checksum,
            "versions": {name: metadata.version(name) for name in _list_packages(settings)},
            "id": uuid.uuid4().hex[:16],
        }
        if stored is not None:
            if change := identity.find_input_change(stored, description, task, inputs.data):
                raise UsageError(f"{directory.path} contains a run on another task: {change}. Choose another --out.")
            description |= {name: stored[name] for name in ("task", "versions", "id") if name in stored}
        stored = stored if directory.contains_run() else None  # a sweep also describes runs that have not started
        references = self._get_references(settings)
        return Job(recipe, inputs.task, settings, directory, description, stored, inputs.data, references)

    def _get_references(self, settings: Settings) -> References:
        task = self.task if isinstance(self.task, str) else PYTHON_OBJECT if settings.env == CUSTOM else settings.env
        data = PYTHON_OBJECT if settings.data == Path(CUSTOM) else None
        return References(None if task in envs.NAMES else task, self.recipe_reference, data, settings.distributed)


@dataclass(frozen=True)
class _Inputs:
    task: envs.Task
    fingerprint: fingerprint.Fingerprint | None
    data: Transitions | None
    checksum: int | None


def _load_inputs(task: envs.Task, settings: Settings, data: Transitions | str | Path | None) -> _Inputs:
    if data is not None:
        data = data_sets.checked(data if isinstance(data, Transitions) else data_sets.read(Path(data), task), task)
    is_built_in = settings.env in envs.NAMES  # its settings determine it
    checksum = None if data is None else data.checksum()
    return _Inputs(task, None if is_built_in else fingerprint.compute_fingerprint(task), data, checksum)


def _list_packages(settings: Settings) -> tuple[str, ...]:
    return (*_PACKAGES, "craftax") if settings.env in envs.NAMES and settings.env.startswith("craftax") else _PACKAGES


def _resolve_steps(directory: RunDirectory, previous: Settings, requested: Settings) -> int:
    """The value of `steps` to resume with. A length that the run has had keeps its exact value."""
    if requested.updates == previous.updates:
        return previous.steps
    available, length = snapshots.find_snapshots(directory), requested.updates * requested.steps_per_update
    if length in available:
        return available[length].read_description()["settings"]["steps"]
    manifest = checkpoints.read_latest_manifest(directory.checkpoints)
    done = (manifest["position"]["update"] if manifest else 0) * requested.steps_per_update
    if not manifest and directory.find_agents():  # finished, and its checkpoints were deleted
        done = previous.updates * previous.steps_per_update
    if length <= done:
        lengths = f", or one of its earlier lengths: {', '.join(map(str, available))}" if available else ""
        raise UsageError(
            f"steps is {requested.steps:,}, but must exceed the {done:,} that {directory.path} has trained{lengths}."
        )
    return requested.steps
