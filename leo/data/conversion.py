"""Converting logged arrays to a task's structures and dtypes. No conversion changes a value, except by rounding."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, PyTree

from leo.checks import UsageError
from leo.data.transitions import Transitions, flatten_fields, get_field_name
from leo.envs import TASK_REWARD, Task
from leo.goals import Outcome


def require_values(name: str, x: np.ndarray, valid: np.ndarray, expected: str, start: int = 0) -> None:
    """Raise `UsageError` for the first element of `x` that is not `valid`. `start` is the index of its first row."""
    if not valid.all():
        index = tuple(np.argwhere(~valid)[0])
        raise UsageError(f"Row {start + index[0]} of the data's {name} has {x[index]}, but must be {expected}.")


def cast_array(name: str, x: np.ndarray, dtype: Any, start: int = 0) -> np.ndarray:
    """`x` as `dtype`. Raises `UsageError` if that changes a value, other than by rounding a floating-point number."""
    if x.dtype == dtype:
        return x
    with np.errstate(all="ignore"):
        result = x.astype(dtype)
    rounds = x.dtype.kind == "f" and jnp.issubdtype(dtype, jnp.floating)
    expected = "0 or 1" if dtype == np.bool_ else f"representable in the task's dtype, {np.dtype(dtype)}"
    require_values(name, x, np.isfinite(result) if rounds else result == x, expected, start)
    return result


def convert_fields(name: str, tree: PyTree, template: PyTree, start: int = 0) -> PyTree:
    """The batch `tree` in the structure and dtypes of one `template`. Fields are matched by name."""
    fields = flatten_fields({name: tree})

    def convert(path: tuple, expected: Any) -> np.ndarray:
        field = get_field_name(path)
        if field not in fields:
            raise UsageError(f"The task needs {field}, but the data have only {', '.join(fields)}.")
        if (shape := fields[field].shape[1:]) != expected.shape:
            raise UsageError(
                f"A row of the data's {field} has shape {list(shape)}, but the task needs {list(expected.shape)}."
            )
        return cast_array(field, fields[field], expected.dtype, start)

    return jax.tree.map_with_path(convert, {name: template})[name]


def get_obs_template(data: Transitions, task: Task) -> PyTree:
    """The format of the observations of `data`: the agent's in a recording, and otherwise the simulator's."""
    return task.vector_env.native_obs_shapes if data.outcome is None else task.example_obs


def convert_steps(data: Transitions, task: Task, start: int = 0) -> tuple[PyTree, np.ndarray, PyTree]:
    """The observations, actions and next observations of `data` in the agent's format. Actions are not yet cast."""
    template, vector_env = get_obs_template(data, task), task.vector_env
    obs, next_obs = (convert_fields(name, getattr(data, name), template, start) for name in ("obs", "next_obs"))
    action = data.action if task.env.continuous and data.action.dtype.kind == "f" else data.action.astype(float)
    if data.outcome is not None:
        return obs, action, next_obs
    return (
        vector_env.convert_observations(obs),
        vector_env.convert_actions(action),
        vector_env.convert_observations(next_obs),
    )


class StateReader:
    """Evaluates a function of the environment's state on logged data, which need only contain the fields that it reads.

    Args:
        task: Defines the state.
        function: Takes one state.

    Attributes:
        template: The shapes of the fields that `function` reads, with None for the other fields.
    """

    def __init__(self, task: Task, function: Callable[[Any], PyTree]) -> None:
        self._env, self._function = task.env, function
        self._shapes = task.env.get_goal_input(task.example_state)
        traced = jax.make_jaxpr(self._evaluate_one)(self._shapes, jnp.zeros(()))
        is_read = iter(dce_jaxpr(traced.jaxpr, True)[1])
        self.template = jax.tree.map(lambda x: x if next(is_read) else None, self._shapes)

    def is_satisfied_by(self, tree: PyTree) -> bool:
        """Whether the batch `tree` has every field of `template`, with the same shape."""
        shapes = {name: x.shape[1:] for name, x in flatten_fields({"": tree}).items()}
        return all(shapes.get(name) == x.shape for name, x in flatten_fields({"": self.template}).items())

    def evaluate(self, states: PyTree, reward: Array) -> PyTree:
        """The function of each row of `states`, which has the structure of `template`, and of its step's `reward`."""
        return jax.vmap(self._evaluate_one)(states, reward)

    def _evaluate_one(self, state: PyTree, reward: Array) -> PyTree:
        state = jax.tree.map(
            lambda shape, x: jnp.zeros(shape.shape, shape.dtype) if x is None else x, self._shapes, state
        )
        return self._function(self._env.make_goal_state(state, reward))


class GoalReader(StateReader):
    """Computes the outcomes of a task's goals from logged data."""

    def __init__(self, task: Task) -> None:
        super().__init__(task, task.goals.outcome)
        self._task = task

    def read_inputs(self, data: Transitions, start: int = 0) -> tuple[PyTree, np.ndarray, np.ndarray]:
        """The arguments of `compute_outcomes` for `data`, in the task's dtypes."""
        name = "next_obs" if data.next_state is None else "next_state"
        reward, missing = (
            np.zeros(len(data)) if x is None else x.ravel() for x in (data.reward, data.next_obs_missing)
        )
        return (
            convert_fields(name, getattr(data, name), self.template, start),
            cast_array("reward", reward, np.float32, start),
            cast_array("next_obs_missing", missing, np.bool_, start),
        )

    def compute_outcomes(self, states: PyTree, reward: Array, missing: Array) -> Outcome:
        """Every goal's outcome in a batch of `states`. Where one is `missing`, only `task_reward` has a reward."""
        outcome = self.evaluate(states, reward)
        known = ~missing[:, None] | np.array([name == TASK_REWARD for name in self._task.goals.names])[None]
        return jax.tree.map(lambda x: jnp.where(known, x, jnp.zeros_like(x)), outcome)

    def can_read_observations(self, obs: PyTree) -> bool:
        """Whether the fields of the state that the goals read can be taken from the batch `obs`.

        Equal names and shapes do not suffice, since `Env.observe` may transform a field. It must reproduce it.
        """
        task = self._task
        if self._shapes is task.vector_env.native_obs_shapes:
            return True
        if task.vector_env.can_fail or not self.is_satisfied_by(obs):
            return False
        states, count = convert_fields("next_obs", obs, self.template), len(jax.tree.leaves(obs)[0])
        observed = jax.jit(StateReader(task, task.env.observe).evaluate)(states, jnp.zeros(count))
        observed = flatten_fields({"": observed})
        return all(np.array_equal(observed.get(name, ()), x) for name, x in flatten_fields({"": states}).items())
