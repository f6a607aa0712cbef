"""The environment's own reward as one more goal."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from leo.checks import UsageError, typed
from leo.envs.env import Env, Renderer, Task, map_goal_input
from leo.envs.gymnasium import HostState
from leo.goals import GoalSet

TASK_REWARD = "task_reward"  # the goal's name


@typed
def with_task_reward(task: Task) -> Task:
    """Add a last goal `task_reward` to `task`, whose reward is `task.env.compute_reward`.

    The goal is auxiliary: it is learned, but counts in no success rate. A task that already has it is returned as it
    is. A JAX environment is wrapped in `TaskRewardEnv`.
    """
    if TASK_REWARD in task.goals.auxiliary:
        return task
    if TASK_REWARD in task.goals.names:
        raise UsageError(f"The task already has a goal named {TASK_REWARD}. Rename it to learn the task's own reward.")
    env, goals = task.env, task.goals
    state, action = task.example_state, jax.eval_shape(lambda: task.env.random_action(jax.random.key(0)))
    reward = jax.eval_shape(lambda *step: jnp.asarray(task.env.compute_reward(*step)), state, action, state)
    if reward.shape != ():
        raise UsageError(f"compute_reward must return a scalar, but returns shape {list(reward.shape)}.")
    if not isinstance(state, HostState):  # which already has a `reward`
        env, goals = TaskRewardEnv(env), map_goal_input(goals, lambda state: state.state)
    reward_goal = GoalSet.from_rewards([TASK_REWARD], lambda state: state.reward[None])
    return Task(env, goals + replace(reward_goal, auxiliary=frozenset({TASK_REWARD})))


class TaskRewardState(NamedTuple):
    """A state of the wrapped environment, and the reward of the step that reached it."""

    state: Any
    reward: Float[Array, ""]


class TaskRewardEnv(Env):
    """Wraps `env`, and stores each step's reward in the state, where a goal can read it."""

    def __init__(self, env: Env) -> None:
        self.env, self.num_actions, self.continuous = env, env.num_actions, env.continuous
        self.kind, self.episode_steps = env.kind, env.episode_steps

    def reset(self, key: PRNGKeyArray) -> TaskRewardState:
        return TaskRewardState(self.env.reset(key), jnp.zeros(()))

    def step(
        self, state: TaskRewardState, action: Array, key: PRNGKeyArray
    ) -> tuple[TaskRewardState, ArrayLike, ArrayLike]:
        next_state, terminated, truncated = self.env.step(state.state, action, key)
        reward = jnp.asarray(self.env.compute_reward(state.state, action, next_state), float)
        return TaskRewardState(next_state, reward), terminated, truncated

    def observe(self, state: TaskRewardState) -> PyTree:
        return self.env.observe(state.state)

    def compute_reward(self, state: TaskRewardState, action: Array, next_state: TaskRewardState) -> Array:
        return next_state.reward

    def random_action(self, key: PRNGKeyArray) -> Array:
        return self.env.random_action(key)

    def painter(self, goal: str | None = None) -> Renderer:
        render = self.env.painter(goal)
        return lambda state: render(state.state)

    def keys(self) -> Mapping[str, tuple[ArrayLike, str]]:
        return self.env.keys()

    @property
    def unwrapped(self) -> Env:
        return self.env.unwrapped

    def wrap_state(self, state: Any) -> TaskRewardState:
        if isinstance(state, TaskRewardState):
            return state
        return TaskRewardState(self.env.wrap_state(state), jnp.zeros(()))

    def get_goal_input(self, state: TaskRewardState) -> PyTree:
        return self.env.get_goal_input(state.state)

    def make_goal_state(self, goal_input: PyTree, reward: ArrayLike | None = None) -> TaskRewardState:
        return TaskRewardState(self.env.make_goal_state(goal_input), reward)  # pyright: ignore[reportArgumentType]
