"""Parsing command-line arguments into function calls and settings."""

import ast
import decimal
import inspect
import re
import shutil
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from leo.checks import UsageError
from leo.run import sweeps
from leo.run.warm_start import inherit_network_settings
from leo.settings import Options, Recipe, load_user_task
from leo.settings.config_file import apply_config, format_config, group_by_section, normalise_name
from leo.settings.names import describe_unknown_name, get_current_name
from leo.settings.options import flatten_dict, unflatten_dict

HELP = ("-h", "--help")
_FLAG = re.compile(r"--|-[A-Za-z]")  # a negative number is a value
_COMMAND_FLAGS = {
    "--config FILE.toml": "Read settings from this file. Flags take precedence over it.",
    "--print-config": "Print the resolved settings in the format of --config, and exit.",
}
_METAVARS = {dict: "NAME=VALUE ...", tuple: "VALUE ...", list: "VALUE ...", int: "INT", float: "FLOAT", Path: "PATH"}


def call(function: Callable[..., Any], program: str, args: list[str]) -> Any:
    """Call `function` with the arguments in `args`. An integer may be written as `2e6`, and None as `none`."""
    import tyro
    from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

    parameters = inspect.signature(function).parameters
    for flag in (word.partition("=")[0] for word in args if word.startswith("--")):
        if get_current_name(name := flag[2:].replace("-", "_"), parameters) != name:
            raise UsageError(describe_unknown_name(name, parameters, _format_flag))
    specs = {
        kind: PrimitiveConstructorSpec(
            nargs=1,
            metavar=metavar,
            instance_from_str=lambda words, parse=parse: parse(words[0]),
            is_instance=lambda value, kind=kind: isinstance(value, kind),
            str_from_instance=lambda value: [str(value)],
        )
        for kind, metavar, parse in ((int, "INT", _parse_integer), (type(None), "None", _parse_none))
    }
    registry = ConstructorRegistry()
    registry.primitive_rule(lambda info: next((spec for kind, spec in specs.items() if info.type is kind), None))
    return tyro.cli(function, prog=program, args=args, registry=registry)


def parse_settings(recipe: Recipe, program: str, args: list[str]) -> dict[str, Any]:
    """The keyword arguments of `leo.train` that `args` specify. A flag with several values gives a list.

    With `--help` or `--print-config`, this prints the resolved settings and raises `SystemExit`.
    """
    values, config_paths, action = {}, [], None
    for flag, words in _split_flags(args):
        name = normalise_name(recipe.settings, flag.lstrip("-"))
        if flag in HELP or name == "print_config":
            action = "help" if flag in HELP else action or name
            if words and action != "help":
                raise UsageError(f"--print-config takes no value. To save it: --print-config > {words[0]}")
        elif name == "config" and not recipe.settings.get_types(name):
            config_paths += map(Path, _require_value(flag, words))
        else:
            values |= _parse_flag(recipe.settings, name, words, values)
    overrides = unflatten_dict(values)
    for path in reversed(config_paths):
        overrides = apply_config(recipe, path, overrides)
    if action is None:
        return overrides
    resolved = _resolve_settings(recipe, overrides)
    print(
        _format_help(recipe, program, resolved) if action == "help" else format_config(recipe.settings, resolved),
        end="",
    )
    raise SystemExit(0)


def _split_flags(args: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each flag with its values."""
    if args and not _FLAG.match(args[0]):
        raise UsageError(f"Expected a flag, but got {args[0]!r}. Write --NAME VALUE, or --config FILE.toml.")
    starts = [index for index, word in enumerate(args) if _FLAG.match(word)]
    for start, end in zip(starts, [*starts[1:], len(args)], strict=False):
        flag, equals, value = args[start].partition("=")
        yield flag, ([value] if equals else []) + args[start + 1 : end]


def _parse_flag(settings: type[Options], name: str, words: list[str], earlier: dict[str, Any]) -> dict[str, Any]:
    """The values, by dotted name, of one flag. `earlier` has those of the preceding flags."""
    flag, negated = _format_flag(name), re.sub(r"(^|\.)no_", r"\1", name)
    if settings.is_dict_entry(name):
        name, _, key = name.rpartition(".")
        words = [f"{key}={word}" for word in words]
    if dict in settings.get_types(name):
        return _parse_arguments(name, _require_value(flag, words), earlier)
    if name not in (fields := settings.get_fields()):
        if bool not in settings.get_types(negated):
            raise UsageError(describe_unknown_name(name, [*fields, "config", "print_config"], _format_flag))
        if words:
            raise UsageError(f"{flag} takes no value, but got {words[0]!r}.")
        return {negated: False}
    if settings.takes_list(name):
        return {name: settings.parse_value(name, words)}
    if bool in settings.get_types(name) and not words:
        return {name: True}
    values = [settings.parse_value(name, word) for word in _require_value(flag, words)]
    return {name: values if len(values) > 1 else values[0]}


def _parse_arguments(name: str, words: list[str], earlier: dict[str, Any]) -> dict[str, Any]:
    """Parse the `KEY=VALUE` words of the dict setting `name`. `size=5 9` and `size=5 size=9` both sweep `size`."""
    values: dict[str, list[Any]] = {}
    key = None
    for word in words:
        if assignment := re.fullmatch(r"([A-Za-z_][\w-]*)=(.*)", word, re.DOTALL):
            key, word = f"{name}.{assignment[1].replace('-', '_')}", assignment[2]
        if key is None:
            raise UsageError(f"{_format_flag(name)} takes NAME=VALUE, but got {word!r}.")
        values.setdefault(key, []).append(_parse_literal(word))
    if repeated := values.keys() & earlier.keys():
        raise UsageError(f"{min(repeated)} is given twice. To sweep it, write NAME=VALUE VALUE.")
    return {key: items if len(items) > 1 else items[0] for key, items in values.items()}


def _parse_literal(word: str) -> Any:
    """A Python literal, `true` or `false`. Anything else is a string. A list becomes a tuple, which is not swept."""
    try:
        value = ast.literal_eval(word)
    except ValueError, SyntaxError:
        return {"true": True, "false": False}.get(word.lower(), word)
    return tuple(value) if isinstance(value, list) else value


def _resolve_settings(recipe: Recipe, overrides: dict[str, Any]) -> dict[str, Any]:
    """Every setting by dotted name. A sweep keeps its lists, and omits what its presets make differ between points."""
    first, *others = [
        flatten_dict(dict(recipe.configure(load_user_task(point), **inherit_network_settings(recipe, point))))
        for point in sweeps.expand_sweep(recipe, overrides)
    ]
    swept = {name: value for name, value in flatten_dict(overrides).items() if recipe.settings.is_sweep(name, value)}
    shared = {name for name, value in first.items() if all(point[name] == value for point in others)}
    resolved = first | swept | {"out": overrides.get("out")}
    return {name: value for name, value in resolved.items() if name in shared or name in swept or name == "out"}


def _format_help(recipe: Recipe, program: str, values: dict[str, Any]) -> str:
    fields, sections = recipe.settings.get_fields(), {"config files": _COMMAND_FLAGS}
    for title, names in group_by_section(recipe.settings).items():
        sections[title] = {}
        for name in names:
            types, (group, dot, leaf) = recipe.settings.get_types(name), name.rpartition(".")
            metavar = next((metavar for kind, metavar in _METAVARS.items() if kind in types), "VALUE")
            usage = f", {_format_flag(f'{group}{dot}no_{leaf}')}" if bool in types else f" {metavar}"
            default = f" (default: {values[name]})" if values.get(name, ()) != () else ""
            sections[title][_format_flag(name) + usage] = f"{fields[name].description or ''}{default}"
    width, indent = min(shutil.get_terminal_size().columns, 120), " " * 6
    introduction = (
        f"Presets: {', '.join(recipe.preset_names)}. The defaults below are those of the --preset and --env given. "
        "Several values for a flag make a sweep."
    )
    summary = inspect.cleandoc(recipe.settings.__doc__ or recipe.name)
    lines = [f"usage: {program} [FLAGS]", "", summary, textwrap.fill(introduction, width)]
    for title, entries in sections.items():
        lines += ["", f"{title}:"]
        for usage, description in entries.items():
            lines += [f"  {usage}", *textwrap.wrap(description, width, initial_indent=indent, subsequent_indent=indent)]
    return "\n".join(lines) + "\n"


def _require_value(flag: str, words: list[str]) -> list[str]:
    if not words:
        raise UsageError(f"{flag} needs a value.")
    return words


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parse_integer(word: str) -> int:
    try:
        number = decimal.Decimal(word)
        if number == int(number):
            return int(number)
    except ArithmeticError, ValueError:
        pass
    raise ValueError(f"{word!r} is not an integer")


def _parse_none(word: str) -> None:
    if word.lower() != "none":
        raise ValueError(f"{word!r} is not None")
