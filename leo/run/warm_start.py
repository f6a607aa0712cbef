"""Initialising a run from a trained agent, whose goals are matched by name."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from leo.checks import UsageError
from leo.envs import Task
from leo.nets import GoalFeatures
from leo.settings import Recipe, Section, Settings
from leo.settings.options import flatten_dict, unflatten_dict
from leo.storage import agent_file, migrations
from leo.storage.arrays import Arrays, flatten_with_paths
from leo.trained.saving import find_task_mismatch, strip_optimizer_state

# Network settings that are not inherited. The first two do not change what trained parameters compute, and the effect
# of the last depends on the task, so `WarmStart` checks it.
_NOT_INHERITED = {"initial_value", "matmul_mode", "bound_binary_goals"}


def inherit_network_settings(recipe: Recipe, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` plus the network settings of the agent at `overrides["init"]`, if there is one.

    Raises:
        UsageError: If `overrides` gives one of those settings another value.
    """
    init = recipe.settings.convert_value("init", overrides.get("init"))
    if not isinstance(init, str | Path) or not Path(init).expanduser().exists():  # a run resumes without that file
        return dict(overrides)
    path, explicit = agent_file.find_agent_files(Path(init))[0], flatten_dict(overrides)
    stored, inherited = flatten_dict(agent_file.read_metadata(path)["settings"]), {}
    for name in recipe.settings.get_fields():
        leaf = name.rpartition(".")[2]
        is_inherited = recipe.settings.get_section(name) is Section.NETWORK and leaf not in _NOT_INHERITED
        if is_inherited and (name in stored or leaf in migrations.FORMER_DEFAULTS):
            inherited[name] = stored.get(name, migrations.FORMER_DEFAULTS.get(leaf))
    for name, value in inherited.items():
        if name in explicit and recipe.settings.convert_value(name, explicit[name]) != value:
            raise UsageError(
                f"{name} is {explicit[name]}, but the agent in {path} has {name} = {value}. "
                f"init takes the network's settings from that agent, so omit {name}."
            )
    return unflatten_dict(inherited | explicit)


class WarmStart:
    """The agent at `settings.init`, validated against the run's agent. Optimizers and new goals are not initialised."""

    def __init__(self, recipe: Recipe, task: Task, settings: Settings) -> None:
        assert settings.init is not None
        path = agent_file.find_agent_files(settings.init)[0]
        metadata, goal_names = agent_file.read_metadata(path), task.goals.names
        if difference := find_task_mismatch(metadata | {"goals": goal_names}, task):
            raise UsageError(f"{path} does not fit this task: {difference}.")
        stored_indices = {name: index for index, name in enumerate(metadata["goals"])}
        self.goal_indices = np.array([index for index, name in enumerate(goal_names) if name in stored_indices], int)
        self.stored_goal_indices = np.array([stored_indices[goal_names[index]] for index in self.goal_indices], int)
        if not len(self.goal_indices):
            raise UsageError(f"{path} has none of this task's goals. Its first is {metadata['goals'][0]}.")
        self._check_value_bounds(path, metadata, task, settings)
        shapes, feature_paths = _get_parameter_shapes(recipe, task, settings)
        larger_shapes, _ = _get_parameter_shapes(recipe, _add_dummy_goal(task), settings)
        stored = agent_file.read_raw_arrays(path)
        stored_names = migrations.match_arrays(stored, shapes).stored_names
        self.arrays = {name: stored.pop(source) for name, source in stored_names.items() if source in stored}
        self.goal_axes: dict[str, list[int]] = {}
        has_same_goals = tuple(metadata["goals"]) == goal_names
        advice = "Use the recipe, the settings and, for a UVFA, the kind of goal features that it was trained with."
        for name, array in shapes.items():
            larger_shape = larger_shapes.get(name, array).shape
            axes = [] if has_same_goals else np.flatnonzero(np.not_equal(array.shape, larger_shape)).tolist()
            if any(array.shape[axis] != len(goal_names) for axis in axes) or len(axes) > 1:
                raise UsageError(f"{name} mixes goals with other inputs, so this agent needs the same goals as {path}.")
            expected = [len(stored_indices) if axis in axes else size for axis, size in enumerate(array.shape)]
            if (actual := list(self.arrays[name].shape) if name in self.arrays else "missing") != expected:
                raise UsageError(f"{path} does not fit this agent: its {name} is {actual}, not {expected}. {advice}")
            self.goal_axes[name] = axes
        if unused := sorted(name for name in stored if not f"{name}.".startswith(feature_paths)):
            raise UsageError(f"{path} does not fit this agent, which would not use its {unused[0]}. {advice}")

    def __call__(self, initial: Arrays) -> Arrays:
        """The `initial` arrays of a new agent, overwritten by those of the trained agent."""

        def merge_goals(name: str) -> np.ndarray:
            if not (axes := self.goal_axes[name]):
                return self.arrays[name].astype(initial[name].dtype)
            merged = np.array(initial[name].addressable_data(0))
            trained = np.moveaxis(self.arrays[name], axes[0], 0)[self.stored_goal_indices]
            np.moveaxis(merged, axes[0], 0)[self.goal_indices] = trained
            return merged

        return initial | {name: jax.device_put(merge_goals(name), initial[name].sharding) for name in self.goal_axes}

    def _check_value_bounds(self, path: Path, metadata: dict[str, Any], task: Task, settings: Settings) -> None:
        """Parameters that were trained without a sigmoid have the same shapes as those trained with one."""
        is_bounded = [task.goals.bounded_mask[index] for index in self.goal_indices]
        was_bounded = metadata["settings"].get("bound_binary_goals", False)
        if any(is_bounded) and not all(is_bounded) and not was_bounded:
            raise UsageError(f"{path} has no sigmoid on the values of its binary goals. Pass --no-bound-binary-goals.")
        if not (settings.bound_binary_goals or task.goals.bounded) and was_bounded:
            raise UsageError(f"{path} has a sigmoid on the values of its binary goals. Omit --no-bound-binary-goals.")


def _get_parameter_shapes(recipe: Recipe, task: Task, settings: Settings) -> tuple[Arrays, tuple[str, ...]]:
    """The agent's learned arrays by name, and the path prefixes of its goal features and PRNG keys."""

    def is_features(node: Any) -> bool:
        return isinstance(node, GoalFeatures)

    agent = strip_optimizer_state(eqx.filter_eval_shape(recipe.build, task, settings, jax.random.key(0)))
    key = jax.eval_shape(jax.random.key, 0)  # one placeholder leaf marks the path of each GoalFeatures
    arrays = flatten_with_paths(
        jax.tree.map(lambda node: key if is_features(node) else node, agent, is_leaf=is_features)
    )
    learned = {name: array for name, array in arrays.items() if not jnp.issubdtype(array.dtype, jax.dtypes.prng_key)}
    return learned, tuple(f"{name}." for name in arrays if name not in learned)


def _add_dummy_goal(task: Task) -> Task:
    """`task` with one more goal. The axes of an agent's arrays that then grow are its goal axes."""
    features = jax.tree.map(lambda leaf: np.concatenate([leaf, leaf[:1]]), task.goals.features)
    return Task(task.env, replace(task.goals, names=(*task.goals.names, ""), features=features))
