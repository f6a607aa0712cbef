"""Brax's ant in a U-shaped maze."""

from importlib import resources
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from leo.checks import import_extra
from leo.envs import drawing
from leo.envs.adapters import Brax
from leo.envs.env import Renderer, Task
from leo.envs.serpentine import SerpentineLayout

_LAYOUT = SerpentineLayout(lanes=2, unit=4)
# Planes and a capsule, since a sphere's contacts with a box cost several times as much. Only the torso collides.
_WALLS = """
<geom conaffinity="2" type="plane" size="9 9 1" pos="0 6 0" zaxis="1 0 0"/>
<geom conaffinity="2" type="plane" size="9 9 1" pos="12 6 0" zaxis="-1 0 0"/>
<geom conaffinity="2" type="plane" size="9 9 1" pos="6 0 0" zaxis="0 1 0"/>
<geom conaffinity="2" type="plane" size="9 9 1" pos="6 12 0" zaxis="0 -1 0"/>
<geom conaffinity="2" type="capsule" size="2" fromto="-2 6 0.7 6 6 0.7"/>
"""


class AntMaze(Brax):
    """Brax's `ant` on its spring backend, in a corridor of width 4. It starts at random, and terminates if it falls."""

    kind = "ant-maze"

    def __init__(self) -> None:
        envs, mjcf = (import_extra(name, "brax") for name in ("brax.envs", "brax.io.mjcf"))
        ant = envs.get_environment("ant", backend="spring", exclude_current_positions_from_observation=False)
        model = (resources.files("brax") / "envs/assets/ant.xml").read_text()
        model = model.replace("<worldbody>", f"<worldbody>{_WALLS}").replace('"torso_geom"', '"torso_geom" contype="2"')
        ant.sys = mjcf.loads(model).tree_replace({"opt.timestep": ant.sys.opt.timestep})
        super().__init__(ant, episode_steps=500)

    def reset(self, key: PRNGKeyArray) -> dict[str, Any]:
        pose_key, position_key = jax.random.split(key)
        state = super().reset(pose_key)
        body = state["state"].pipeline_state
        body = self.env.pipeline_init(body.q.at[:2].set(_LAYOUT.sample_position(0.25, position_key)), body.qd)
        return state | {"state": state["state"].replace(pipeline_state=body, obs=jnp.concatenate([body.q, body.qd]))}

    def observe(self, state: dict[str, Any]) -> dict[str, Array]:
        return {"position": 2 * position(state) / _LAYOUT.side - 1, "body": state["state"].obs[2:]}

    def task(self) -> Task:
        """The maze with a goal `torso/I_J` for each of its 112 cells of side 1. A point is reached within 1.5."""
        return Task(self, _LAYOUT.make_goals("torso", position, cells=4, tolerance=1.5))

    def painter(self, goal: str | None = None) -> Renderer:
        background, x, y = _LAYOUT.render_background(self.task().goals, goal)

        def render(state: dict[str, Any]) -> np.ndarray:
            image, links = background, np.asarray(state["state"].pipeline_state.x.pos[:, :2])
            for hip, knee in links[1:].reshape(4, 2, 2):
                for centre in np.linspace(hip, 3 * knee - 2 * hip, 8):
                    image = drawing.draw_disc(image, x, y, centre, 0.08, drawing.AGENT)
            return drawing.draw_disc(image, x, y, links[0], 0.25, drawing.AGENT)

        return render


def position(state: dict[str, Any]) -> Array:
    """The x and y of the torso."""
    return state["state"].obs[:2]
