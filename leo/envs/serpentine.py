"""The layout of the continuous mazes: a corridor that winds through a square."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from leo.envs import drawing
from leo.goals import GoalSet, grid


@dataclass(frozen=True)
class SerpentineLayout:
    """`lanes` rows of squares of side `unit`, separated by walls of that width and joined at alternate ends."""

    lanes: int
    unit: float = 1

    @property
    def side(self) -> float:
        """The floor lies in [0, side]²."""
        return (2 * self.lanes - 1) * self.unit

    @functools.cached_property
    def squares(self) -> Float[np.ndarray, "squares 2"]:
        """The column and row of each open square, from one end to the other."""
        count, squares = 2 * self.lanes - 1, []
        for lane in range(self.lanes):
            squares += [(x, 2 * lane) for x in range(count)[:: -1 if lane % 2 else 1]]
            squares.append((squares[-1][0], 2 * lane + 1))
        return np.array(squares[:-1], np.float32)

    def is_open(self, point: Float[ArrayLike, "*points 2"]) -> Bool[Array, "*points"]:
        """Whether each point is on the floor."""
        return (jnp.floor(point / self.unit)[..., None, :] == self.squares).all(axis=-1).any(axis=-1)

    def sample_position(self, margin: float, key: PRNGKeyArray) -> Float[Array, " 2"]:
        """Sample a point in a random square, at least `margin * unit` from its edges."""
        square_key, offset_key = jax.random.split(key)
        offset = jax.random.uniform(offset_key, (2,), minval=margin, maxval=1 - margin)
        return self.unit * (jax.random.choice(square_key, self.squares) + offset)

    def make_goals(self, family: str, read: Callable[[Any], Array], cells: int, tolerance: float) -> GoalSet:
        """A goal for each cell of the floor, with `cells` cells along the side of each square."""
        count = cells * (2 * self.lanes - 1)
        return grid(family, read, (0, 0), (self.side, self.side), count, tolerance, keep=self.is_open)

    def render_background(self, goals: GoalSet, goal: str | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A top-down image with the cell of `goal` marked, and the x and y of each pixel."""
        x, y = drawing.make_pixel_grid(0, self.side)
        floor = np.asarray(self.is_open(np.stack([x, y], -1)), int)
        return drawing.mark_goal(np.array([drawing.WALL, drawing.FLOOR], np.uint8)[floor], x, y, goals, goal), x, y
