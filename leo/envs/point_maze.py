"""A point mass in a winding corridor, with continuous actions."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Integer, PRNGKeyArray

from leo.checks import typed
from leo.envs import drawing
from leo.envs.env import Env, Renderer, Task
from leo.envs.serpentine import SerpentineLayout

_DRAG, _THRUST = 0.25, 0.05  # the top speed is 0.2 a step on each axis


class PointState(NamedTuple):
    """The point's position and velocity, and the step count of the episode."""

    position: Float[Array, " 2"]
    velocity: Float[Array, " 2"]
    time: Integer[Array, ""]


class PointMaze(Env):
    """A U-shaped corridor of width 1, in [0, 3]². An action is a force. Episodes start at a random position, at rest.

    It has a goal `point/I_J` for each of its 112 cells of side 0.25. A point is reached within 0.4.
    """

    num_actions = 2
    continuous = True
    kind = "point-maze"
    episode_steps: int
    floor, cells, tolerance, episode_steps = SerpentineLayout(lanes=2), 4, 0.4, 100  # pyright: ignore[reportIncompatibleVariableOverride]

    @typed
    def reset(self, key: PRNGKeyArray) -> PointState:
        return PointState(self.floor.sample_position(0.01, key), jnp.zeros(2), jnp.zeros((), int))

    @typed
    def step(
        self, state: PointState, action: Float[ArrayLike, " 2"], key: PRNGKeyArray
    ) -> tuple[PointState, Array, Array]:
        position, velocity = state.position, (1 - _DRAG) * state.velocity + _THRUST * jnp.clip(action, -1, 1)
        for axis in range(2):  # a wall stops the motion into it, and not the motion along it
            moved = position.at[axis].add(velocity[axis])
            free = self.floor.is_open(moved)
            position, velocity = jnp.where(free, moved, position), jnp.where(free, velocity, velocity.at[axis].set(0))
        return PointState(position, velocity, state.time + 1), jnp.array(False), state.time + 1 >= self.episode_steps

    @typed
    def observe(self, state: PointState) -> dict[str, Array]:
        return {"position": 2 * state.position / self.floor.side - 1, "velocity": state.velocity * _DRAG / _THRUST}

    def task(self) -> Task:
        """The maze with a goal for each cell."""
        return Task(self, self.floor.make_goals("point", lambda state: state.position, self.cells, self.tolerance))

    def painter(self, goal: str | None = None) -> Renderer:
        background, x, y = self.floor.render_background(self.task().goals, goal)
        return lambda state: drawing.draw_disc(background, x, y, state.position, 0.03 * self.floor.side, drawing.AGENT)


class LongMaze(PointMaze):
    """The same point in a corridor of five lanes, whose ends are over 200 steps apart.

    It has a goal for each of its 196 cells of side 0.5. A point is reached within 0.75.
    """

    kind = "long-maze"
    floor, cells, tolerance, episode_steps = SerpentineLayout(lanes=5), 2, 0.75, 400
