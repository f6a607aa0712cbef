"""The code that both games share: stepping, rewards, observation fields and rendering."""

import abc
import functools
import importlib
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from craftax.craftax_env import make_craftax_env_from_name
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray, UInt8

from leo import backend
from leo.checks import typed
from leo.envs.craftax import keys
from leo.envs.craftax.fusion import call_fused
from leo.envs.craftax.patching import load_patched_module, patch_namespace
from leo.envs.env import Env, Renderer, remove_weak_types
from leo.fields import MultiHot, OneHot

_BLOCK_PIXELS = 32


class CraftaxGame(Env):
    """A game of the `craftax` package. Its state is Craftax's own `EnvState`.

    Attributes:
        achievement_rewards: The points for each of the game's achievements. Their sum is the maximum return.
    """

    achievement_rewards: Float[np.ndarray, " achievements"]

    def __init__(self, name: str, package: str) -> None:
        self.game: Any = make_craftax_env_from_name(name, auto_reset=False)
        self.params, self.num_actions, self._package = self.game.default_params, self.game.num_actions, package
        self._logic = self._make_step(load_patched_module(f"craftax.{package}.game_logic"))
        # Jitted, so that each is traced once however often it is used. Tracing either takes seconds.
        self._reset, self._step = jax.jit(self._generate), jax.jit(self.compute_step)

    @typed
    def reset(self, key: PRNGKeyArray) -> Any:
        return self._reset(key)

    @typed
    def step(self, state: Any, action: Integer[ArrayLike, ""], key: PRNGKeyArray) -> tuple[Any, Array, Array]:
        return self._step(state, jnp.asarray(action, jnp.int32), key)

    def compute_reward(self, state: Any, action: Array, next_state: Any) -> Float[Array, ""]:
        """The game's own reward: the points for new achievements, plus a tenth of the change in health."""
        unlocked = next_state.achievements.astype(float) - state.achievements.astype(float)
        health_change = (next_state.player_health - state.player_health).astype(float)
        return (unlocked * self.achievement_rewards).sum() + 0.1 * health_change

    @abc.abstractmethod
    def terminated(self, state: Any) -> Bool[Array, ""]:
        """Whether the game itself is over. Craftax's `done` mixes this with the time limit."""

    def painter(self, goal: str | None = None) -> Renderer:
        return self._painter

    @functools.cached_property
    def _painter(self) -> Renderer:
        render = jax.jit(self.renderer(_BLOCK_PIXELS))
        return lambda state: np.asarray(render(state))

    def renderer(self, block_pixels: int) -> Callable[[Any], UInt8[Array, "height width 3"]]:
        """Craftax's own pixel renderer, with `block_pixels` pixels along the side of a block."""
        renderer = importlib.import_module(f"craftax.{self._package}.renderer")
        # Craftax would build three sizes of texture, print, and write a cache into its own package directory.
        textures = {block_pixels: _load_textures(renderer, block_pixels)}
        with mock.patch.object(renderer, "load_all_textures", lambda: textures):
            render = renderer.make_craftax_pixel_renderer(block_pixels)
        return lambda state: render(state).clip(0, 255).astype("uint8")

    def keys(self) -> Mapping[str, tuple[int, str]]:
        import pygame

        mapping = importlib.import_module(f"craftax.{self._package}.play_{self._package}").KEY_MAPPING
        return {pygame.key.name(key): (action.value, action.name.lower()) for key, action in mapping.items()}

    def _make_step(self, logic: Any) -> Callable[..., tuple[Any, Any]]:
        return logic.craftax_step

    def _generate(self, key: PRNGKeyArray) -> Any:
        return _to_storable(self.game.reset_env(keys.to_unrolled_key(key), self.params)[1])

    def compute_step(self, state: Any, action: Array, key: PRNGKeyArray) -> tuple[Any, Array, Array]:
        """`step` without `jit`."""

        def step(key: PRNGKeyArray, state: Any, action: Array) -> Any:
            return self._logic(key, state, action, self.params, self.game.static_env_params)[0]

        key = keys.to_unrolled_key(key)
        state = step(key, state, action) if backend.uses_cpu_kernels() else call_fused(step, key, state, action)
        terminated = self.terminated(state)
        return _to_storable(state), terminated, (state.timestep >= self.params.max_timesteps) & ~terminated


def _load_textures(renderer: Any, block_pixels: int) -> dict[str, Any]:
    """Craftax's texture loader, with NumPy's square root. It takes one for each pixel, which lasts 10 s in JAX."""
    load, patched_jnp = (
        renderer.load_all_textures_given_size,
        patch_namespace(jnp, sqrt=lambda x: np.sqrt(np.float32(x))),
    )
    return FunctionType(load.__code__, load.__globals__ | {"jnp": patched_jnp})(block_pixels)


def _to_storable(state: Any) -> Any:
    return remove_weak_types(state.replace(state_rng=keys.to_threefry_key(state.state_rng)))


def get_window(grid: Array, level: ArrayLike, centre: Array, shape: tuple[int, int], outside: float) -> Array:
    """The part of `grid[level]` around `centre`, with `outside` beyond the map's edge."""
    rows, columns = (centre[axis] - shape[axis] // 2 + jnp.arange(shape[axis]) for axis in range(2))
    inside = ((rows >= 0) & (rows < grid.shape[1]))[:, None] & ((columns >= 0) & (columns < grid.shape[2]))[None]
    return jnp.where(inside, grid.at[level, rows[:, None], columns[None]].get(mode="clip"), outside)


def make_mob_map(
    position: Integer[Array, "mobs 2"],
    alive: Bool[Array, " mobs"],
    channel: Integer[Array, " mobs"],
    centre: Integer[Array, " 2"],
    lit: Bool[Array, "height width"],
    channels: int,
) -> MultiHot:
    """A flag for each kind of mob in each lit cell of the window."""
    height, width = lit.shape
    row, column = position[:, 0] - centre[0] + height // 2, position[:, 1] - centre[1] + width // 2
    shown = (
        alive & (row >= 0) & (row < height) & (column >= 0) & (column < width) & lit.at[row, column].get(mode="clip")
    )
    index = jnp.where(shown, (row * width + column) * channels + channel, -1)
    repeated = jnp.tril(index[:, None] == index[None], -1).any(axis=1)
    return MultiHot(jnp.where(repeated, -1, index).astype(jnp.int16), (height, width, channels))


def make_one_hot(values: ArrayLike | list, size: int, ordered: bool = False) -> OneHot:
    """Small integers as a field of the observation. Any beyond the last category count as the last."""
    values = jnp.stack([jnp.asarray(x, int) for x in values]) if isinstance(values, list) else jnp.asarray(values, int)
    return OneHot(jnp.minimum(values, size - 1).astype(jnp.int8), size, ordered)


def make_shared_fields(state: Any) -> dict[str, OneHot]:
    """The fields that both games have."""
    return {
        "facing": make_one_hot(state.player_direction - 1, 4),
        "daylight": make_one_hot(state.light_level * 9.9, 10),
        "sleeping": make_one_hot(state.is_sleeping, 2),
    }
