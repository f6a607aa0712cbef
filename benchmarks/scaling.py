"""Time and memory against the number of goals, on mazes without walls, with one network size for all methods."""

from pathlib import Path

import timing
import tyro

import leo
from leo.pictures import style
from leo.settings import make_task

SHARED = {"width": 256, "layers": 2, "td_lambda": 0, "epochs": 1}


def main(out: Path = Path("docs/img/scaling.png"), seconds: float = 2, continuous: bool = False) -> None:
    """Time each method, print the figures and plot them.

    Args:
        out: The plot.
        seconds: How long to time each point.
        continuous: Time the continuous recipes on ever finer grids over point-maze instead.
    """
    with style.create_figure(8, 3.2) as figure:
        panels = figure.subplots(1, 2)
        for name, colour in zip(
            ["leo_metric", "leo_td3", "td3_her"] if continuous else ["leo_pqn", "pqn", "pqn_all_goals"],
            style.COLOURS,
            strict=False,
        ):
            recipe, points = leo.run.find_recipe(name), []
            for side in (8, 16, 32, 64, 128):
                task, settings = _make_case(recipe, side)
                speed = timing.time_training(recipe, task, settings, seconds)
                points.append((len(task.goals), speed.steps_per_second, 1e3 * speed.temporary_gb))
                print("{}: {:,} goals, {:,.0f} steps/s, {:,.1f} MB temporary".format(name, *points[-1]))
            goals, *columns = zip(*points, strict=True)
            for axes, column in zip(panels, columns, strict=True):
                axes.loglog(goals, column, "o-", color=colour, label=name, markersize=4)
                axes.set_xticks(goals, [f"{n:,}" for n in goals])
        for axes, title in zip(panels, ["Steps per second", "Temporary memory (MB)"], strict=True):
            axes.set(xlabel="Goals", ylabel=title)
            axes.yaxis.set_major_formatter("{x:,.0f}")
            axes.minorticks_off()
            axes.grid()
        panels[1].legend()
    style.save(figure, out)


def _make_case(recipe: leo.Recipe, side: int) -> tuple[leo.envs.Task, leo.Settings]:
    if recipe.continuous:
        goals = leo.goals.grid("point", lambda state: state.position, (0, 0), (3, 3), side)
        return leo.envs.Task(leo.envs.PointMaze(), goals), recipe.configure(replay_size=8192, replay_sequences=32)
    sizes = {"num_envs": 64, "rollout_length": 16, "minibatch_size": 256}
    if recipe.name == "pqn_all_goals":
        # It has a sample for each goal. Its minibatch grows with them, so that its gradient steps stay equal in number.
        sizes = {"num_envs": 2, "rollout_length": 2, "minibatch_size": 4 * side**2}
    settings = recipe.configure(maze_size=side, maze_density=0, **SHARED, **sizes)
    return make_task(settings), settings


if __name__ == "__main__":
    tyro.cli(main)
