"""`train` and `resume`."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from leo import envs
from leo.checks import UsageError, typed
from leo.data import Transitions
from leo.envs.env import CUSTOM
from leo.run import display, sweeps
from leo.run.job import Job
from leo.run.loggers import Logger
from leo.run.planning import Planner
from leo.run.references import resolve_recipe
from leo.run.signals import Stopped
from leo.settings import Recipe
from leo.settings.run import RUNTIME_ONLY_FIELDS
from leo.storage.directory import RunDirectory
from leo.storage.files import enable_compilation_cache
from leo.trained import TrainedAgent


@typed
def train(recipe: Recipe | str, task: Any = None, *, loggers: Sequence[Logger] = (), **settings: Any) -> TrainedAgent:
    """Train an agent, or resume the run that the same call started, and return the first seed's agent.

    A list, tuple, range or array of values for a setting makes a sweep, with a run for each combination. The result is
    then the first run's agent, and `leo.load` gives the others.

    Args:
        recipe: A `Recipe`, the name of a built-in one, `file.py` or `module:name`.
        task: A `leo.envs.Task`, instead of the setting `env`.
        loggers: Each is called with every record of `metrics.jsonl`.
        settings: The recipe's settings, named like its flags with `_` for `-`. `data` may be `Transitions`.
    """
    recipe, recipe_reference = resolve_recipe(recipe)
    return train_resolved_recipe(recipe, recipe_reference, task, loggers, settings)


def train_resolved_recipe(
    recipe: Recipe, recipe_reference: str | None, task: Any, loggers: Sequence[Logger], overrides: dict[str, Any]
) -> TrainedAgent:
    """`train`, for what `resolve_recipe` returned."""
    _initialize_jax(overrides)
    data = overrides["data"] if isinstance(overrides.get("data"), Transitions) else None
    if data is not None:
        overrides = overrides | {"data": CUSTOM}
    if (task is not None or data is not None) and not overrides.get("out"):
        raise UsageError("A task or data set that is passed as an object has no name for the directory, so give `out`.")
    if task is not None:
        task = envs.require_task(task, "The task")
        if conflicts := [name for name in ("env", "env_args") if overrides.get(name) not in (None, CUSTOM, {})]:
            raise UsageError(f"The task is passed as an object, so leave `{conflicts[0]}` out.")
    planner = Planner(recipe, recipe_reference, task, data)
    jobs = [planner.plan_training(point) for point in sweeps.expand_sweep(recipe, overrides)]
    is_sweep = sweeps.find_sweep_axes(recipe, overrides)
    return _run_jobs(jobs, loggers, sweeps.SweepDirectory(jobs[0].directory.path.parent) if is_sweep else None)


@typed
def resume(
    path: str | Path,
    steps: float | None = None,
    *,
    task: envs.Task | str | None = None,
    recipe: Recipe | str | None = None,
    data: Transitions | str | Path | None = None,
    loggers: Sequence[Logger] = (),
    **settings: Any,
) -> TrainedAgent:
    """Resume a run or a sweep with its stored settings, and return the first agent.

    Args:
        path: The directory of the run or the sweep.
        steps: A new length, which extends or shortens the run. Schedules are rescaled to it. The run as it was is kept,
            and passing its previous length restores it.
        task: As in `leo.load`.
        recipe: As in `leo.load`.
        data: The run's data set, if it was passed as an object or has moved.
        loggers: As in `leo.train`.
        settings: Runtime-only settings: `checkpoint_seconds`, `shards`, `tensorboard` and `wandb`, which by default
            keep their last values, and `distributed`.
    """
    if fixed := sorted(settings.keys() - (RUNTIME_ONLY_FIELDS - {"out"})):
        raise UsageError(f"A run keeps its settings, so {fixed[0]} cannot be given when it resumes.")
    _initialize_jax(settings)
    directory = RunDirectory(Path(path).expanduser())
    sweep = None if directory.description_file.exists() else sweeps.SweepDirectory(directory.path)
    descriptions = (sweep and sweep.read_runs()) or {directory.path: directory.read_description()}
    resolved, recipe_reference = resolve_recipe(recipe) if recipe is not None else (None, None)
    planner = Planner(resolved, recipe_reference, task, Path(data) if isinstance(data, str) else data)
    overrides = settings if steps is None else settings | {"steps": steps}
    jobs = [planner.plan_resume(RunDirectory(run), stored, overrides) for run, stored in descriptions.items()]
    return _run_jobs(jobs, loggers, sweep)


def _run_jobs(jobs: list[Job], loggers: Sequence[Logger], sweep: sweeps.SweepDirectory | None) -> TrainedAgent:
    def write_sweep() -> None:
        if sweep:
            sweep.write_runs({job.directory.path: job.description for job in jobs})

    path = sweep.path if sweep else jobs[0].directory.path
    agent = jobs[0].run(loggers, path, write_sweep)
    for previous, job in itertools.pairwise(jobs):
        if previous.signal_number:
            display.log_message(f"Stopped between two runs. To resume: {job.references.format_resume_command(path)}")
            raise Stopped(previous.signal_number)
        job.run(loggers, path, write_sweep)
    return agent


def _initialize_jax(overrides: dict[str, Any]) -> None:
    enable_compilation_cache()
    if overrides.get("distributed") and not jax.distributed.is_initialized():
        jax.distributed.initialize()
