"""The interface of an environment, and of a task: an environment with goals."""

import abc
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree, UInt8

from leo.checks import UsageError
from leo.goals import GoalSet

if TYPE_CHECKING:
    from leo.envs.vector import VectorEnv

Renderer = Callable[[Any], UInt8[np.ndarray, "height width 3"]]
CUSTOM = "custom"  # the `kind` of an environment that is not built in, and the name of a task that has none


class Env(abc.ABC):
    """One environment, as pure functions of a pytree state. The library batches, compiles and resets it.

    Attributes:
        num_actions: The number of discrete actions or, if `continuous`, the length of an action vector.
        continuous: Whether actions are real vectors in [-1, 1].
        kind: Selects the per-environment settings of a preset: the name of a built-in environment, or `custom`.
        episode_steps: The time limit at which `step` truncates, if known. By default evaluations last at least as long.
    """

    num_actions: int
    continuous: bool = False
    kind: str = CUSTOM
    episode_steps: int | None = None

    @abc.abstractmethod
    def reset(self, key: PRNGKeyArray) -> Any:
        """Sample the initial state of an episode."""

    @abc.abstractmethod
    def step(self, state: Any, action: Array, key: PRNGKeyArray) -> tuple[Any, ArrayLike, ArrayLike]:
        """Return the next state, `terminated` and `truncated`. It must not reset automatically."""

    @abc.abstractmethod
    def observe(self, state: Any) -> PyTree:
        """Return the observation of `state`: any pytree of arrays, `OneHot`s and `MultiHot`s."""

    def compute_reward(self, state: Any, action: Array, next_state: Any) -> ArrayLike:
        """Optional, for `task_reward` and `evaluate_return`: the environment's own scalar reward for one step."""
        raise UsageError(
            f"{type(self).__name__} has no reward of its own, which task_reward and evaluate_return need. "
            "Define its method compute_reward(state, action, next_state)."
        )

    def random_action(self, key: PRNGKeyArray) -> Array:
        """Sample an action uniformly."""
        if self.continuous:
            return jax.random.uniform(key, (self.num_actions,), minval=-1, maxval=1)
        return jax.random.randint(key, (), 0, self.num_actions)

    def painter(self, goal: str | None = None) -> Renderer:
        """Optional, for `gif` and `play`: a function that renders a state as an RGB image, and may mark `goal`."""
        raise UsageError(f"{type(self).__name__} cannot be rendered: define its method painter(goal).")

    def keys(self) -> Mapping[str, tuple[ArrayLike, str]]:
        """Optional, for `play`: maps pygame's name of each key to an action and its label."""
        if self.continuous:
            directions = {"right": (0, 1), "left": (0, -1), "up": (1, 1), "down": (1, -1), "space": (0, 0)}
            axes = np.eye(2, self.num_actions, dtype=np.float32)
            return {key: (sign * axes[axis], key) for key, (axis, sign) in directions.items()}
        return {str(action): (action, f"action {action}") for action in range(min(self.num_actions, 10))}

    @property
    def unwrapped(self) -> Env:
        """This environment without the wrapper that `with_task_reward` adds."""
        return self

    def wrap_state(self, state: Any) -> Any:
        """Convert a state of `unwrapped` to a state of this environment."""
        return state

    def make_goal_state(self, goal_input: PyTree, reward: ArrayLike | None = None) -> Any:
        """Build what `task.goals.outcome` takes from one logged step: what its predicates read, and its `reward`."""
        return goal_input

    def get_goal_input(self, state: Any) -> PyTree:
        """The inverse of `make_goal_state`: the part of `state` that the task's predicates read."""
        return state

    def make_vector_env(self, task: Task) -> VectorEnv:
        """Create `task.vector_env`. Only an environment that is not made of pure JAX functions overrides this."""
        from leo.envs.vector import JaxVectorEnv

        return JaxVectorEnv(task)


@dataclass(frozen=True, eq=False)
class Task:
    """An environment and the goals to learn in it."""

    env: Env
    goals: GoalSet

    @property
    def sizes(self) -> tuple[int, int]:
        """The number of goals, and `env.num_actions`."""
        return len(self.goals), self.env.num_actions

    @functools.cached_property
    def vector_env(self) -> VectorEnv:
        """The batched form of this task."""
        return self.env.make_vector_env(self)

    @functools.cached_property
    def example_state(self) -> PyTree:
        """The shapes and dtypes of one state."""
        return jax.eval_shape(lambda: remove_weak_types(self.env.reset(jax.random.key(0))))

    @property
    def example_obs(self) -> PyTree:
        """One observation of zeros, to build networks from."""
        return zeros(self._obs_shapes)

    @functools.cached_property
    def _obs_shapes(self) -> PyTree:
        return jax.eval_shape(self.env.observe, self.example_state)


def map_goal_input(goals: GoalSet, select: Callable[[Any], Any]) -> GoalSet:
    """The same `goals`, evaluated on `select(state)`."""
    space = goals.space and replace(goals.space, read=lambda state, read=goals.space.read: read(select(state)))
    return replace(goals, judge=lambda state: goals.judge(select(state)), space=space)


def check_episode_steps(episode_steps: int) -> None:
    """Raise `UsageError` unless an int32 step counter can reach the time limit `episode_steps`."""
    if not 1 <= episode_steps < 2**31:
        raise UsageError(f"episode_steps must be from 1 to {2**31 - 1}, but is {episode_steps}.")


def remove_weak_types(tree: PyTree) -> PyTree:
    """Convert Python scalars and weakly typed arrays in `tree` to strongly typed arrays, as a loop carry needs."""
    return jax.tree.map(
        lambda x: jnp.asarray(x, jnp.asarray(x).dtype) if jax.typeof(x).weak_type else jnp.asarray(x), tree
    )


def zeros(shapes: PyTree, batch: tuple[int, ...] = ()) -> PyTree:
    """Arrays of zeros with the shapes and dtypes of `shapes`, and the leading axes `batch`."""
    return jax.tree.map(lambda x: jnp.zeros((*batch, *x.shape), x.dtype), shapes)
