"""A fully observed maze that is generated anew for each episode."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Integer, PRNGKeyArray

from leo.checks import UsageError, require_fraction, typed
from leo.envs import drawing
from leo.envs.env import Env, Renderer, Task, check_episode_steps
from leo.envs.gridworld import MOVES
from leo.goals import GoalSet

_MAX_SIZE = 256  # a reset takes time proportional to size**4


class MazeState(NamedTuple):
    """The open directions of each cell, the agent's row and column, and the step count of the episode."""

    open: Bool[Array, "size size 4"]
    place: Integer[Array, " 2"]
    time: Integer[Array, ""]


class RandomMaze(Env):
    """Thin walls between the cells of a square. The actions are left, right, up and down.

    A random spanning tree stays open, so every cell is reachable. Each other passage is closed with probability
    `walls`. The observation is one map, with a channel for each direction and one for the agent.
    """

    num_actions = 4
    kind = "random-maze"
    episode_steps: int

    @typed
    def __init__(self, size: int = 16, walls: float = 0.6, episode_steps: int = 64) -> None:
        require_fraction(walls=walls)
        check_episode_steps(episode_steps)
        if not 2 <= size <= _MAX_SIZE:
            raise UsageError(f"The maze size must be from 2 to {_MAX_SIZE}, but is {size}.")
        self.size, self.walls, self.episode_steps = size, walls, episode_steps  # pyright: ignore[reportIncompatibleVariableOverride]
        self._cells = np.argwhere(np.ones((size, size))).astype(np.int32)
        indices = np.arange(size**2).reshape(size, size)
        horizontal, vertical = (indices[:, :-1], indices[:, 1:]), (indices[:-1], indices[1:])
        self._ends = np.concatenate([np.reshape(pair, (2, -1)) for pair in (horizontal, vertical)], axis=1)

    @typed
    def reset(self, key: PRNGKeyArray) -> MazeState:
        size, ends, keys = self.size, jnp.asarray(self._ends), jax.random.split(key, 3)
        cost = jax.random.uniform(keys[0], (ends.shape[1],))

        def add_edge(in_tree: Array, _: None) -> tuple[Array, Array]:  # Prim's algorithm
            passage = jnp.where(in_tree[ends[0]] != in_tree[ends[1]], cost, 2).argmin()
            return in_tree.at[ends[:, passage]].set(True), passage

        tree = jax.lax.scan(add_edge, jnp.arange(size**2) == 0, length=size**2 - 1)[1]
        horizontal, vertical = jnp.split((jax.random.uniform(keys[1], cost.shape) >= self.walls).at[tree].set(True), 2)
        horizontal = jnp.pad(horizontal.reshape(size, -1), [(0, 0), (1, 1)])
        vertical = jnp.pad(vertical.reshape(-1, size), [(1, 1), (0, 0)])
        is_open = jnp.stack([horizontal[:, :-1], horizontal[:, 1:], vertical[:-1], vertical[1:]], axis=-1)
        return MazeState(is_open, jax.random.randint(keys[2], (2,), 0, size), jnp.zeros((), int))

    @typed
    def step(
        self, state: MazeState, action: Integer[ArrayLike, ""], key: PRNGKeyArray
    ) -> tuple[MazeState, Array, Array]:
        move = jnp.where(state.open[*state.place, action], jnp.asarray(MOVES[1:], int)[action], 0)
        state = MazeState(state.open, state.place + move, state.time + 1)
        return state, jnp.array(False), state.time >= self.episode_steps

    @typed
    def observe(self, state: MazeState) -> Bool[Array, "size size 5"]:
        return jnp.concatenate([state.open, self._get_position_mask(state).reshape(self.size, self.size, 1)], axis=-1)

    def task(self) -> Task:
        """The mazes with a goal `cell/ROW_COLUMN` for each cell, row by row."""
        names = [f"cell/{row}_{column}" for row, column in self._cells]
        return Task(
            self, GoalSet.of(names, self._get_position_mask, ((2 * self._cells + 1) / self.size - 1).astype("f"))
        )

    def painter(self, goal: str | None = None) -> Renderer:
        scale, goals = max(4, drawing.PIXELS // self.size), self.task().goals
        x, y = drawing.make_pixel_grid(0, self.size, self.size * scale)

        def render(state: MazeState) -> np.ndarray:
            tiles = np.full((self.size, self.size, scale, scale, 3), drawing.FLOOR, np.uint8)
            if goal in goals.names:
                tiles[*self._cells[goals.index(goal)]] = drawing.GOAL
            for direction, edge in enumerate([np.s_[:, :2], np.s_[:, -2:], np.s_[:2, :], np.s_[-2:, :]]):
                tiles[~np.asarray(state.open[..., direction]), *edge] = drawing.WALL
            (row, column), background = np.asarray(state.place), tiles.swapaxes(1, 2).reshape(*x.shape, 3)
            return drawing.draw_disc(
                background, x, y, np.array([column + 0.5, self.size - row - 0.5]), 0.3, drawing.AGENT
            )

        return render

    def _get_position_mask(self, state: MazeState) -> Bool[Array, " cells"]:
        return (state.place[None] == self._cells).all(axis=1)
