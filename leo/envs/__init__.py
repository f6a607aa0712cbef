"""Built-in tasks, adapters for other libraries, and the interfaces for custom environments."""

from leo.envs.adapters import Brax, Gymnax, XMiniGrid
from leo.envs.checker import check
from leo.envs.env import Env, Task
from leo.envs.gridworld import Gridworld
from leo.envs.gymnasium import from_gymnasium
from leo.envs.point_maze import LongMaze, PointMaze
from leo.envs.random_maze import RandomMaze
from leo.envs.registry import NAMES, make, require_task, resolve_env_name
from leo.envs.task_reward import TASK_REWARD, with_task_reward
from leo.envs.vector import VectorEnv

__all__ = [
    "NAMES",
    "TASK_REWARD",
    "Brax",
    "Env",
    "Gridworld",
    "Gymnax",
    "LongMaze",
    "PointMaze",
    "RandomMaze",
    "Task",
    "VectorEnv",
    "XMiniGrid",
    "check",
    "from_gymnasium",
    "make",
    "require_task",
    "resolve_env_name",
    "with_task_reward",
]
