"""Brax's two-jointed arm, with a goal for each cell that its fingertip can reach."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from leo.checks import import_extra
from leo.envs import drawing
from leo.envs.adapters import Brax
from leo.envs.env import Renderer, Task
from leo.goals import grid

_REACH, _FOREARM, _CELLS, _TOLERANCE = 0.21, 0.11, 12, 0.05


class Reacher(Brax):
    """Brax's `reacher` on its spring backend. The observation omits Brax's target, which its own reward measures."""

    kind = "reacher"

    def __init__(self) -> None:
        super().__init__(import_extra("brax.envs", "brax").get_environment("reacher", backend="spring"), 100)

    def observe(self, state: dict[str, Any]) -> dict[str, Array]:
        obs = state["state"].obs
        return {"angles": obs[:4], "velocity": obs[6:8], "fingertip": fingertip(state) / _REACH}

    def task(self) -> Task:
        """The arm with a goal `fingertip/I_J` for each cell of side 0.035 in reach. A point is reached within 0.05."""
        bounds = (-_REACH, -_REACH), (_REACH, _REACH)
        goals = grid("fingertip", fingertip, *bounds, _CELLS, _TOLERANCE, lambda x: np.linalg.norm(x) < _REACH - 0.01)
        return Task(self, goals)

    def painter(self, goal: str | None = None) -> Renderer:
        x, y = drawing.make_pixel_grid(-0.25, 0.25)
        background = drawing.mark_goal(np.full((*x.shape, 3), drawing.FLOOR, np.uint8), x, y, self.task().goals, goal)

        def render(state: dict[str, Any]) -> np.ndarray:
            image, tip = background, np.asarray(fingertip(state))
            elbow = np.asarray(state["state"].pipeline_state.x.pos[1, :2])
            for centre in [*np.linspace(0, elbow, 20), *np.linspace(elbow, tip, 20)]:
                image = drawing.draw_disc(image, x, y, centre, 0.007, drawing.WALL)
            return drawing.draw_disc(image, x, y, tip, 0.012, drawing.AGENT)

        return render


def fingertip(state: dict[str, Any]) -> Array:
    """The x and y of the fingertip."""
    forearm = state["state"].pipeline_state.x.take(1)
    return forearm.do(type(forearm).create(pos=jnp.array([_FOREARM, 0, 0]))).pos[:2]
