"""The interface through which training and evaluation step a batch of environments, and its JAX implementation."""

import abc
import contextlib
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Shaped

from leo.envs import resets
from leo.envs.env import Task, remove_weak_types, zeros
from leo.goals import Outcome


@dataclass(frozen=True, eq=False)
class VectorEnv(abc.ABC):
    """A batch of a task's environments, as `task.vector_env`. It never resets automatically.

    `states` is a pytree with a leading axis of environments, and any number of such batches may be in use. Call the
    compiled code inside `propagate_errors()`, and pass its last `states` to `close`.

    Attributes:
        task: The environment and its goals.
        can_shard: Whether the batch can be split over devices.
        can_fail: Whether a step runs Python code, so that an exception can abort a compiled call. The caller must
            then not donate arrays that it wants to save.
    """

    task: Task
    can_shard: ClassVar[bool]
    can_fail: ClassVar[bool]

    def make_placeholders(self, count: int) -> tuple[Any, PyTree]:
        """Zeros in the shape of `count` states and their observations, for `reset_where` to overwrite."""
        return zeros((self.task.example_state, self.task.example_obs), (count,))

    @abc.abstractmethod
    def reset_where(
        self,
        mask: Bool[Array, " envs"],
        keys: PRNGKeyArray,
        states: Any,
        obs: PyTree,
        achieved: Bool[Array, "envs goals"],
    ) -> tuple[Any, PyTree, Bool[Array, "envs goals"]]:
        """Reset the environments where `mask` is true, each with its own key.

        Returns:
            `states`, `obs` and `achieved`, with those of the initial states where `mask` is true.
        """

    def step(
        self, states: Any, actions: Shaped[Array, "envs ..."], keys: PRNGKeyArray
    ) -> tuple[Any, PyTree, Outcome, Bool[Array, " envs"], Bool[Array, " envs"]]:
        """Step every environment. The result is unspecified for one whose episode has ended and was not reset.

        Returns:
            The next states, their observations, every goal's outcome, `terminated` and `truncated`. At most one of
            the two flags is true.
        """
        states, terminated, truncated = self._step_states(states, actions, keys)
        terminated, truncated = terminated.astype(bool), truncated.astype(bool)
        outcome = jax.vmap(self.task.goals.outcome)(states)
        return states, self._observe(states), outcome, terminated, truncated & ~terminated

    def compute_rewards(
        self, states: Any, actions: Shaped[Array, "envs ..."], next_states: Any
    ) -> Float[Array, " envs"]:
        """The environment's own reward for each step. Raises `UsageError` if it has none."""
        return jax.vmap(lambda *step: jnp.asarray(self.task.env.compute_reward(*step), float))(
            states, actions, next_states
        )

    def needs_recreation(self, states: Any) -> Bool[Array, ""] | bool:
        """Whether all of `states` must be reset, because their simulators no longer exist, as after a resume."""
        return False

    def make_reset_pool(self, step_count: int, key: PRNGKeyArray) -> resets.ResetPool | None:
        """Initial states for `step_count` environment steps, or None if `reset_where` alone is faster."""
        return None

    def close(self, states: Any) -> None:  # noqa: B027
        """Close the simulators of `states`, which is one state or a batch. Closing twice has no effect."""

    def propagate_errors(self) -> contextlib.AbstractContextManager[None]:
        """A context for calling compiled code and waiting for its results.

        It raises a simulator's own exception instead of XLA's, and on any exception closes the simulators that were
        created inside it.
        """
        return contextlib.nullcontext()

    @property
    def native_obs_shapes(self) -> PyTree:
        """The shapes of one observation in the simulator's own format, which data sets store."""
        return self.task.example_obs

    def convert_observations(self, native_obs: PyTree) -> PyTree:
        """Convert a batch of observations from the simulator's own format to the agent's."""
        return native_obs

    def convert_actions(self, native_actions: np.ndarray) -> np.ndarray:
        """Convert a batch of actions from the simulator's own format to the agent's."""
        return native_actions

    @abc.abstractmethod
    def _step_states(self, states: Any, actions: Array, keys: PRNGKeyArray) -> tuple[Any, Array, Array]:
        """The next states, `terminated` and `truncated`."""

    def _observe(self, states: Any) -> PyTree:
        return jax.vmap(lambda state: remove_weak_types(self.task.env.observe(state)))(states)


class JaxVectorEnv(VectorEnv):
    """An `Env` of pure functions, batched with `vmap`."""

    can_shard, can_fail = True, False

    def reset_where(
        self, mask: Array, keys: PRNGKeyArray, states: Any, obs: PyTree, achieved: Array
    ) -> tuple[Any, PyTree, Array]:
        return resets.reset_where(self.task, mask, keys, states, obs, achieved)

    def make_reset_pool(self, step_count: int, key: PRNGKeyArray) -> resets.ResetPool | None:
        return resets.ResetPool.make(self.task, step_count, key)

    def _step_states(self, states: Any, actions: Array, keys: PRNGKeyArray) -> tuple[Any, Array, Array]:
        return jax.vmap(lambda *inputs: remove_weak_types(self.task.env.step(*inputs)))(states, actions, keys)
