"""Verifying that a recording belongs to a task, since its stored outcomes replace the task's predicates.

A recording includes a sample of the environments' states. On those, the task must reproduce the recorded outcomes, the
recorded observations and, if it is deterministic, the recorded next observations.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, PyTree

from leo.agents.sources.rollout import ActorState
from leo.checks import UsageError
from leo.data.conversion import GoalReader, StateReader, convert_fields
from leo.data.transitions import Transitions, flatten_fields
from leo.envs import TASK_REWARD, Task

_STORAGE_FRACTION = 0.25  # the size of the sampled states, relative to the transitions
_MAX_STATES, _MAX_BYTES = 4096, 2**26  # that are verified
_TOLERANCE = 1e-3
_MAX_DYNAMICS_MISMATCH = 0.005  # the fraction of steps. Contact dynamics amplify the rounding of other hardware


def sample_states(task: Task, actors: ActorState | None, stream_bytes: int) -> dict[str, Array]:
    """The named arrays of the first few environments' states, for a stream of `stream_bytes` bytes."""
    if not isinstance(actors, ActorState):
        return {}
    states = flatten_fields({"state": _unwrap_keys(task.env.get_goal_input(actors.state))})
    fraction = _STORAGE_FRACTION * stream_bytes / sum(x.nbytes for x in states.values())
    return {name: x[: max(1, int(fraction * len(x)))] for name, x in states.items()}


def check_task(data: Transitions, states: dict[str, np.ndarray], task: Task) -> None:
    """Raise `UsageError` if `task` contradicts the recording `data` on its sampled `states`."""
    if not set(task.goals.names) <= set(data.goals):
        return  # `checked` names the missing goal
    goal_reader = GoalReader(task)
    if states:
        valid = np.flatnonzero(states["next_row"])
        index = valid[_select_evenly(len(valid), sum(x[:1].nbytes for x in states.values()))]
        rows, next_rows = states["row"][index], states["next_row"][index]
        # get_field_name drops a final ".index", so that field stands for a state that is one array.
        sample = {name.partition(".")[2] or "index": x[index] for name, x in states.items() if name.startswith("state")}
    else:  # format version 2 stored no states, but the observations may contain them
        rows, next_rows = _select_evenly(len(data), sum(x[:1].nbytes for x in jax.tree.leaves(data.arrays))), None
        sample = data.rows(rows).next_obs
        if not goal_reader.can_read_observations(sample) or not _is_native(sample, task):
            return
    recorded = data.rows(rows)

    outcome, goal_index = _evaluate(goal_reader, sample, len(rows)), [data.goals.index(x) for x in task.goals.names]
    differs = np.any(
        jax.tree.leaves(jax.tree.map(lambda x, y: _differ(x, y[:, goal_index]), outcome, recorded.outcome)), axis=(0, 1)
    )
    if names := [name for name, x in zip(task.goals.names, differs, strict=True) if x and name != TASK_REWARD]:
        raise UsageError(f"it was recorded on another task: the outcomes of the goal {names[0]} differ.")
    if task.vector_env.can_fail:
        return
    obs_reader = StateReader(task, task.env.observe)
    can_observe = states or obs_reader.is_satisfied_by(sample)
    if can_observe and _find_mismatches(_evaluate(obs_reader, sample, len(rows)), recorded.next_obs).any():
        raise UsageError("it was recorded on another task: the observations of the same states differ.")
    if next_rows is not None:
        continues = (next_rows < len(data)) & ~recorded.terminated & ~recorded.truncated
        if continues.any():
            _check_dynamics(task, jax.tree.map(lambda x: x[continues], sample), data.rows(next_rows[continues]))


def _is_native(obs: PyTree, task: Task) -> bool:
    """Whether the agent's observations `obs` have the same values in the simulator's own format."""
    native = convert_fields("next_obs", obs, task.vector_env.native_obs_shapes)
    return not _find_mismatches(task.vector_env.convert_observations(native), obs).any()


def _check_dynamics(task: Task, states: PyTree, steps: Transitions) -> None:
    def step(state: Any, action: Array, key: Array) -> PyTree:
        return task.env.observe(task.env.step(state, action, key)[0])

    action, key = task.env.random_action(jax.random.key(0)), jax.random.key(0)
    is_stochastic = dce_jaxpr(jax.make_jaxpr(step)(task.example_state, action, key).jaxpr, True)[1][-1]
    if is_stochastic or steps.action.shape[1:] != action.shape:
        return
    shapes = task.env.get_goal_input(task.example_state)
    states = jax.vmap(task.env.make_goal_state)(_convert_states(states, shapes), jnp.zeros(len(steps)))
    next_obs = jax.jit(jax.vmap(step, (0, 0, None)))(states, steps.action, key)
    if _find_mismatches(next_obs, steps.next_obs).mean() > _MAX_DYNAMICS_MISMATCH:
        raise UsageError("it was recorded on another task: the same actions lead to different observations.")


def _evaluate(reader: StateReader, states: PyTree, count: int) -> PyTree:
    return jax.jit(reader.evaluate)(_convert_states(states, reader.template), jnp.zeros(count))


def _convert_states(states: PyTree, template: PyTree) -> PyTree:
    try:
        states = convert_fields("state", states, jax.eval_shape(_unwrap_keys, template))
    except UsageError as error:
        raise UsageError(f"it was recorded on another task. {error}") from None
    return jax.tree.map(lambda like, x: _wrap_key(x, like) if _is_key(like) else x, template, states)


def _find_mismatches(obs: PyTree, recorded: PyTree) -> np.ndarray:
    """Whether each row of two batches of observations differs. All do if the shapes differ."""
    pairs = list(zip(jax.tree.leaves(obs), jax.tree.leaves(recorded), strict=True))
    if any(x.shape != y.shape for x, y in pairs):
        return np.ones(1, bool)
    return np.any([_differ(x, y).any(axis=tuple(range(1, x.ndim))) for x, y in pairs], axis=0)


def _differ(x: Any, y: Any) -> np.ndarray:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return ~np.isclose(np.asarray(x, float), np.asarray(y, float), rtol=_TOLERANCE, atol=_TOLERANCE)
    return np.asarray(x) != y


def _select_evenly(count: int, row_bytes: int) -> np.ndarray:
    return np.linspace(0, count - 1, max(1, min(count, _MAX_STATES, _MAX_BYTES // row_bytes))).astype(int)


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _unwrap_keys(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, tree)


def _wrap_key(x: np.ndarray, like: Any) -> Array:
    return jax.random.wrap_key_data(jnp.asarray(x), impl=jax.random.key_impl(jnp.zeros((), like.dtype)))
