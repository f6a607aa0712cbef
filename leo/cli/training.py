"""The `train` and `resume` commands. Their docstrings are their help."""

import sys
from pathlib import Path
from typing import Any

from tyro.conf import DisallowNone

from leo import run
from leo.checks import UsageError
from leo.cli import flags
from leo.run.references import resolve_recipe
from leo.run.training import train_resolved_recipe


def train(args: list[str], recipe: run.Recipe | str | None = None) -> None:
    """Train an agent. The same command resumes a run that was stopped."""
    program = Path(sys.argv[0]).name
    if recipe is None:
        names = f"{', '.join(run.RECIPES)}, or your own as FILE.py"
        if args and args[0] in flags.HELP:
            return print(f"usage: leo-rl train RECIPE [FLAGS]\n\nRecipes: {names}.\nFlags: leo-rl train RECIPE --help")
        if not args or args[0].startswith("-"):
            raise UsageError(f"Name a recipe first: {names}.")
        recipe, program, args = args[0], f"leo-rl train {args[0]}", args[1:]
    recipe, reference = resolve_recipe(recipe)
    train_resolved_recipe(recipe, reference, None, (), flags.parse_settings(recipe, program, args))


def resume(
    path: Path,
    /,
    steps: int | None = None,
    env: str | None = None,
    recipe: str | None = None,
    data: Path | None = None,
    checkpoint_seconds: float | None = None,
    shards: int | None = None,
    distributed: bool = False,
    tensorboard: DisallowNone[bool | None] = None,
    wandb: DisallowNone[str | None] = None,
) -> None:
    """Resume a run or a sweep, or change its length.

    Args:
        path: The directory of the run or the sweep.
        steps: A new length. Schedules are rescaled to it. Pass the previous length to restore the run as it was.
        env: The run's custom task, as module:function.
        recipe: The run's custom recipe, as FILE.py.
        data: The run's data set, if it has moved.
        checkpoint_seconds: Time between checkpoints. By default, unchanged.
        shards: How many devices to split each seed over. By default, unchanged.
        distributed: Join a multi-host job through jax.distributed.
        tensorboard: Also log to TensorBoard. By default, unchanged.
        wandb: Also log to this Weights & Biases project, or stop with none. By default, unchanged.
    """
    options: dict[str, Any] = {"checkpoint_seconds": checkpoint_seconds, "shards": shards, "tensorboard": tensorboard}
    overrides = {name: value for name, value in options.items() if value is not None}
    if wandb is not None:
        overrides["wandb"] = None if wandb.lower() == "none" else wandb
    run.resume(path, steps, task=env, recipe=recipe, data=data, distributed=distributed, **overrides)
