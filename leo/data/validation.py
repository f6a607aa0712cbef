"""Validating a data set against a task."""

import math
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import PyTree

from leo.checks import UsageError
from leo.data.conversion import GoalReader, cast_array, convert_steps, get_obs_template, require_values
from leo.data.transitions import Transitions, flatten_fields, get_field_name
from leo.envs import TASK_REWARD, Task
from leo.fields import MultiHot, OneHot, get_fields

_ACTION_TOLERANCE = 1e-4  # by which rounding may take a logged action past its bound
_SAMPLE_SIZE = 256  # rows on which next_obs is tested as a substitute for next_state


def checked(data: Transitions, task: Task) -> Transitions:
    """`data` as NumPy arrays, with None for the observation fields that `task` does not have.

    Raises:
        UsageError: If `data` does not fit `task`. The message names the first invalid field and row.
    """
    data = _convert_to_numpy(data, task)
    for name, x in flatten_fields(data.arrays).items():
        if x.dtype.kind not in "biuf":
            raise UsageError(f"The data's {name} must be numeric, but has dtype {x.dtype}.")
        if not (step_count := len(np.atleast_1d(data.action))) or x.shape[:1] != (step_count,):
            raise UsageError(f"The data's {name} has shape {list(x.shape)}, but there are {step_count} actions.")
    for name in ("terminated", "truncated", "reward", "next_obs_missing"):
        if (x := getattr(data, name)) is not None and x.size != len(data):
            raise UsageError(f"The data's {name} must have one value per row, but has shape {list(x.shape)}.")
    for start, block in data.iterate_blocks():
        _check_steps(block, task, start)
    if data.outcome is None:
        _check_goal_inputs(data, task)
    elif missing := set(task.goals.names) - set(data.goals):
        raise UsageError(f"This recording has no outcomes for the goal {min(missing)}.")
    return data


def _convert_to_numpy(data: Transitions, task: Task) -> Transitions:
    template = get_obs_template(data, task)
    expected = flatten_fields({"obs": template, "next_obs": template}).keys()

    def convert(path: tuple, x: PyTree) -> np.ndarray:
        try:
            return np.asanyarray(x)
        except ValueError:
            raise UsageError(f"The rows of the data's {get_field_name(path)} differ in shape.") from None

    arrays = jax.tree.map_with_path(convert, data.arrays, is_leaf=lambda x: isinstance(x, list))
    observations = {name: arrays.get(name) for name in ("obs", "next_obs")}
    if expected <= flatten_fields(observations).keys():  # otherwise the error message should list every field
        arrays |= jax.tree.map_with_path(lambda path, x: x if get_field_name(path) in expected else None, observations)
    return replace(data, **arrays)


def _check_steps(data: Transitions, task: Task, start: int) -> None:
    def require_integers(name: str, x: np.ndarray, values: np.ndarray, low: int, high: int) -> None:
        valid = (values == values.round()) & (values >= low) & (values <= high)
        offset = int(x.flat[0]) - int(values.flat[0])  # Gymnasium's Discrete spaces may start at any integer
        require_values(name, x, valid, f"an integer from {low + offset} to {high + offset}", start)

    for name, x in flatten_fields(data.arrays).items():
        require_values(name, x, np.isfinite(x), "finite", start)
    for name in ("terminated", "truncated"):
        cast_array(name, getattr(data, name), np.bool_, start)
    env = task.env
    if (size := data.action[0].size) != (expected := env.num_actions if env.continuous else 1):
        raise UsageError(f"An action of the data has {size} elements, but the task's has {expected}.")
    obs, action, next_obs = convert_steps(data, task, start)
    logged_action = data.action.reshape(action.shape)
    if env.continuous:
        require_values("action", logged_action, np.abs(action) <= 1 + _ACTION_TOLERANCE, "within the bounds", start)
    else:
        require_integers("action", logged_action, action, 0, env.num_actions - 1)
    observations, logged = {"obs": obs, "next_obs": next_obs}, flatten_fields(data.arrays)
    for (name, x), field in zip(flatten_fields(observations).items(), get_fields(observations), strict=True):
        if isinstance(field, OneHot | MultiHot) and x.size:
            size = field.size if isinstance(field, OneHot) else math.prod(field.shape)
            require_integers(name, logged[name], x, -1, size - 1)


def _check_goal_inputs(data: Transitions, task: Task) -> None:
    if TASK_REWARD in task.goals.names and data.reward is None:
        raise UsageError("task_reward needs the environment's rewards, but the data have no reward.")
    reader = GoalReader(task)
    if data.next_state is None:
        sample = data.rows(np.linspace(0, len(data) - 1, _SAMPLE_SIZE).astype(int))
        if not reader.can_read_observations(sample.next_obs):
            names = ", ".join(flatten_fields({"next_state": reader.template}))
            raise UsageError(
                f"The goals read parts of the state that next_obs does not contain. Add {names} to the data."
            )
    for start, block in data.iterate_blocks():
        reader.read_inputs(block, start)
