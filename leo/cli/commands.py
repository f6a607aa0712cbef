"""The commands other than `train` and `resume`. Their docstrings are their help."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

from leo import envs, pictures, trained
from leo.checks import UsageError, resolve_name
from leo.cli.reports import compare, evaluate

# The flags that apply to each kind of plot.
_PLOT_FLAGS = {
    "curves": {"x", "goal", "metric", "policies", "labels"},
    "families": {"labels"},
    "goals": {"goal", "labels"},
    "timeline": {"goal"},
    "values": {"goal", "env", "recipe"},
    "graph": {"goal", "env", "recipe"},
}


def list_goals(env: str, /, goals: tuple[str, ...] = ()) -> None:
    """List an environment's goals, with their indices.

    Args:
        env: Its name, or module:function.
        goals: List only the goals that match these patterns.
    """
    with contextlib.redirect_stdout(sys.stderr):  # some environments print
        goal_set = envs.make(env).goals
    for index in goal_set.matching(*goals or "*"):
        name = goal_set.names[index]
        print(f"{index} {name}{' (impossible)' if name in goal_set.impossible else ''}")


def plot(
    runs: list[Path],
    /,
    out: Path,
    kind: str = "curves",
    x: str = "steps",
    goal: str | None = None,
    metric: str | None = None,
    policies: bool = False,
    labels: tuple[str, ...] = (),
    env: str | None = None,
    recipe: str | None = None,
) -> None:
    """Plot the metrics of runs, or the values of an agent.

    Args:
        runs: Directories of runs or sweeps.
        out: The file to write, such as plot.png, plot.pdf or plot.svg.
        kind: curves, families or goals. For one run also timeline, graph (which goals lead to which) or values (one
            Gridworld goal, next to the exact values).
        x: For curves: steps or time.
        goal: Use only the goals that match this name or pattern.
        metric: For curves: plot this metric of metrics.jsonl instead of success.
        policies: For curves: plot each of a Dual agent's policies.
        labels: One for each run. Runs with the same label are pooled as seeds.
        env: For graph and values: your own task, as module:function, if the run used one.
        recipe: For graph and values: your own recipe's file, if the run used one.
    """
    kind = resolve_name("kind of plot", kind, _PLOT_FLAGS)
    flags = {"x": x != "steps", "goal": goal, "metric": metric, "policies": policies, "labels": labels}
    for name, value in (flags | {"env": env, "recipe": recipe}).items():
        if value and name not in _PLOT_FLAGS[kind]:
            raise UsageError(f"--{name} has no effect on --kind {kind}.")
    if "labels" not in _PLOT_FLAGS[kind] and len(runs) != 1:
        raise UsageError(f"--kind {kind} takes one run, but got {len(runs)}.")
    if kind == "curves":
        figure = pictures.curves(runs, labels, x, metric, goal, policies)
    elif kind == "families":
        figure = pictures.families(runs, labels)
    elif kind == "goals":
        figure = pictures.per_goal(runs, labels, goal)
    elif kind == "timeline":
        figure = pictures.timeline(runs[0], goal)
    elif kind == "graph":
        graph = trained.compute_goal_graph(trained.load(runs[0], task=env, recipe=recipe), goal or "*")
        figure = pictures.plot_goal_graph(graph)
    elif goal is None:
        raise UsageError("--kind values needs a --goal.")
    else:
        figure = pictures.value_map(trained.load(runs[0], task=env, recipe=recipe), goal)
    pictures.save(figure, out)


def write_gif(
    path: Path,
    /,
    goal: list[str],
    out: Path,
    max_steps: int = 200,
    seed: int = 0,
    fps: float = 8,
    policy: str | None = None,
    env: str | None = None,
    recipe: str | None = None,
) -> None:
    """Render an episode in which a trained agent pursues goals.

    Args:
        path: A run's directory, or one agent's file.
        goal: One or more goals, pursued in order. A pattern or 'a|b' means any of several, and x,y is a point.
        out: The GIF to write.
        max_steps: The step limit of the episode.
        seed: The random seed of the episode.
        fps: Frames per second.
        policy: A Dual agent's leo, uvfa or (for PQN) both.
        env: Your own task, as module:function, if the run used one.
        recipe: Your own recipe's file, if the run used one.
    """
    agent = trained.load(path, task=env, recipe=recipe)
    reached_count = pictures.gif(agent, out, *goal, max_steps=max_steps, seed=seed, fps=fps, policy=policy)
    print(f"Wrote {out}. The agent reached {reached_count} of {len(goal)}.", file=sys.stderr)


def export(
    path: Path,
    /,
    out: Path,
    seed: int | None = None,
    policy: str | None = None,
    env: str | None = None,
    recipe: str | None = None,
) -> None:
    """Export a policy with jax.export, so that it runs without leo-rl or the task's code.

    Args:
        path: A run's directory, or one agent's file.
        out: The file to write. The goal names and input shapes go to OUT.json.
        seed: Which of the run's seeds to export. By default, the first.
        policy: A Dual agent's leo, uvfa or (for PQN) both.
        env: Your own task, as module:function, if the run used one.
        recipe: Your own recipe's file, if the run used one.
    """
    trained.load(path, seed, task=env, recipe=recipe).export(out, policy)
    print(f"Wrote {out} and {out}.json.", file=sys.stderr)


def play(env: str = "gridworld", goal: str | None = None, seed: int = 0) -> None:
    """Control an environment with the keyboard.

    Args:
        env: Its name, or module:function.
        goal: The goal to display. By default a random one, which is replaced when you achieve it.
        seed: The random seed of the episodes.
    """
    pictures.play(envs.make(env), goal, seed)


COMMANDS: dict[str, Callable[..., None]] = {
    "eval": evaluate,
    "compare": compare,
    "goals": list_goals,
    "plot": plot,
    "gif": write_gif,
    "export": export,
    "play": play,
}
