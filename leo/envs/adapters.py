"""Adapters from gymnax, xminigrid and Brax to `Env`. Each keeps the library's own state and reward."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from leo.checks import UsageError
from leo.envs.env import Env, Renderer, check_episode_steps
from leo.fields import OneHot


class Gymnax(Env):
    """A gymnax 1.x environment with discrete actions: `Gymnax(*gymnax.make(name))`.

    The state is a dict of gymnax's `"state"`, its `"obs"`, and the `"reward"` of the last step.
    """

    def __init__(self, env: Any, params: Any) -> None:
        if not hasattr(space := env.action_space(params), "n"):
            raise UsageError(f"{env.name} has continuous actions, but the Gymnax adapter supports only discrete ones.")
        self.env, self.params, self.num_actions = env, params, int(space.n)
        self._first_action = int(getattr(space, "start", 0))
        self.episode_steps = int(params.max_steps_in_episode)

    def reset(self, key: PRNGKeyArray) -> dict[str, Any]:
        obs, state = self.env.reset_env(key, self.params)
        return {"state": state, "obs": obs, "reward": jnp.zeros(())}

    def step(self, state: dict[str, Any], action: Array, key: PRNGKeyArray) -> tuple[dict[str, Any], Array, Array]:
        # gymnax's `step` resets automatically, which loses the final state.
        action = action + self._first_action
        obs, inner, reward, terminated, _ = self.env.step_env(key, state["state"], action, self.params)
        next_state = {"state": inner, "obs": obs, "reward": jnp.asarray(reward, float).reshape(())}
        return next_state, terminated, self.env.is_truncated(inner, self.params)

    def compute_reward(self, state: dict[str, Any], action: Array, next_state: dict[str, Any]) -> Array:
        return next_state["reward"]

    def observe(self, state: dict[str, Any]) -> PyTree:
        return state["obs"]


class XMiniGrid(Env):
    """An xminigrid environment: `XMiniGrid(*xminigrid.make(name))`.

    The state is xminigrid's `TimeStep`. The observation has the tiles and colours in the agent's view. With
    `show_position` it also has the row, column and direction, which the view of an empty room does not determine.
    """

    def __init__(self, env: Any, params: Any, show_position: bool = True) -> None:
        self.env, self.params, self.show_position = env, params, show_position
        self.num_actions, self.episode_steps = int(env.num_actions(params)), params.max_steps

    def reset(self, key: PRNGKeyArray) -> Any:
        return self.env.reset(self.params, key)

    def step(self, state: Any, action: Array, key: PRNGKeyArray) -> tuple[Any, Array, Array]:
        state = self.env.step(self.params, state, action)
        terminated = state.discount == 0
        return state, terminated, state.last() & ~terminated

    def compute_reward(self, state: Any, action: Array, next_state: Any) -> Array:
        return next_state.reward

    def observe(self, state: Any) -> PyTree:
        from xminigrid.core.constants import NUM_COLORS, NUM_TILES

        view, agent = state.observation, state.state.agent
        obs = {"tiles": OneHot(view[..., 0], NUM_TILES), "colours": OneHot(view[..., 1], NUM_COLORS)}
        if self.show_position:
            obs["row"] = OneHot(agent.position[0], self.params.height)
            obs["column"] = OneHot(agent.position[1], self.params.width)
            obs["direction"] = OneHot(jnp.asarray(agent.direction), 4)
        return obs

    def painter(self, goal: str | None = None) -> Renderer:
        return lambda state: self.env.render(self.params, state)


class Brax(Env):
    """A Brax environment without wrappers: `Brax(brax.envs.get_environment(name), episode_steps)`.

    Brax's own wrappers would restart every episode from one cached state. The state is a dict of Brax's `"state"` and
    the `"time"` in steps. Brax's `done` is termination.
    """

    continuous = True
    episode_steps: int

    def __init__(self, env: Any, episode_steps: int = 1000) -> None:
        check_episode_steps(episode_steps)
        self.env, self.episode_steps, self.num_actions = env, episode_steps, int(env.action_size)  # pyright: ignore[reportIncompatibleVariableOverride]

    def reset(self, key: PRNGKeyArray) -> dict[str, Any]:
        return {"state": self.env.reset(key), "time": jnp.zeros((), int)}

    def step(self, state: dict[str, Any], action: Array, key: PRNGKeyArray) -> tuple[dict[str, Any], Array, Array]:
        previous = state["state"]  # Brax mutates its dicts, so it gets copies
        inner = self.env.step(previous.replace(metrics=dict(previous.metrics), info=dict(previous.info)), action)
        time, terminated = state["time"] + 1, inner.done > 0
        return {"state": inner, "time": time}, terminated, (time >= self.episode_steps) & ~terminated

    def compute_reward(self, state: dict[str, Any], action: Array, next_state: dict[str, Any]) -> Array:
        return next_state["state"].reward

    def observe(self, state: dict[str, Any]) -> PyTree:
        return state["state"].obs
