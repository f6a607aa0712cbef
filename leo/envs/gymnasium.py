"""Gymnasium environments, which step on the host while acting and learning stay compiled."""

import atexit
import contextlib
import queue
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray, PyTree

from leo import backend
from leo.checks import UsageError, import_extra, typed
from leo.envs import spaces
from leo.envs.env import Env, Renderer, Task, map_goal_input
from leo.envs.simulator_batch import SimulatorBatch, get_goal_input_shapes, iterate_wrappers
from leo.envs.vector import VectorEnv
from leo.goals import GoalSet
from leo.simulators import CLOSE_TIMEOUT_SECONDS, GetState, Simulator, run_on_simulator_thread


class HostState(NamedTuple):
    """The part of a Gymnasium environment's state that compiled code can read."""

    obs: PyTree  # in Gymnasium's format
    goal_input: PyTree  # what `get_state` returned, or None
    reward: Float[Array, ""]  # of the step that reached this state
    vector_env_id: Integer[Array, ""]  # identifies the `SimulatorBatch`; random, so that no restored id matches


@typed
def from_gymnasium(
    make_env: Callable[[], Any], goals: GoalSet, *, get_state: GetState | None = None, processes: bool = False
) -> Task:
    """Create a task on a Gymnasium environment.

    Args:
        make_env: Returns a new `gymnasium.Env` on each call.
        goals: Their predicates read the observation or the result of `get_state`, as JAX arrays.
        get_state: Called as `get_state(env, obs, info)` after each reset and step. It returns a dict of numbers and
            arrays, whose shapes and dtypes the first reset fixes. The agent does not observe it.
        processes: Run each environment in a process of its own. This is faster if a step takes a millisecond or more.
    """
    env = Gymnasium(make_env, get_state, processes)
    return Task(env, map_goal_input(goals, env.get_goal_input))


class Gymnasium(Env):
    """The environment of `from_gymnasium`. A state refers to a live simulator, so only the latest can be stepped."""

    def __init__(self, make_env: Callable[[], Any], get_state: GetState | None, processes: bool) -> None:
        import_extra("gymnasium", "gymnasium")
        self._make_simulator, self._processes = partial(Simulator, make_env, get_state), processes
        self._batches: dict[int, SimulatorBatch] = {}
        self._error: BaseException | None = None  # what a callback raised, which XLA reports only as text
        run_on_simulator_thread(partial(self._inspect, get_state is not None))
        self.num_actions, self.continuous = self.actions.size, self.actions.continuous
        flag = jax.ShapeDtypeStruct((), bool)
        reward = jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(float))
        self._result_shapes = (spaces.get_shapes(self.space), self._goal_input_shapes, reward, flag, flag)

    def reset(self, key: PRNGKeyArray) -> HostState:
        return _take_first(self.reset_batch(jnp.ones(1, bool), key[None], jnp.zeros(1, jnp.int32)))

    def step(self, state: HostState, action: Array, key: PRNGKeyArray) -> tuple[HostState, Array, Array]:
        return _take_first(self.step_batch(jnp.asarray(action)[None], jnp.asarray(state.vector_env_id)[None]))

    def observe(self, state: HostState) -> PyTree:
        return spaces.convert_observation(self.space, state.obs)

    def compute_reward(self, state: HostState, action: Array, next_state: HostState) -> Array:
        if self._normalizes_reward:
            raise UsageError(
                "NormalizeReward keeps separate running statistics in each environment, and loses them in every "
                "evaluation and resume. Remove it from make_env, or scale by a constant with TransformReward."
            )
        return next_state.reward

    def from_gymnasium(self, obs: PyTree) -> PyTree:
        """Convert one of Gymnasium's observations to the agent's format."""
        return spaces.convert_observation(self.space, jax.tree.map(np.asarray, obs))

    def to_gymnasium(self, action: Any) -> Any:
        """Convert one of the agent's actions to an element of Gymnasium's action space."""
        return self.actions.to_gymnasium(np.asarray(action)[None])[0]

    def painter(self, goal: str | None = None) -> Renderer:
        if self._render_mode != "rgb_array":
            raise UsageError(
                f'To render this task, make_env must pass render_mode="rgb_array", but it is {self._render_mode!r}.'
            )
        return lambda state: run_on_simulator_thread(self._get_batch(state.vector_env_id).render)

    def wrap_state(self, state: Any) -> Any:
        raise UsageError("A Gymnasium environment cannot start from a given state.")

    def make_goal_state(self, goal_input: PyTree, reward: ArrayLike | None = None) -> HostState:
        return HostState(goal_input, goal_input, reward, None)  # pyright: ignore[reportArgumentType]

    def get_goal_input(self, state: HostState) -> PyTree:
        return state.obs if state.goal_input is None else state.goal_input

    def make_vector_env(self, task: Task) -> VectorEnv:
        return GymnasiumVectorEnv(task)

    def reset_batch(self, mask: Bool[Array, " envs"], keys: PRNGKeyArray, ids: Integer[Array, " envs"]) -> HostState:
        """Reset where `mask` is true. If the batch `ids` is not open, create a new one and reset all of it."""
        seeds = jax.vmap(partial(jax.random.bits, dtype="uint32"))(keys)
        return self._call_batch(self._reset_on_host, ids, mask, seeds)[0]

    def step_batch(self, actions: Array, ids: Integer[Array, " envs"]) -> tuple[HostState, Array, Array]:
        """Step the batch `ids`. Returns the next states, `terminated` and `truncated`."""
        return self._call_batch(self._step_on_host, ids, actions)

    def is_closed(self, ids: Integer[Array, " envs"]) -> Bool[Array, ""]:
        """Whether the batch `ids` is not open in this process. This can be jitted."""
        shapes = [jax.ShapeDtypeStruct((), bool)]
        return _call_host(lambda ids: [np.bool_(int(ids[0]) not in self._batches)], shapes, ids)[0]

    def close_batch(self, batch_id: int) -> None:
        """Close the simulators of a batch, if it is open."""
        if batch := self._batches.pop(batch_id, None):
            with contextlib.suppress(queue.Empty):  # a simulator that hangs must not keep the process from exiting
                run_on_simulator_thread(batch.close, 2 * CLOSE_TIMEOUT_SECONDS)
        if not self._batches:
            atexit.unregister(self._close_all)

    @contextlib.contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """See `VectorEnv.propagate_errors`."""
        self._error, already_open = None, set(self._batches)
        try:
            yield
        except BaseException:
            error, self._error = self._error, None
            for batch_id in set(self._batches) - already_open:
                with contextlib.suppress(Exception):
                    self.close_batch(batch_id)
            if error is None:
                raise
            raise error from error.__cause__

    def _inspect(self, has_get_state: bool) -> None:
        """Read the spaces and limits from a temporary instance, and check its wrappers."""
        from gymnasium import wrappers

        with contextlib.closing(self._make_simulator()) as simulator:
            env, layers = simulator.env, list(iterate_wrappers(simulator.env))
            if any(isinstance(x, wrappers.NormalizeObservation) and x.update_running_mean for x in layers):
                raise UsageError(
                    "NormalizeObservation keeps separate running statistics in each environment, and loses them in "
                    "every evaluation and resume. Remove it from make_env, and train with --normalise-inputs."
                )
            self._normalizes_reward = any(
                isinstance(x, wrappers.NormalizeReward) and x.update_running_mean for x in layers
            )
            self.space, self.actions = env.observation_space, spaces.Actions(env.action_space)
            limits: list[Any] = [x._max_episode_steps for x in layers if isinstance(x, wrappers.TimeLimit)]
            limits.append(getattr(env.unwrapped, "max_steps", None))  # MiniGrid truncates without a wrapper
            self.episode_steps = min((int(x) for x in limits if isinstance(x, int | np.integer)), default=None)
            self._render_mode = env.render_mode
            self._goal_input_shapes = get_goal_input_shapes(simulator.reset(0)[1]) if has_get_state else None
        self._make_simulator().close()  # raises if make_env returns the same instance again

    def _call_batch(self, function: Callable[..., int], ids: Array, *arrays: Array) -> tuple[HostState, Array, Array]:
        """Run `function(batch_id, *arrays)` on the host, and read the results of the batch whose id it returns."""

        def callback(ids: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
            batch_id = int(ids[0])
            try:
                batch_id = function(batch_id, *arrays)
            except BaseException as error:
                self._error = error
                with contextlib.suppress(Exception):  # the simulators' states are unknown, so none is used again
                    self.close_batch(batch_id)
                raise
            return [*self._batches[batch_id].arrays, np.full(len(ids), batch_id, np.int32)]

        leaves, structure = jax.tree.flatten(self._result_shapes)
        shapes = [jax.ShapeDtypeStruct((len(ids), *x.shape), x.dtype) for x in leaves]
        *results, ids = _call_host(callback, [*shapes, jax.ShapeDtypeStruct(ids.shape, jnp.int32)], ids, *arrays)
        obs, goal_input, reward, terminated, truncated = jax.tree.unflatten(structure, results)
        return HostState(obs, goal_input, reward, ids), terminated, truncated

    def _reset_on_host(self, batch_id: int, mask: np.ndarray, seeds: np.ndarray) -> int:
        if batch_id not in self._batches:
            batch_id, mask = 1 + secrets.randbelow(2**31 - 1), np.ones_like(mask)
            batch = self._batches[batch_id] = SimulatorBatch(len(mask), self._result_shapes, self._processes)
            # Exit handlers run last first. This one must precede multiprocessing's, which waits for the workers.
            atexit.register(self._close_all)
            run_on_simulator_thread(partial(batch.open, self._make_simulator))
        run_on_simulator_thread(partial(self._batches[batch_id].reset, mask.copy(), seeds.copy()))
        return batch_id

    def _step_on_host(self, batch_id: int, actions: np.ndarray) -> int:
        run_on_simulator_thread(partial(self._get_batch(batch_id).step, self.actions.to_gymnasium(actions)))
        return batch_id

    def _get_batch(self, batch_id: Any) -> SimulatorBatch:
        if (batch := self._batches.get(int(batch_id))) is None:
            raise UsageError("The Gymnasium environment of this state is closed. Reset it to start a new episode.")
        return batch

    def _close_all(self) -> None:
        for batch_id in list(self._batches):
            self.close_batch(batch_id)


class GymnasiumVectorEnv(VectorEnv):
    """One host callback steps a whole batch, and one more resets it, on the steps where an episode has ended."""

    can_shard, can_fail = False, True

    @property
    def _env(self) -> Gymnasium:
        return cast(Gymnasium, self.task.env)

    def reset_where(
        self, mask: Array, keys: PRNGKeyArray, states: HostState, obs: PyTree, achieved: Array
    ) -> tuple[HostState, PyTree, Array]:
        ids = states.vector_env_id
        states = jax.lax.cond(mask.any(), lambda: self._env.reset_batch(mask, keys, ids), lambda: states)
        initially_achieved = jax.vmap(self.task.goals.achieved)(states)
        return states, self._observe(states), jnp.where(mask[:, None], initially_achieved, achieved)

    def needs_recreation(self, states: HostState) -> Bool[Array, ""]:
        return self._env.is_closed(states.vector_env_id)

    def close(self, states: HostState) -> None:
        self._env.close_batch(int(np.ravel(states.vector_env_id)[0]))

    def propagate_errors(self) -> contextlib.AbstractContextManager[None]:
        return self._env.propagate_errors()

    @property
    def native_obs_shapes(self) -> PyTree:
        return self.task.example_state.obs

    def convert_observations(self, native_obs: PyTree) -> PyTree:
        return spaces.convert_observation(self._env.space, native_obs)

    def convert_actions(self, native_actions: np.ndarray) -> np.ndarray:
        return self._env.actions.from_gymnasium(native_actions)

    def _step_states(self, states: HostState, actions: Array, keys: PRNGKeyArray) -> tuple[HostState, Array, Array]:
        return self._env.step_batch(actions, states.vector_env_id)


def _call_host(function: Callable[..., list[Any]], shapes: list[jax.ShapeDtypeStruct], *arrays: Array) -> list[Array]:
    """Call `function` on NumPy views of `arrays`, which it must not keep. It may reuse the arrays that it returns."""
    if not backend.is_cpu():
        return io_callback(lambda *inputs: [x.copy() for x in function(*map(np.asarray, inputs))], shapes, *arrays)

    # On a CPU, io_callback's transfers take as long as stepping a simple environment.
    def write_outputs(_: Any, outputs: list[Any], *inputs: Any) -> None:
        for output, result in zip(outputs, function(*map(np.asarray, inputs)), strict=True):
            np.asarray(output)[...] = result

    return buffer_callback(write_outputs, shapes, has_side_effect=True)(*arrays)


def _take_first(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[0], tree)
