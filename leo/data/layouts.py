"""Interpreting named arrays as transitions: this library's layout, and those of D4RL and OGBench."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Bool, PyTree

from leo.checks import UsageError
from leo.data.conversion import cast_array
from leo.data.transitions import Transitions, flatten_fields

_NATIVE_KEYS = "obs", "action", "next_obs", "terminated", "truncated"
_NATIVE_OPTIONAL_KEYS = "next_state", "reward"
_BENCHMARK_KEYS = "observations", "actions", "terminals"
_BENCHMARK_OPTIONAL_KEYS = "next_observations", "timeouts", "valids", "masks", "rewards", "next_state"
_IGNORED_KEYS = "infos", "metadata", "virtual", "qpos", "qvel", "button_states", "oracle_reps"


def is_ignored(name: str) -> bool:
    """Whether the array `name` is auxiliary information, which cannot change the meaning of the transitions."""
    return _split_name(name)[0] in _IGNORED_KEYS


def parse_arrays(arrays: Mapping[str, np.ndarray], episode_steps: int | None) -> Transitions:
    """The transitions in `arrays`, whose names select the layout.

    Args:
        arrays: The arrays of a file. `KEY.FIELD` or `KEY/FIELD` names a field of the dict `KEY`.
        episode_steps: The task's time limit, which D4RL's files without `timeouts` rely on.
    """
    groups: dict[str, PyTree] = {}
    for name, x in arrays.items():
        key, field = _split_name(name)
        if key in groups and not (field and isinstance(groups[key], dict)):
            raise UsageError(f"it has {key} both as an array and as a dict of fields.")
        groups[key] = groups.get(key, {}) | {field: x} if field else x
    if "observations" not in groups:
        _check_keys(groups, _NATIVE_KEYS, _NATIVE_OPTIONAL_KEYS)
        return Transitions(**groups)
    _check_keys(groups, _BENCHMARK_KEYS, _BENCHMARK_OPTIONAL_KEYS)
    row_count = len(np.atleast_1d(groups["actions"]))
    for name, x in flatten_fields(groups).items():
        if not row_count or x.shape[:1] != (row_count,):
            raise UsageError(f"its {name} has shape {list(x.shape)}, but there are {row_count} actions.")
    for name in groups.keys() & {"terminals", "timeouts", "valids", "masks"}:
        if np.size(groups[name]) != row_count:
            raise UsageError(f"its {name} must have one flag per row, but has shape {list(np.shape(groups[name]))}.")
        groups[name] = cast_array(name, np.asarray(groups[name]).ravel(), np.bool_)
    return _parse_d4rl(groups, episode_steps) if _is_d4rl(groups) else _parse_ogbench(groups)


def _split_name(name: str) -> tuple[str, str]:
    key, _, field = name.replace("/", ".").partition(".")
    return key, field


def _check_keys(keys: Collection[str], required: tuple[str, ...], optional: tuple[str, ...]) -> None:
    if missing := [key for key in required if key not in keys]:
        raise UsageError(
            f"it lacks {missing[0]}. It needs {', '.join(_NATIVE_KEYS)}, or else {', '.join(_BENCHMARK_KEYS)}, "
            f"but has {', '.join(keys) or 'no arrays'}."
        )
    if unknown := [key for key in keys if key not in required + optional]:
        raise UsageError(
            f"its key {unknown[0]} is unknown, and might change the meaning of the others. This layout may also have "
            f"{', '.join(optional)}. Rename it to infos.{unknown[0]} to have it ignored."
        )


def _is_d4rl(groups: dict[str, PyTree]) -> bool:
    """Whether `terminals` means termination, as in D4RL. In OGBench it marks the end of every episode."""
    if "timeouts" in groups or "valids" in groups or "masks" in groups:
        return "timeouts" in groups
    if "rewards" in groups or "next_observations" not in groups:
        return "rewards" in groups
    return bool((~_is_contiguous(groups) & ~groups["terminals"]).any())


def _parse_ogbench(groups: dict[str, PyTree]) -> Transitions:
    """A raw file, or the regular or compact output of `ogbench.load_dataset`."""
    terminals = groups["terminals"]
    terminated = ~groups.get("masks", np.ones_like(terminals))
    if "next_observations" in groups or "valids" in groups:
        return _select_steps(groups, groups.get("valids"), terminated, terminals)
    # In a raw file the row with `terminals` has only the episode's final observation.
    return _select_steps(groups, ~terminals, terminated, np.roll(terminals, -1))


def _parse_d4rl(groups: dict[str, PyTree], episode_steps: int | None) -> Transitions:
    """A raw file, or the output of `d4rl.qlearning_dataset`."""
    terminals = groups["terminals"]
    terminated, valid = terminals | ~groups.get("masks", np.ones_like(terminals)), groups.get("valids")
    if "next_observations" in groups and "timeouts" in groups:
        return _select_steps(groups, valid, terminated, groups["timeouts"])
    if "next_observations" in groups:
        # For a terminal step qlearning_dataset stores the first observation of the next episode.
        missing = terminals & _is_contiguous(groups)
        missing[-1] = terminals[-1] and missing.any()
        return _select_steps(groups, valid, terminated, np.zeros_like(terminals), missing)
    timeouts = groups["timeouts"] if "timeouts" in groups else _compute_timeouts(terminals, episode_steps)
    keep = (terminals | ~timeouts) & (True if valid is None else valid)
    return _select_steps(groups, keep, terminated, np.roll(~keep, -1), terminals)


def _compute_timeouts(terminals: Bool[np.ndarray, " rows"], episode_steps: int | None) -> Bool[np.ndarray, " rows"]:
    if episode_steps is None:
        raise UsageError(
            "it has D4RL's rewards but neither timeouts nor next_observations, and the task has no episode_steps, so "
            "its episodes cannot be separated. Add timeouts, or remove rewards if the layout is OGBench's."
        )
    index = np.arange(len(terminals))
    episode_start = np.maximum.accumulate(np.where(np.roll(terminals, 1), index, 0))
    return (index - episode_start + 1) % episode_steps == 0


def _is_contiguous(groups: dict[str, PyTree]) -> Bool[np.ndarray, " rows"]:
    """Whether each row's `next_observations` is the following row's `observations`. False for the last row."""
    obs, next_obs = (flatten_fields({"": groups[name]}) for name in ("observations", "next_observations"))
    if jax.tree.map(np.shape, obs) != jax.tree.map(np.shape, next_obs):
        raise UsageError("its observations and next_observations differ in their fields or shapes.")
    equal = [(next_obs[name][:-1] == x[1:]).all(axis=tuple(range(1, x.ndim))) for name, x in obs.items()]
    return np.append(np.all(equal, axis=0), False)


def _select_steps(
    groups: dict[str, PyTree],
    keep: Bool[np.ndarray, " rows"] | None,
    terminated: Bool[np.ndarray, " rows"],
    truncated: Bool[np.ndarray, " rows"],
    missing: Bool[np.ndarray, " rows"] | None = None,
) -> Transitions:
    """The transitions of the rows to `keep`. Where the next observation is `missing`, the current one replaces it."""
    missing = missing if missing is not None and missing.any() else None
    obs, next_obs = groups["observations"], groups.get("next_observations")
    data = Transitions(obs, groups["actions"], next_obs, terminated, truncated & ~terminated, groups.get("next_state"))
    data = replace(data, reward=groups.get("rewards"), next_obs_missing=missing)
    if next_obs is None:
        next_index = np.arange(len(data)) + (1 if missing is None else ~missing)
        steps = np.flatnonzero((next_index < len(data)) & (True if keep is None else keep))
        return replace(data.rows(steps), next_obs=jax.tree.map(lambda x: np.asarray(x[next_index[steps]]), obs))
    if missing is not None:
        data = replace(data, next_obs=jax.tree.map(lambda x, y: np.where(missing, x.T, y.T).T, obs, next_obs))
    return data if keep is None else data.rows(np.flatnonzero(keep))
