"""Creating tasks by name."""

import importlib
import inspect
import pkgutil
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxtyping import TypeCheckError

from leo.checks import UsageError, import_extra, resolve_name, suggest, typed
from leo.envs.ant_maze import AntMaze
from leo.envs.env import CUSTOM, Env, Task
from leo.envs.gridworld import Gridworld, PixelGridworld
from leo.envs.point_maze import LongMaze, PointMaze
from leo.envs.random_maze import RandomMaze
from leo.envs.reacher import Reacher
from leo.goals import GoalSet

_ENV_CLASSES = {
    "gridworld": Gridworld,
    "gridworld-pixels": PixelGridworld,
    "random-maze": RandomMaze,
    "point-maze": PointMaze,
    "long-maze": LongMaze,
    "reacher": Reacher,
    "ant-maze": AntMaze,
}
_CRAFTAX_FACTORIES = {
    "craftax": "full:task",
    "craftax-classic": "classic:task",
    "craftax-classic-pixels": "classic:pixel_task",
}
NAMES = (*_ENV_CLASSES, *_CRAFTAX_FACTORIES)


@typed
def make(name: str, **options: Any) -> Task:
    """Create a task.

    Args:
        name: One of `NAMES`, or `module:function` or `file.py:function` for a function that returns a `Task`.
        **options: Keyword arguments of the environment's constructor, or of the function.
    """
    if is_user_code(name):
        target = load_reference(name)
        factory = target if callable(target) else lambda: target
        _check_options(name, factory, options)
        return require_task(factory(**options), f"The result of {name}")
    name = resolve_name("environment", name, NAMES)
    if name in _CRAFTAX_FACTORIES:
        # Importing Craftax starts JAX's backend, which must wait for jax.distributed, and takes a second or two.
        import_extra("craftax", "craftax")
        factory = pkgutil.resolve_name(f"leo.envs.craftax.{_CRAFTAX_FACTORIES[name]}")
        _check_options(name, factory, options)
        return factory(**options)
    env_class = _ENV_CLASSES[name]
    _check_options(name, env_class, options)
    try:
        return env_class(**options).task()
    except TypeCheckError:
        parameters = ", ".join(map(str, inspect.signature(env_class).parameters.values()))
        raise UsageError(f"{name} takes ({parameters}), but a value in {options} has another type.") from None


def require_task(value: object, description: str) -> Task:
    """Return `value` if it is a `Task` of an `Env` and a `GoalSet`. The error message starts with `description`."""
    env = value.env if isinstance(value, Task) else value
    if any(base.__module__.startswith("gymnasium.") for base in type(env).__mro__):
        raise UsageError(
            f"{description} is a Gymnasium environment, so it needs leo.envs.from_gymnasium(make_env, goals)."
        )
    if not (isinstance(value, Task) and isinstance(value.env, Env) and isinstance(value.goals, GoalSet)):
        actual = (
            f"Task({type(env).__name__}, {type(value.goals).__name__})"
            if isinstance(value, Task)
            else type(value).__name__
        )
        raise UsageError(f"{description} must be a leo.envs.Task(Env, GoalSet), but is {actual}.")
    return value


@typed
def resolve_env_name(name: str) -> str:
    """Normalize the letter case and hyphens of a built-in environment's `name`."""
    return name if name == CUSTOM or is_user_code(name) else resolve_name("environment", name, NAMES)


def is_user_code(name: str) -> bool:
    """Whether `name` refers to a module or file rather than to something built in."""
    return ":" in name or name.endswith(".py")


def load_reference(reference: str, default: str = "make_task") -> Any:
    """Import the object `module:name`, `file.py:name`, or `default` of `file.py`. The working directory comes first."""
    source, _, name = (f"{reference}:{default}" if reference.endswith(".py") else reference).rpartition(":")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise UsageError(f"There is no file {source}.")
    sys.path.insert(0, str(Path(source).resolve().parent if is_file else Path.cwd()))
    try:
        names = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    except ModuleNotFoundError as error:
        raise UsageError(f"Cannot load {reference}: {error}.") from error
    return names[resolve_name(f"name in {source}:", name, [n for n in names if n == name or not n.startswith("_")])]


def _check_options(name: str, factory: Callable[..., Any], options: dict[str, Any]) -> None:
    """Raise `UsageError` if `factory` does not accept one of `options`, or requires another argument."""
    parameters = inspect.signature(factory).parameters.values()
    keywords = [x for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
    accepted = [x.name for x in keywords]
    unknown = [option for option in options if option not in accepted]
    if unknown and not any(x.kind == x.VAR_KEYWORD for x in parameters):
        hint = suggest(unknown[0], accepted) if accepted else "It takes no arguments."
        raise UsageError(f"The environment {name} has no argument {unknown[0]!r}. {hint}")
    if missing := [x.name for x in keywords if x.default is x.empty and x.name not in options]:
        raise UsageError(f"The environment {name} needs the argument {missing[0]!r}: --env-args {missing[0]}=VALUE.")
