"""Learns from regenerated data of OGBench's point mazes, and scores its five tasks.

It needs the extras `gymnasium` and `brax`, for MuJoCo, and `pip install --no-deps ogbench`.
"""

import functools
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import tyro

import leo
from leo.envs.gymnasium import Gymnasium

EPISODE_STEPS, NOISE, TRIALS = 1001, 0.5, 10  # of OGBench's `navigate` data; episodes for each task


def main(
    maze: str = "medium", episodes: int = 1000, steps: float = 1e6, seed: int = 0, runs: Path = Path("runs")
) -> None:
    """Print the success on each task.

    Args:
        maze: medium or large.
        episodes: Of data.
        steps: Transitions to learn from.
        seed: For learning.
        runs: Where the data and the run go.
    """
    make_env = functools.partial(gymnasium.make, f"ogbench:pointmaze-{maze}-v0")
    simulator: Any = make_env(terminate_at_goal=False).unwrapped
    if not (data := runs / f"pointmaze-{maze}-{episodes}.npz").exists():
        runs.mkdir(parents=True, exist_ok=True)
        np.savez(data, **_collect_navigate_data(simulator, episodes))
    walls, low, high = simulator.maze_map, (-2, -2), simulator.ij_to_xy(np.array(simulator.maze_map.shape) - 1.5)
    cells = [4 * (side - 2) for side in walls.shape[::-1]]
    goals = leo.goals.grid(
        "at", lambda xy: xy, low, high, cells, 1.0, keep=lambda xy: not walls[simulator.xy_to_ij(xy)]
    )
    task, out = leo.envs.from_gymnasium(make_env, goals), runs / f"pointmaze-{maze}-seed{seed}"
    agent = leo.train(
        "leo_metric", task, data=data, steps=steps, siren_frequency=4, seed=seed, eval_episodes=0, out=out
    )
    env = make_env()
    success = [np.mean([_is_solved(agent, env, task_id) for _ in range(TRIALS)]) for task_id in range(1, 6)]
    print(f"{maze}: {np.mean(success):.2f}; by task {np.round(success, 2)}")


def _collect_navigate_data(simulator: Any, episodes: int) -> dict[str, Any]:
    """A noisy expert that heads for one goal after another, each near the middle of a square that is no corridor."""
    random, walls = np.random.default_rng(0), simulator.maze_map
    np.random.seed(0)  # OGBench shifts starts and goals by this generator
    free = [tuple(cell) for cell in np.argwhere(walls == 0)]
    ends = [(i, j) for i, j in free if not walls[i - 1, j] == walls[i + 1, j] != walls[i, j - 1] == walls[i, j + 1]]

    @functools.cache
    def waypoint(cell: tuple, goal: tuple) -> np.ndarray:
        return simulator.get_oracle_subgoal(simulator.ij_to_xy(cell), simulator.ij_to_xy(goal))[0]

    def sample_cell(cells: list[tuple]) -> tuple:
        return cells[random.integers(len(cells))]

    observations, actions = np.zeros((2, episodes, EPISODE_STEPS, 2), np.float32)
    for episode in range(episodes):
        goal = sample_cell(ends)
        xy, _ = simulator.reset(options={"task_info": {"init_ij": sample_cell(free), "goal_ij": goal}})
        for time in range(EPISODE_STEPS):
            direction = waypoint(simulator.xy_to_ij(xy), goal) - xy
            action = np.clip(direction / (np.linalg.norm(direction) + 1e-6) + random.normal(0, NOISE, 2), -1, 1)
            observations[episode, time], actions[episode, time] = xy, action
            xy, *_, info = simulator.step(action)
            if info["success"]:
                simulator.set_goal(goal := sample_cell(ends))
    terminals = np.tile(np.arange(EPISODE_STEPS) == EPISODE_STEPS - 1, episodes)
    return {"observations": observations.reshape(-1, 2), "actions": actions.reshape(-1, 2), "terminals": terminals}


def _is_solved(agent: Any, env: Any, task_id: int) -> bool:
    adapter: Gymnasium = agent.task.env
    obs, info = env.reset(options={"task_id": task_id})
    point = info["goal"].tolist()
    while True:
        obs, _, terminated, truncated, info = env.step(
            adapter.to_gymnasium(agent.act(adapter.from_gymnasium(obs), point))
        )
        if terminated or truncated:
            return bool(info["success"])


if __name__ == "__main__":
    tyro.cli(main)
