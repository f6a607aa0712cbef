"""A fixed maze with a goal for each cell, small enough to solve exactly."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray

from leo.checks import UsageError, require_fraction, typed
from leo.envs import drawing
from leo.envs.env import Env, Renderer, Task, check_episode_steps
from leo.fields import OneHot
from leo.goals import GoalSet

MOVES = np.array([(0, 0), (0, -1), (0, 1), (-1, 0), (1, 0)])  # stay, left, right, up, down
_MAX_SIZE = 1024  # up to a million goals, which is more than any device can train


class GridState(NamedTuple):
    """The index of the agent's open cell, and the step count of the episode."""

    cell: Integer[Array, ""]
    time: Integer[Array, ""]


class Gridworld(Env):
    """A square maze. The actions are stay, left, right, up and down, and episodes start in a random cell.

    Each cell is a wall with probability `density`, sampled with `layout_seed`. Only the largest connected region stays
    open, so every open cell is reachable.

    Attributes:
        walls: True where there is a wall.
        cells: The row and column of each open cell, in row-major order.
    """

    num_actions = len(MOVES)
    kind = "gridworld"
    episode_steps: int

    @typed
    def __init__(self, size: int = 16, density: float = 0.3, layout_seed: int = 0, episode_steps: int = 200) -> None:
        from scipy import ndimage

        if not 2 <= size <= _MAX_SIZE:
            raise UsageError(f"The maze size must be from 2 to {_MAX_SIZE}, but is {size}.")
        if not 0 <= layout_seed < 2**32:
            raise UsageError(f"The maze seed must be from 0 to {2**32 - 1}, but is {layout_seed}.")
        check_episode_steps(episode_steps)
        require_fraction(density=density)
        # RandomState's stream is frozen, so that a saved agent gets the same maze with any later NumPy.
        sampled_walls = np.random.RandomState(layout_seed).random_sample((size, size)) < density
        regions = np.asarray(ndimage.label(~sampled_walls)[0])  # pyright: ignore[reportIndexIssue]
        sizes = np.bincount(regions.ravel(), minlength=2)[1:]
        if sizes.max() < 2:
            raise UsageError(f"A maze of size {size} and density {density} has no two connected cells.")
        self.walls: Bool[np.ndarray, "size size"] = regions != sizes.argmax() + 1
        self.cells: Integer[np.ndarray, "cells 2"] = np.argwhere(~self.walls)
        self.episode_steps = episode_steps  # pyright: ignore[reportIncompatibleVariableOverride]
        sources = np.arange(len(self.cells))
        indices = np.full((size + 2, size + 2), -1)
        indices[1:-1, 1:-1][~self.walls] = sources
        targets = indices[tuple(np.moveaxis(self.cells[:, None] + 1 + MOVES, -1, 0))]
        self._next_cell = np.where(targets < 0, sources[:, None], targets).astype(np.int32)

    @typed
    def reset(self, key: PRNGKeyArray) -> GridState:
        return GridState(jax.random.randint(key, (), 0, len(self.cells)), jnp.zeros((), int))

    @typed
    def step(
        self, state: GridState, action: Integer[ArrayLike, ""], key: PRNGKeyArray
    ) -> tuple[GridState, Array, Array]:
        state = GridState(jnp.asarray(self._next_cell, int)[state.cell, action], state.time + 1)
        return state, jnp.array(False), state.time >= self.episode_steps

    @typed
    def observe(self, state: GridState) -> dict[str, OneHot | Array]:
        return self._observe_cell(jnp.asarray(state.cell))

    def task(self) -> Task:
        """The maze with a goal `cell/ROW_COLUMN` for each open cell. A goal's features are its cell's observation."""
        indices = jnp.arange(len(self.cells))
        return Task(self, GoalSet.of(self._names, lambda state: state.cell == indices, self._observe_cell(indices)))

    def every_observation(self) -> dict[str, OneHot | Array]:
        """A batch with the observation of each open cell, to compare a network with `exact_q`."""
        return self._observe_cell(jnp.arange(len(self.cells)))

    @typed
    def exact_q(self, gamma: float) -> Float[np.ndarray, "cells goals actions"]:
        """The optimal Q-values of `task()`: γ to the power of the shortest distance after the action."""
        from scipy.sparse import csgraph, csr_array

        count = len(self.cells)
        edges = csr_array(
            (np.ones(self._next_cell.size), (np.arange(count).repeat(len(MOVES)), self._next_cell.ravel()))
        )
        return gamma ** csgraph.shortest_path(edges, unweighted=True)[self._next_cell].swapaxes(1, 2)

    def painter(self, goal: str | None = None) -> Renderer:
        size, scale = len(self.walls), max(2, drawing.PIXELS // len(self.walls))
        background = np.where(self.walls[..., None], drawing.WALL, drawing.FLOOR).astype(np.uint8)
        if goal in self._names:
            background[tuple(self.cells[self._names.index(goal)])] = drawing.GOAL
        background, (x, y) = (
            background.repeat(scale, axis=0).repeat(scale, axis=1),
            drawing.make_pixel_grid(0, size, size * scale),
        )
        centres = np.stack([self.cells[:, 1] + 0.5, size - self.cells[:, 0] - 0.5], axis=1)
        return lambda state: drawing.draw_disc(background, x, y, centres[state.cell], 0.38, drawing.AGENT)

    def keys(self) -> Mapping[str, tuple[int, str]]:
        names = ["stay", "left", "right", "up", "down"]
        return {key: (i % 5, names[i % 5]) for i, key in enumerate(["space", *names[1:], *"qadws"])}

    @functools.cached_property
    def _names(self) -> list[str]:
        return [f"cell/{row}_{column}" for row, column in self.cells]

    def _observe_cell(self, cell: Array) -> dict[str, OneHot | Array]:
        positions = jnp.asarray((2 * self.cells + 1) / len(self.walls) - 1, float)
        return {"cell": OneHot(cell, len(self.cells)), "position": positions[cell]}


class PixelGridworld(Gridworld):
    """The same maze, observed as an image with 4×4 pixels per cell."""

    def observe(self, state: GridState) -> Any:
        background = jnp.asarray(np.where(self.walls[..., None], drawing.WALL, drawing.FLOOR), "uint8")
        background = background.at[*jnp.asarray(self.cells)[state.cell]].set(jnp.array(drawing.AGENT, "uint8"))
        return background.repeat(4, axis=0).repeat(4, axis=1)
