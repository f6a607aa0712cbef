"""How a run refers to its recipe and task: in `run.json`, and in the commands that it prints."""

import filecmp
import inspect
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from leo.settings import RECIPES, Recipe, find_recipe

PYTHON_OBJECT = "..."  # stands for an argument that has no command-line form


@dataclass(frozen=True)
class References:
    """The arguments that `load` and `resume` need for a run: a string, `PYTHON_OBJECT`, or None if there is no need."""

    task: str | None = None
    recipe: str | None = None
    data: str | None = None
    distributed: bool = False

    def format_eval_command(self, path: Path) -> str:
        """The shell command, or else the Python call, that evaluates the run at `path`."""
        arguments = {"task": self.task, "recipe": self.recipe}
        return _format_command("eval", path, arguments) or f"{_format_call('load', path, arguments)}.evaluate()"

    def format_resume_command(self, path: Path, steps: int | None = None) -> str:
        """The shell command, or else the Python call, that resumes the run at `path`."""
        arguments = {"steps": steps, "task": self.task, "recipe": self.recipe, "data": self.data}
        arguments |= {"distributed": self.distributed}
        return _format_command("resume", path, arguments) or _format_call("resume", path, arguments)


def resolve_recipe(recipe: Recipe | str) -> tuple[Recipe, str | None]:
    """The recipe to train, and its `References.recipe`.

    Runs of a built-in recipe are loaded by its name alone. So a recipe that has such a name but other code is renamed
    to NAME-custom, and must be passed to `load` and `resume`.
    """
    resolved = find_recipe(recipe)
    if resolved.name in RECIPES:
        built_in = find_recipe(resolved.name)
        if replace(resolved, presets=built_in.presets) == built_in or _is_file_copy(resolved, built_in):
            return resolved, None
    reference = recipe if isinstance(recipe, str) else _find_script_reference(recipe)
    return replace(resolved, name=f"{resolved.name}-custom") if resolved.name in RECIPES else resolved, reference


def _is_file_copy(recipe: Recipe, built_in: Recipe) -> bool:
    """Whether `recipe` is defined by the file of `built_in` run as a script, or by an identical copy of that file."""
    namespace = getattr(recipe.build, "__globals__", {})
    return (
        namespace.get("recipe") is recipe
        and Path(namespace.get("__file__", "")).is_file()
        and filecmp.cmp(namespace["__file__"], inspect.getfile(built_in.build), shallow=False)
    )


def _find_script_reference(recipe: Recipe) -> str:
    """The running script, if `recipe` is its variable `recipe`, which is what `--recipe FILE.py` loads."""
    is_script_recipe = getattr(sys.modules["__main__"], "recipe", None) is recipe and sys.argv[0].endswith(".py")
    return sys.argv[0] if is_script_recipe and hasattr(sys.modules["__main__"], "__file__") else PYTHON_OBJECT


def _format_command(command: str, path: Path, arguments: Mapping[str, object]) -> str | None:
    if PYTHON_OBJECT in arguments.values():
        return None
    words = ["leo-rl", command, f"./{path}" if str(path).startswith("-") else str(path)]
    for name, value in arguments.items():
        if value:
            words += ["--env" if name == "task" else f"--{name}", *([] if value is True else [str(value)])]
    return shlex.join(words)


def _format_call(function: str, path: Path, arguments: Mapping[str, object]) -> str:
    keywords = [f"{name}={x if x == PYTHON_OBJECT else repr(x)}" for name, x in arguments.items() if x]
    return f"leo.{function}({', '.join([repr(str(path)), *keywords])})"
