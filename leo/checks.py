"""The run-time checks that every layer shares: shapes, ranges and names."""

import difflib
import functools
import importlib
import shlex
import sys
from collections.abc import Callable, Iterable
from typing import Any, Self, cast

from jaxtyping import jaxtyped


class UsageError(ValueError):
    """An invalid argument, setting or file. The command line shows the message without a traceback."""


def typed[Function: Callable[..., Any]](function: Function) -> Function:
    """Check the types and shapes of every call. Under `jit` this costs trace time only."""
    checked = functools.cache(lambda: _make_checker()(function))  # built at the first call, to keep imports fast

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return checked()(*args, **kwargs)

    return cast(Function, call)


@functools.cache
def _make_checker() -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    from beartype import BeartypeConf, FrozenDict, beartype

    # An int is accepted as a float. beartype cannot resolve `Self` on a lone method.
    conf = BeartypeConf(is_pep484_tower=True, hint_overrides=FrozenDict({Self: object}))
    return jaxtyped(typechecker=beartype(conf=conf))


def resolve_name(kind: str, name: str, options: Iterable[str]) -> str:
    """The element of `options` that equals `name`, ignoring letter case and the difference between `-` and `_`."""
    options = list(options)
    if name in options:
        return name
    by_normalized_name = {_normalize_name(option): option for option in options}
    if _normalize_name(name) in by_normalized_name:
        return by_normalized_name[_normalize_name(name)]
    raise UsageError(f"Unknown {kind} {name!r}. {suggest(name, options)}")


def suggest(name: str, options: list[str]) -> str:
    """A sentence that lists the options most similar to `name`, and all options if there are at most 12."""
    by_normalized_name = {_normalize_name(option): option for option in options}
    list_all = len(options) <= 12
    close = difflib.get_close_matches(_normalize_name(name), by_normalized_name, n=3, cutoff=0.6 if list_all else 0)
    nearest = f"Nearest: {', '.join(by_normalized_name[match] for match in close)}. " if close else ""
    return (nearest + (f"Choose from: {', '.join(options)}." if list_all else "")).strip()


def require_fraction(**values: float) -> None:
    """Raise a `UsageError` that names any of `values` outside [0, 1]."""
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise UsageError(f"{name} must lie in [0, 1], but is {value}.")


def require_positive(**values: float) -> None:
    """Raise a `UsageError` that names any of `values` that is not above 0."""
    for name, value in values.items():
        if not value > 0:
            raise UsageError(f"{name} must be above 0, but is {value}.")


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or raise a `UsageError` with the command that installs the package's `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        install = f"{shlex.quote(sys.executable)} -m pip install"
        # Craftax requires pygame, which has no wheel and is not needed for training.
        craftax_command = f"{install} flax imageio && {install} --no-deps craftax==1.6.1"
        command = craftax_command if extra == "craftax" else f'{install} "leo-rl[{extra}]"'
        advice = f"Install the extra {extra!r} with `uv sync --inexact --extra {extra}` in a clone, or with:"
        raise UsageError(f"{error}. {advice}\n{command}") from None


def _normalize_name(name: str) -> str:
    return name.strip().lower().replace("-", "_")
