"""Times each analysis feature at a small size and at ten times that: `python benchmarks/analysis.py`.

The agents are untrained, so nearly every episode runs to its limit of 50 steps.
"""

import json
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

import leo
from leo.storage.files import VERSION
from leo.trained import GoalGraph, TrainedAgent, compare_runs, compute_goal_graph

Workload = Callable[[], Any]
KEY = jax.random.key(0)


class _RewardedGridworld(leo.envs.Gridworld):
    def compute_reward(self, state: Any, action: jax.Array, next_state: Any) -> jax.Array:
        return next_state.cell != state.cell


@cache
def _build_agent(goal_count: int) -> TrainedAgent:
    maze = _RewardedGridworld(size=15, density=0, episode_steps=50).task()
    task = leo.envs.Task(maze.env, maze.goals.select(*maze.goals.names[:goal_count]))
    recipe = leo.run.find_recipe("leo_pqn")
    settings = recipe.configure(task)
    return TrainedAgent(eqx.filter_jit(lambda: recipe.build(task, settings, KEY))(), task, recipe.name, settings, 0, 1)


def _evaluate(directory: Path, episodes: int) -> Workload:
    agent = _build_agent(20)
    return lambda: agent.evaluate(episodes // 20).to_dataframe()


def _write_failure_gif(directory: Path, steps: int) -> Workload:
    evaluation = _build_agent(20).evaluate(1, max_steps=steps, record_actions=True)
    failure = evaluation.find_failure()
    assert failure is not None
    return partial(leo.pictures.write_episode_gif, evaluation, directory / "failure.gif", *failure)


def _evaluate_return(directory: Path, episodes: int) -> Workload:
    return partial(_build_agent(20).evaluate_return, episodes, "cell/0_0")


def _compare_runs(directory: Path, seeds: int) -> Workload:
    rng, description = np.random.default_rng(0), {"version": VERSION, "recipe": "leo_pqn", "settings": {}}
    for name in "ab":
        (directory / name).mkdir(exist_ok=True)
        (directory / name / "run.json").write_text(json.dumps(description | {"goals": list(map(str, range(512)))}))
        records = ({"step": 1, "seed": seed, "eval_per_goal": rng.random(512).tolist()} for seed in range(seeds))
        (directory / name / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return partial(compare_runs, directory / "a", directory / "b")


def _compute_values(directory: Path, goal_count: int) -> Workload:
    agent = _build_agent(goal_count)
    return partial(agent.compute_values, agent.task.example_obs)


def _act_on_weights(directory: Path, goal_count: int) -> Workload:
    agent = _build_agent(goal_count)
    return partial(agent.act, agent.task.example_obs, {"*": 1}, KEY)


def _export(directory: Path, goal_count: int) -> Workload:
    return partial(_build_agent(goal_count).export, directory / "policy")


def _call_export(directory: Path, batch_size: int) -> Workload:
    _export(directory, 20)()
    policy = jax.jit(jax.export.deserialize(bytearray((directory / "policy").read_bytes())).call)
    arrays = json.loads((directory / "policy.json").read_text())["obs"]
    obs = {name: np.zeros((batch_size, *x["shape"]), x["dtype"]) for name, x in arrays.items()}
    return partial(policy, obs, np.zeros(batch_size, np.int32), {}, np.uint32(0))


def _compute_graph(directory: Path, goal_count: int) -> Workload:
    return partial(compute_goal_graph, _build_agent(goal_count))


def _plot_graph(directory: Path, goal_count: int) -> Workload:
    names = [f"goal{i}" for i in range(goal_count)]
    parents = {name: names[(i - 1) // 3] if i else None for i, name in enumerate(names)}
    graph = GoalGraph(parents, dict.fromkeys(names, 9.0), dict.fromkeys(names, 1.0), ())
    return lambda: leo.pictures.save(leo.pictures.plot_goal_graph(graph), directory / "graph.png")


FEATURES = [
    ("`evaluate().to_dataframe()`", _evaluate, 400, "episodes"),
    ("GIF of a failure", _write_failure_gif, 5, "steps"),
    ("`evaluate_return`", _evaluate_return, 64, "episodes"),
    ("`compare_runs` on 512 goals", _compare_runs, 3, "seeds"),
    ("`compute_values`", _compute_values, 20, "goals"),
    ("`act` on weights", _act_on_weights, 20, "goals"),
    ("`export`", _export, 20, "goals"),
    ("an exported policy's `call`", _call_export, 64, "observations"),
    ("`compute_goal_graph`", _compute_graph, 20, "goals"),
    ("`plot_goal_graph`", _plot_graph, 20, "goals"),
]


def _measure_seconds(workload: Workload) -> float:
    start = time.perf_counter()
    jax.block_until_ready(workload())
    return time.perf_counter() - start


def main() -> None:
    """Print a Markdown table. The first call includes compilation, and a later call is the faster of two."""
    print("| Feature | Size | First call (s) | Later call (ms) |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for name, make_workload, small_size, unit in FEATURES:
            for size in (small_size, 10 * small_size):
                workload = make_workload(Path(directory), size)
                first, *later = (_measure_seconds(workload) for _ in range(3))
                print(f"| {name} | {size:,} {unit} | {first:.2f} | {1000 * min(later):.1f} |", flush=True)


if __name__ == "__main__":
    main()
