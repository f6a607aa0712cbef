"""Plots of runs. Each returns a Matplotlib figure. Bands and bars are 95% bootstrap intervals across seeds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from leo.checks import UsageError, resolve_name, typed
from leo.goals.goal_set import family, match
from leo.pictures.style import COLOURS, create_figure
from leo.trained.metrics import RunMetrics, compute_interval, get_shared_goals, load_run_metrics, resample_means

Runs = Sequence[str | Path]
_AXES = {"steps": ("step", "Environment steps"), "time": ("training_seconds", "Training time (s)")}
_TITLES = {"eval": "Evaluation success", "live": "Live success"}


@typed
def curves(
    runs: Runs,
    labels: Sequence[str] = (),
    x: str = "steps",
    metric: str | None = None,
    goal: str | None = None,
    policies: bool = False,
) -> Any:
    """Plot learning curves: evaluation success if every run has several evaluations, and otherwise live success.

    Args:
        runs: Directories of runs or sweeps.
        labels: One for each run. Runs with the same label are pooled as seeds.
        x: The horizontal axis: `steps` or `time`.
        metric: Plot this metric of `metrics.jsonl` instead of success.
        goal: Average only over the goals that match this name or pattern.
        policies: Plot every policy of an agent, not only its default.
    """
    from matplotlib.ticker import EngFormatter

    results, (x_name, x_title) = load_run_metrics(runs, labels), _AXES[resolve_name("x axis", x, _AXES)]
    measure = _select_measure(results, min_evaluations=2)
    name = metric or (f"{measure}_success" if goal is None else f"{measure}_per_goal")
    with create_figure(7.2, 3.8) as fig:
        axes, lines = fig.subplots(), []
        for result in results:
            first = resolve_name("metric", name, result.names) if metric else name
            others = [key for key in result.names if policies and key.startswith(f"{first}/")]
            for key in [first, *others]:
                y = result.get_series(key)
                if y.ndim == 3:
                    y = y[..., match(result.goals, goal or "*")].mean(axis=-1)
                xs, colour = result.get_series(x_name, having=key).mean(axis=0), COLOURS[len(lines) % len(COLOURS)]
                style = {"marker": "o" if len(xs) < 3 else "", "linestyle": "-" if len(lines) < len(COLOURS) else "--"}
                label = result.label + key.removeprefix(first).replace("/", ": ")
                lines.append((axes.plot(xs, y.mean(axis=0), color=colour, **style)[0], label))
                axes.fill_between(xs, *_bootstrap(y), color=colour, alpha=0.18, linewidth=0)
        axes.set(xlabel=x_title, ylabel=metric or _TITLES[measure] + (f" on {goal}" if goal else ""))
        axes.set_xlim(left=0)
        if metric is None:
            axes.set_ylim(bottom=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid()
        fig.legend(*zip(*lines, strict=True), loc="outside right center")
    return fig


@typed
def families(runs: Runs, labels: Sequence[str] = ()) -> Any:
    """Plot the last success rate of each of `runs` on each family of goals. `labels` is as in `curves`."""
    results = load_run_metrics(runs, labels)
    goals, measure = get_shared_goals(results), _select_measure(results)
    names = np.array([family(goal) for goal in goals])
    order = list(dict.fromkeys(names.tolist()))
    with create_figure(7.2, 1.2 + len(order) * (0.15 + 0.14 * len(results))) as fig:
        axes, bars, height = fig.subplots(), [], 0.8 / len(results)
        for i, result in enumerate(results):
            last = result.get_series(f"{measure}_per_goal")[:, -1]
            means = np.stack([last[:, names == name].mean(axis=1) for name in order], axis=1)
            positions, mean = np.arange(len(order)) - 0.4 + (i + 0.5) * height, means.mean(axis=0)
            error = np.abs(_bootstrap(means) - mean) if len(means) > 1 else None
            bars.append(
                axes.barh(positions, mean, height, xerr=error, color=COLOURS[i % len(COLOURS)], ecolor="#444444")
            )
        axes.set_yticks(range(len(order)), [f"{name} ({(names == name).sum()})" for name in order])
        axes.set(xlabel=_TITLES[measure], ylim=(len(order) - 0.5, -0.5))
        axes.grid(axis="x")
        fig.legend(bars, [result.label for result in results], loc="outside right center")
    return fig


@typed
def per_goal(runs: Runs, labels: Sequence[str] = (), goal: str | None = None) -> Any:
    """Plot the last success rate of each of `runs` on the goals that match `goal`. `labels` is as in `curves`."""
    results = load_run_metrics(runs, labels)
    goals, measure = get_shared_goals(results), _select_measure(results)
    selected = np.array(match(goals, goal or "*"))
    success = np.stack([result.get_series(f"{measure}_per_goal")[:, -1].mean(axis=0) for result in results], axis=1)
    panels = np.array_split(selected, min(-(-len(selected) // 48), 6))
    with create_figure(1 + 3.6 * len(panels), 1.3 + 0.15 * len(panels[0])) as fig:
        for axes, panel in zip(fig.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            for i in range(len(results)):
                axes.scatter(
                    success[panel, i], range(len(panel)), s=16, c=COLOURS[i % len(COLOURS)], marker="osD^vP<>"[i % 8]
                )
            axes.set_yticks(range(len(panel)), [goals[i] for i in panel], fontsize=7)
            axes.set(xlim=(-0.05, 1.05), ylim=(len(panels[0]) - 0.5, -0.5), xlabel=_TITLES[measure])
            axes.grid()
        fig.legend(fig.axes[0].collections, [result.label for result in results], loc="outside upper center", ncols=4)
    return fig


@typed
def timeline(run: str | Path, goal: str | None = None) -> Any:
    """Plot the evaluation success over `run` of each goal that matches `goal`, in the order they were learned."""
    from matplotlib.ticker import EngFormatter

    result = load_run_metrics([run])[0]
    selected = np.array(match(result.goals, goal or "*"))
    success, steps = (
        result.get_series("eval_per_goal").mean(axis=0)[:, selected].T,
        result.get_series("step", "eval_per_goal")[0],
    )
    order = [i for i in np.argsort(-success.sum(axis=1), kind="stable") if success[i].any()]
    if not order:
        raise UsageError(f"{result.label} has no evaluation success on any of these goals.")
    panels = np.array_split(np.array(order), -(-len(order) // 40))
    with create_figure(1 + 3.8 * len(panels), 1.3 + 0.14 * len(panels[0])) as fig:
        for axes, panel in zip(fig.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            axes.pcolormesh([0, *steps], np.arange(len(panel) + 1) - 0.5, success[panel], vmin=0, vmax=1, cmap="YlGnBu")
            axes.set_yticks(range(len(panel)), [result.goals[i] for i in selected[panel]], fontsize=7)
            axes.set(xlabel=_AXES["steps"][1], ylim=(len(panels[0]) - 0.5, -0.5))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        fig.colorbar(fig.axes[0].collections[0], ax=fig.axes, label=_TITLES["eval"], shrink=0.6)
    return fig


def _select_measure(results: list[RunMetrics], min_evaluations: int = 1) -> str:
    counts = (sum("eval_success" in record for record in result.records[0]) for result in results)
    return "eval" if min(counts) >= min_evaluations else "live"


def _bootstrap(values: np.ndarray) -> np.ndarray:
    return compute_interval(resample_means(values, np.random.default_rng(0)))
