"""Migration of runs and agents from earlier format versions.

The tables are `RENAMED_SETTINGS`, `FORMER_DEFAULTS`, `RENAMED_ARRAYS`, `ADDED_ARRAYS` and `DROPPED_ARRAYS`.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from leo.envs import Task
from leo.settings import Recipe, Settings
from leo.settings.names import RENAMED_SETTINGS
from leo.settings.options import flatten_dict, unflatten_dict

_PRESETS_V1 = Path(__file__).with_name("presets-v1.json")  # by release and recipe

# The defaults before version 3, where they differ from the current ones. They apply if stored settings lack the name.
FORMER_DEFAULTS = {
    "normalise_inputs": False,
    "thermometer": False,
    "strided": False,
    "initial_value": None,
    "optimizer": "adam",
    "learning_rate": 1e-3,
    "adam_eps": 1e-8,
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
    "minibatch_size": 256,
    "cross_entropy": False,
    "action_gap": 0.0,
    "inverse_value_exponent": 0.0,
    "bound_binary_goals": False,
    "correct_lambda_bias": False,
}
# A pattern in an array's stored path: its replacement. They apply in order.
RENAMED_ARRAYS = {
    r"^agent\.replay\.": "replay.",
    r"^totals\.": "metric_sums.",
    r"\.frames\.": ".preconditioners.",
    r"^(replay|rare)\.pieces\.": r"\1.sequences.",
    r"^replay\.next_piece$": "replay.next_index",
    r"^rare\.owner$": "rare.assigned_goal",
    r"^rare\.serial$": "rare.insertion_index",
    r"^rare\.given$": "rare.insertion_counts",
    r"^(actors|replay|rare)\.remembered\.": r"\1.hidden_state.",
    r"^actors\.state\.pool$": "actors.state.vector_env_id",
    r"^actors\.held$": "actors.achieved_in_episode",
    r"^actors\.first_goal$": "actors.is_first_goal",
    r"^actors\.goal$": "actors.scheduler_state.goal",
    r"^actors\.pursued$": "actors.scheduler_state.step_count",
    r"^actors\.trail\.places$": "actors.trail.history",
    r"^actors\.trail\.age$": "actors.trail.step_count",
    r"^actors\.trail\.detour$": "actors.trail.escape_goal",
    r"^actors\.trail\.": "actors.scheduler_state.escape_state.",
}
# Current paths that older files lack. They are restored as zeros.
ADDED_ARRAYS = (r"^actors\.state\.reward$",)  # overwritten by the next step
# Paths, after renaming, that older files may have and that are no longer used.
DROPPED_ARRAYS = (r"\.preconditioners\.\d+\.",)  # SOAP rotated the head's bias if goal count equalled width


class ArrayMatch(NamedTuple):
    """How the arrays of a file correspond to the expected ones.

    Attributes:
        stored_names: For each expected name that is not in `added`, the name to read. A name that the file lacks maps
            to itself, so that comparing shapes reports it.
        added: Expected names that the file predates. Restore them as zeros.
        dropped: Stored names to ignore.
    """

    stored_names: dict[str, str]
    added: set[str]
    dropped: set[str]


def match_arrays(stored: Collection[str], expected: Collection[str]) -> ArrayMatch:
    """Match the names of the `stored` arrays of a checkpoint or an agent's file to the `expected` names."""
    by_current_name = {name if name in expected else _rename_array(name): name for name in stored}
    added = {name for name in expected if name not in by_current_name and _matches_any(ADDED_ARRAYS, name)}
    unused = by_current_name.keys() - expected
    dropped = {by_current_name[name] for name in unused if _matches_any(DROPPED_ARRAYS, name)}
    return ArrayMatch({name: by_current_name.get(name, name) for name in expected if name not in added}, added, dropped)


def migrate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """The content of `run.json`, or an agent file's metadata, with the current names of settings."""
    if metadata["version"] >= 3:
        return metadata
    stored = flatten_dict(metadata["settings"])
    is_continuous = bool({"rank", "action_penalty"} & stored.keys())

    def rename_setting(name: str) -> str:
        group, dot, leaf = name.rpartition(".")
        return group + dot + RENAMED_SETTINGS.get(leaf, (leaf,))[-1 if is_continuous else 0]

    migrated = {rename_setting(name): value for name, value in stored.items()}
    if "detour" in stored:
        migrated["loop_escape_in_training"] = bool(stored["detour"]) and not stored.get("train_straight")
    overridden = {"asked": [rename_setting(name) for name in metadata["asked"]]} if "asked" in metadata else {}
    return metadata | {"settings": unflatten_dict(migrated)} | overridden


def restore_settings(recipe: Recipe, stored: Mapping[str, Any]) -> Settings:
    """The settings of a run or an agent, from the entry `settings` of its migrated metadata."""
    fields, values = recipe.settings.get_fields(), flatten_dict(stored)
    for former_name in (RENAMED_SETTINGS.keys() & fields.keys()) - values.keys():  # a user's recipe declares this name
        for name in set(RENAMED_SETTINGS[former_name]) & values.keys():
            values[former_name] = values[name] if name in fields else values.pop(name)
    return recipe.settings(**unflatten_dict(_get_former_defaults(fields) | values))


def find_changed_defaults(stored: Settings, current: Settings) -> set[str]:
    """The dotted names of the settings that differ only because the library's default changed.

    Args:
        stored: The settings of a run, from `restore_settings`.
        current: The settings that the run's command resolves to now.
    """
    before, explicit = flatten_dict(stored.identity()), flatten_dict(current.model_dump(exclude_unset=True))
    former = _get_former_defaults(before.keys() - explicit.keys())
    return {name for name, default in former.items() if before[name] == default}


def migrate_task(task: Task, array_names: Collection[str]) -> Task:
    """`task` as it was when `array_names` were stored. In version 1, concatenated goal sets had no features."""
    has_goal_embedding = any(name.endswith("goals.table.index") for name in array_names)
    if has_goal_embedding and isinstance(task.goals.features, tuple):
        return Task(task.env, replace(task.goals, features=None))
    return task


def infer_overridden_names(recipe: Recipe, stored: dict[str, Any]) -> list[str]:
    """The settings of a version 1 run that differ from its preset. That version did not record the user's overrides."""
    release = json.loads(_PRESETS_V1.read_bytes())["0.2.0" if "weight_decay" in stored else "0.1.0"]
    presets = release.get(recipe.name, {})
    if stored["preset"] not in presets:
        return list(flatten_dict(stored))
    preset = replace(recipe, presets=presets).resolve_preset(None, {name: stored[name] for name in ("env", "preset")})
    defaults = flatten_dict(restore_settings(recipe, preset).identity())
    return [name for name, value in flatten_dict(stored).items() if defaults.get(name) != value]


def _get_former_defaults(names: Collection[str]) -> dict[str, Any]:
    return {name: FORMER_DEFAULTS[leaf] for name in names if (leaf := name.rpartition(".")[2]) in FORMER_DEFAULTS}


def _rename_array(name: str) -> str:
    for pattern, replacement in RENAMED_ARRAYS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _matches_any(patterns: Collection[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
