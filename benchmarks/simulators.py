"""Tasks on Gymnasium's environments. The last two need `pip install minigrid gymnasium-robotics`."""

from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from leo.envs import Task, from_gymnasium
from leo.goals import each_value, grid


def lake() -> Task:
    """FrozenLake 8×8, not slippery, with a goal for each cell."""
    make_env = partial(gymnasium.make, "FrozenLake8x8-v1", is_slippery=False)
    return from_gymnasium(make_env, each_value("cell", lambda obs: obs, range(64)))


def taxi() -> Task:
    """Taxi, with a goal for each cell, for the passenger's being aboard, and for their delivery."""
    goals = each_value("cell", lambda obs: obs // 20, range(25))
    goals += each_value("passenger", lambda obs: obs // 4 % 5, {"aboard": 4})
    goals += each_value("passenger", lambda obs: obs // 4 % 5 - obs % 4, {"delivered": 0})
    return from_gymnasium(partial(gymnasium.make, "Taxi-v4"), goals)


def door_key() -> Task:
    """MiniGrid's DoorKey 6×6 in full view, with goals for the open door and for each column and row."""

    def make_env() -> Any:
        env = gymnasium.make("minigrid:MiniGrid-DoorKey-6x6-v0")
        simulator: Any = env.unwrapped

        def observe(_: Any) -> dict[str, Any]:
            cells = simulator.grid.encode()[1:-1, 1:-1].astype(int)
            pose = np.array([*np.subtract(simulator.agent_pos, 1), simulator.agent_dir])
            return {"things": cells[..., 0].ravel(), "door": cells[..., 2].max(), "pose": pose}

        parts = {
            "things": spaces.MultiDiscrete([11] * 16),
            "door": spaces.Discrete(3),
            "pose": spaces.MultiDiscrete([4] * 3),
        }
        return wrappers.TransformObservation(env, observe, spaces.Dict(parts))

    goals = each_value("door", lambda obs: obs["door"], {"open": 0})
    goals += each_value("column", lambda obs: obs["pose"][0], range(4))
    return from_gymnasium(make_env, goals + each_value("row", lambda obs: obs["pose"][1], range(4)))


def point_maze() -> Task:
    """Gymnasium-Robotics' U-maze, with 28 cells that stand for its floor."""

    def make_env() -> Any:
        return wrappers.FilterObservation(gymnasium.make("gymnasium_robotics:PointMaze_UMaze-v3"), ["observation"])

    def on_floor(centre: np.ndarray) -> bool:
        return centre[0] > 0.5 or abs(centre[1]) > 0.5

    goals = grid("at", lambda obs: obs["observation"][:2], (-1.5, -1.5), (1.5, 1.5), 6, 0.45, keep=on_floor)
    return from_gymnasium(make_env, goals)
