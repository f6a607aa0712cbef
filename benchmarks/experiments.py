"""Runs an experiment of docs/results.md: trains its arms, prints their scores and draws its plots.

Runs resume, and finished ones are kept, so arms can be trained apart with --arms and then plotted together.
"""

from pathlib import Path

import numpy as np
import tyro
from designs import EXPERIMENTS, Arm, Overrides

import leo
from leo import pictures
from leo.checks import resolve_name
from leo.settings.options import merge
from leo.trained.evaluation import average_by_family
from leo.trained.metrics import RunMetrics, load_run_metrics


def main(name: str, /, arms: tuple[str, ...] = (), runs: Path = Path("runs"), images: Path = Path("docs/img")) -> None:
    """Run an experiment.

    Args:
        name: One of those in designs.py.
        arms: Train only these arms, and draw nothing.
        runs: Where to keep the runs.
        images: Where to write the plots.
    """
    name = resolve_name("experiment", name, EXPERIMENTS)
    experiment, directories = EXPERIMENTS[name], []
    for label in [resolve_name("arm", label, experiment.arms) for label in arms or experiment.arms]:
        arm = experiment.arms[label]
        settings = experiment.shared | arm.settings | ({"init": runs / name / arm.after} if arm.after else {})
        best = _find_best_trial(arm, settings, runs / name / "tuning" / label)
        directories.append(runs / name / label)
        leo.train(arm.recipe, **merge(settings, best), out=directories[-1])
        _print_scores(load_run_metrics(directories[-1:])[0])
    if not arms:
        for suffix, plot in experiment.plots.items():
            pictures.save(plot(directories), images / f"{name}{suffix}.png")


def _find_best_trial(arm: Arm, settings: Overrides, runs: Path) -> Overrides:
    """The trial with the most success over its whole run."""

    def score(trial: Overrides) -> float:
        out = runs / "-".join(f"{name}={value}" for name, value in trial.items() if name != "teacher")
        leo.train(arm.recipe, **merge(settings, trial, {"seed": 0, "seeds": 1}), out=out)
        success = load_run_metrics([out])[0].get_series("eval_success").mean()
        print(f"  {trial}: {success:.3f}", flush=True)
        return success

    return max(arm.trials, key=score, default={})


def _print_scores(result: RunMetrics) -> None:
    success, seconds = (result.get_series(key, having="eval_success") for key in ("eval_success", "training_seconds"))
    last = average_by_family(
        dict(zip(result.goals, result.get_series("eval_per_goal")[:, -1].mean(axis=0), strict=True))
    )
    families = ", ".join(f"{family} {x:.2f}" for family, x in last.items())
    print(
        f"{result.label}: {success[:, -1].mean():.3f} (seeds {np.round(success[:, -1], 3)}; {families}) after "
        f"{seconds[0, -1] / len(success):.0f} s a seed; curve {np.round(success.mean(axis=0), 2)}",
        flush=True,
    )


if __name__ == "__main__":
    tyro.cli(main)
