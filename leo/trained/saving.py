"""Saving trained agents, and loading them with their recipe, settings and task."""

import shlex
from itertools import zip_longest
from pathlib import Path
from typing import Any

import equinox as eqx
import jax

from leo import envs
from leo.agents import Agent, Buffer, Learner
from leo.checks import UsageError, typed
from leo.envs.env import CUSTOM
from leo.envs.registry import is_user_code
from leo.fields import describe_structure
from leo.settings import RECIPES, Recipe, Settings, find_recipe, make_task
from leo.storage import agent_file, migrations
from leo.storage.arrays import flatten_with_paths, unflatten_from_paths
from leo.storage.files import enable_compilation_cache
from leo.trained.agent import TrainedAgent


def strip_optimizer_state(agent: Agent) -> Agent:
    """`agent` without its optimizer states and buffers, which acting does not need."""

    def strip_module(module: Any) -> Any:
        if isinstance(module, Learner):
            return eqx.tree_at(lambda learner: learner.opt_state, module, ())
        return None if isinstance(module, Buffer) else module

    return jax.tree.map(strip_module, agent, is_leaf=lambda module: isinstance(module, Learner | Buffer))


def make_metadata(recipe_name: str, settings: Settings, task: envs.Task) -> dict[str, Any]:
    """The entries that `run.json` and an agent file's metadata share."""
    goals, observation = list(task.goals.names), describe_structure(task.example_obs)
    return {"recipe": recipe_name, "settings": settings.identity(), "goals": goals, "observation": observation}


def save_agent(trained: TrainedAgent, path: Path) -> None:
    """Write `trained` to the agent file `path`."""
    metadata = make_metadata(trained.recipe, trained.settings, trained.task)
    metadata |= {"seed": trained.seed, "step": trained.step}
    agent_file.write_agent(path, flatten_with_paths(trained.agent), metadata)


@typed
def load(
    path: str | Path,
    seed: int | None = None,
    *,
    task: envs.Task | str | None = None,
    recipe: Recipe | str | None = None,
) -> TrainedAgent:
    """Load a trained agent.

    Built-in recipes and environments are found by name. Code that a file names is never imported, so a custom task or
    recipe must be passed.

    Args:
        path: An agent file, or a run directory.
        seed: Which of the run's seeds to load. By default, the first.
        task: A `Task`, `module:function` or `file.py`. Its goal names and observation fields must be those of the
            training task. Its dynamics may differ.
        recipe: A `Recipe`, `module:name` or `file.py`.
    """
    enable_compilation_cache()
    path = agent_file.find_agent_files(Path(path), seed)[0]
    metadata = agent_file.read_metadata(path)
    recipe, settings, task = restore_run_spec(metadata, path, task, recipe)
    task = migrations.migrate_task(task, metadata["arrays"])
    template = strip_optimizer_state(eqx.filter_eval_shape(recipe.build, task, settings, jax.random.key(0)))
    agent = unflatten_from_paths(template, agent_file.read_arrays(path, flatten_with_paths(template)))
    return TrainedAgent(agent, task, recipe.name, settings, metadata["seed"], metadata["step"])


def restore_run_spec(
    metadata: dict[str, Any], path: Path, task: envs.Task | str | None, recipe: Recipe | str | None
) -> tuple[Recipe, Settings, envs.Task]:
    """The recipe, settings and task of `metadata`, which was read from `path`. See `load` for the other arguments."""
    if recipe is None and metadata["recipe"] not in RECIPES:
        raise UsageError(
            f"{path} was trained with the custom recipe {metadata['recipe']}. "
            "Pass it as --recipe FILE.py, or as recipe= in Python."
        )
    recipe = find_recipe(recipe or metadata["recipe"])
    if task is None and (env := metadata["settings"]["env"]) not in envs.NAMES:
        reference = "MODULE:FUNCTION" if env == CUSTOM else shlex.quote(env)
        raise UsageError(f"{path} was trained on a custom task. Pass it as --env {reference}, or as task= in Python.")
    settings = migrations.restore_settings(recipe, metadata["settings"])
    if isinstance(task, str):
        # The stored options belong to the training environment, or to the user code that now provides it.
        is_training_env = envs.resolve_env_name(task) == settings.env or (
            is_user_code(task) and is_user_code(settings.env)
        )
        task = envs.make(task, **(settings.env_options if is_training_env else {}))
    task = make_task(settings, task)
    if difference := find_task_mismatch(metadata, task):
        raise UsageError(f"{path} does not fit this task: {difference}.")
    return recipe, settings, task


def find_task_mismatch(metadata: dict[str, Any], task: envs.Task) -> str | None:
    """The first difference between the goal names or observation fields of `task` and those in `metadata`, if any."""
    for index, (stored, current) in enumerate(zip_longest(metadata["goals"], task.goals.names)):
        if stored != current:
            counts = f"it has {len(metadata['goals'])} goals and the task {len(task.goals)}"
            return f"{counts}, and goal {index} was {stored or 'absent'}, now {current or 'absent'}"
    current = describe_structure(task.example_obs)
    stored = metadata.get("observation", current)  # absent in format version 1
    for name in stored | current:
        if stored.get(name) != current.get(name):
            return f"{name} was {stored.get(name, 'absent')}, now {current.get(name, 'absent')}"
    return None
