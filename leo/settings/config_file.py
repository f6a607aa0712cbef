"""Reading and writing the TOML files of `--config`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from leo.checks import UsageError
from leo.settings.options import Options, Section, flatten_dict, merge, unflatten_dict
from leo.settings.presets import read_toml
from leo.settings.recipe import Recipe, load_user_task


def apply_config(recipe: Recipe, path: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in the config file at `path`, with `overrides` on top.

    The file has settings at its top level, or tables named after presets as in `recipes/presets/`, or both.
    """
    document = read_toml(path)
    tables = {
        name: document.pop(name)
        for name in list(document)
        if name.partition("/")[0] in recipe.preset_names and isinstance(document[name], dict)
    }
    try:
        values = merge(_normalise_table(recipe.settings, document), overrides)
        if tables:
            values = merge(_resolve_tables(recipe, tables, values), values)
        recipe.settings.check_names(flatten_dict(values))
    except UsageError as error:
        raise UsageError(f"In {path}: {error}") from None
    return values


def format_config(settings: type[Options], values: Mapping[str, Any]) -> str:
    """TOML that `apply_config` reads back as `values`, which has dotted names. Comments mark the sections."""
    blocks = []
    for title, names in group_by_section(settings).items():
        lines = []
        for name, value in values.items():
            if any(f"{name}.".startswith(f"{field_name}.") for field_name in names):
                is_argument = settings.is_dict_entry(name)
                wrapped = [value] if is_argument and isinstance(value, tuple) else value  # a bare array is a sweep
                lines.append(f"{name} = {_format_value(wrapped, 'None' if is_argument else 'none')}\n")
        blocks += [f"# {title}\n{''.join(lines)}"] if lines else []
    return "\n".join(blocks)


def group_by_section(settings: type[Options]) -> dict[str, list[str]]:
    """The dotted names of `settings` by section title. Groups such as `teacher` come last, in their own sections."""
    sections: dict[str, list[str]] = {}
    order = list(Section)
    for name in sorted(settings.get_fields(), key=lambda name: ("." in name, order.index(settings.get_section(name)))):
        title = f"{name.rpartition('.')[0]} {settings.get_section(name).value}".strip()
        sections.setdefault(title, []).append(name)
    return sections


def normalise_name(settings: type[Options], name: str) -> str:
    """The dotted `name` with `_` for `-`, and in lower case unless the setting has capitals."""
    name = name.strip().replace("-", "_")
    return name if settings.get_types(name) or settings.is_dict_entry(name) else name.lower()


def _normalise_table(settings: type[Options], table: Mapping[str, Any]) -> dict[str, Any]:
    for header, value in table.items():
        name = normalise_name(settings, header)
        if isinstance(value, dict) and not (settings.get_group(name) or settings.is_dict_entry(f"{name}.key")):
            raise UsageError(
                f"[{header}] is neither a preset nor a group of settings of this recipe. "
                "Remove the header, and write its settings above the first table."
            )
    values = {}
    for key, value in flatten_dict(table).items():
        if (name := normalise_name(settings, key)) in values:
            raise UsageError(f"{name} is set twice.")
        values[name] = _parse_argument(value) if settings.is_dict_entry(name) else _parse_value(settings, name, value)
    return unflatten_dict(values)


def _parse_value(settings: type[Options], name: str, value: Any) -> Any:
    if settings.is_sweep(name, value):
        return [settings.parse_value(name, item) for item in value]
    return settings.parse_value(name, value)


def _parse_argument(value: Any, is_nested: bool = False) -> Any:
    """An entry of `env_args`. An array is a sweep, an array in an array is a tuple, and `[[1, 2]]` is one tuple."""
    if not isinstance(value, list):
        return None if value == "None" else value
    items = [_parse_argument(item, is_nested=True) for item in value]
    if is_nested:
        return tuple(items)
    return items[0] if len(items) == 1 and isinstance(items[0], tuple) else items


def _resolve_tables(recipe: Recipe, tables: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The values that the file's preset `tables` give the run that `overrides` specify."""
    for name, value in flatten_dict(overrides).items():
        if name in ("env", "preset", "data") and recipe.settings.is_sweep(name, value):
            raise UsageError(f"{name} selects among the file's preset tables, so it cannot be swept.")
    presets = {name.partition("/")[0]: {} for name in tables}
    presets |= {name: _normalise_table(recipe.settings, table) for name, table in tables.items()}
    overrides = {"preset": next(iter(presets))} | overrides
    if (preset := str(overrides["preset"]).lower()) not in map(str.lower, presets):
        raise UsageError(f"preset is {preset}, but the file has tables only for {', '.join(presets)}.")
    inherited = {name: table for name, table in recipe.presets.items() if name.partition("/")[0] not in presets}
    first_point = {
        name: value[0] if recipe.settings.is_sweep(name, value) and value else value
        for name, value in flatten_dict(overrides).items()
    }
    return replace(recipe, presets=presets | inherited).resolve_preset(load_user_task(first_point), first_point)


def _format_value(value: Any, none: str) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(_format_value(item, none) for item in value)}]"
    return json.dumps(none if value is None else value, ensure_ascii=False, default=str)
