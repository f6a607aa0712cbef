"""Presets: tables of settings, and their resolution for an environment."""

import importlib
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from leo.checks import UsageError, suggest
from leo.settings.options import Options, merge

Presets = Mapping[str, Mapping[str, Any]]
BASED_ON = "based_on"


def load_presets(name: str | Path) -> dict[str, dict[str, Any]]:
    """Read presets for `leo.Recipe`.

    Args:
        name: The name of a built-in recipe, or the path of a TOML file with a table for each preset.
    """
    if isinstance(name, Path) or name.endswith(".toml"):
        presets = read_toml(Path(name))
        if outside := [key for key, table in presets.items() if not isinstance(table, dict)]:
            raise UsageError(f"In {name}, {outside[0]} is outside a preset. Put it under a header such as [quick].")
        return presets
    directory = Path(importlib.import_module("leo.recipes").__path__[0], "presets")
    if not (directory / f"{name}.toml").is_file():
        advice = suggest(name, sorted(file.stem for file in directory.glob("*.toml")))
        raise UsageError(f"load_presets takes a built-in recipe's name or a .toml path, but got {name!r}. {advice}")
    return read_toml(directory / f"{name}.toml")


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`. A syntax error raises `UsageError` with the offending line."""
    try:
        return tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1].strip().encode("ascii", "backslashreplace").decode()
        raise UsageError(
            f"{path} is not valid TOML: {error}:\n  {line}\nWrite each setting once, as name = value, with strings in "
            "straight quotes, true and false in lower case, numbers as 0.5 or 1e6, and comments after #."
        ) from None


@dataclass(frozen=True)
class PresetResolver:
    """Resolves presets, and their `based_on` references, to one nested dict of settings.

    Attributes:
        presets: The tables, by name.
        settings: The class that will receive the result. Another recipe's preset is filtered to its fields.
        environments: Suffixes of tables, of which the first that exists for a preset is applied.
        cases: Suffixes of tables that are all applied after that, such as `data`.
        chain: The references that are being resolved, to detect cycles.
    """

    presets: Presets
    settings: type[Options]
    environments: Sequence[str] = ()
    cases: Sequence[str] = ()
    chain: tuple[str, ...] = ()

    def resolve(self, reference: str) -> dict[str, Any]:
        """The settings of `reference`: a preset or a single table `PRESET/SUFFIX`, optionally after `RECIPE:`."""
        if reference in self.chain:
            raise UsageError(f"{BASED_ON} forms a cycle: {' -> '.join([*self.chain, reference])}.")
        recipe, _, name = reference.rpartition(":")
        if recipe:  # the chain keeps only qualified references, since the others name tables of this recipe
            chain = (*(item for item in self.chain if ":" in item), reference)
            values = replace(self, presets=load_presets(recipe), chain=chain).resolve(name)
            return {key: value for key, value in values.items() if key in self.settings.model_fields}
        if name not in self.presets:
            raise UsageError(f"{BASED_ON} refers to the unknown preset {name!r}. {suggest(name, list(self.presets))}")
        suffixes = [suffix for suffix in self.environments if f"{name}/{suffix}" in self.presets][:1]
        names = [name, *(f"{name}/{suffix}" for suffix in [*suffixes, *self.cases])]
        inner = replace(self, chain=(*self.chain, reference))
        return merge(*(inner._expand(self.presets.get(table_name, {})) for table_name in names))

    def _expand(self, table: Mapping[str, Any]) -> dict[str, Any]:
        values = dict(table)
        base = self.resolve(str(values.pop(BASED_ON))) if BASED_ON in values else {}
        for name, value in values.items():
            if isinstance(value, Mapping) and (group := self.settings.get_group(name)):
                values[name] = replace(self, settings=group)._expand(value)
        return merge(base, values)
