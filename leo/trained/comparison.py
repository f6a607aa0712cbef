"""Compares the last evaluations of runs, with bootstrap confidence intervals."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from leo.checks import UsageError, typed
from leo.goals.goal_set import match
from leo.trained.metrics import (
    RESAMPLE_COUNT,
    RunMetrics,
    compute_interval,
    get_shared_goals,
    load_run_metrics,
    resample_means,
)

ALL_GOALS = "(mean)"
_MIN_RELIABLE_SEEDS = 10


@typed
def compare_runs(*runs: str | Path, labels: Sequence[str] = (), goals: str | Sequence[str] = "*") -> Any:
    """Compare the success rates that runs logged in their last evaluation. The first run is the baseline.

    Intervals are 95% percentile bootstrap intervals over seeds. A run with one seed gets an interval over its
    evaluation episodes instead, which does not cover the variation between training seeds.

    Args:
        runs: Directories of runs or sweeps.
        labels: One for each run, by default its directory's name. Runs with the same label are pooled as seeds.
        goals: Names or patterns of the goals to compare.

    Returns:
        A pandas DataFrame with a row for each goal and run. The goal `"(mean)"` comes first, and the others follow in
        descending order of their largest absolute difference. The columns are `goal`, `run`, `step`, `seed_count`,
        `mean`, `low`, `high`, `difference` (this run minus the baseline), `difference_low`, `difference_high` and
        `interval_covers`. `attrs["notes"]` lists the limitations of this comparison.
    """
    import pandas

    metrics = load_run_metrics(runs, labels)
    if len(metrics) < 2:
        raise UsageError(
            f"A comparison needs at least two runs with different labels, but got only {metrics[0].label}."
        )
    names = get_shared_goals(metrics)
    if not (selected := match(names, *([goals] if isinstance(goals, str) else goals))):
        raise UsageError("goals must be one or more names or patterns, but is empty.")
    rng = np.random.default_rng(0)
    success = [run.get_series("eval_per_goal")[:, -1, selected] for run in metrics]
    means = [_prepend_mean(x.mean(axis=0)) for x in success]
    samples = [_prepend_mean(_resample(x, run.eval_episodes, rng)) for x, run in zip(success, metrics, strict=True)]
    steps = [int(run.get_series("step", having="eval_per_goal")[0, -1]) for run in metrics]
    tables = []
    for i, run in enumerate(metrics):
        low, high = compute_interval(samples[i]).clip(0, 1)
        difference = np.stack([means[i] - means[0], *compute_interval(samples[i] - samples[0]).clip(-1, 1)])
        table = {"goal": [ALL_GOALS, *(names[goal] for goal in selected)], "run": run.label, "step": steps[i]}
        table |= {"seed_count": len(run.records), "mean": means[i], "low": low, "high": high}
        table |= zip(["difference", "difference_low", "difference_high"], np.where(i, difference, np.nan), strict=True)
        table["interval_covers"] = "seeds" if len(run.records) > 1 else "episodes, not seeds"
        tables.append(pandas.DataFrame(table))
    largest_difference = np.abs(np.array(means) - means[0]).max(axis=0)[1:]
    order = [0, *(1 + np.argsort(-largest_difference, kind="stable"))]
    comparison = pandas.concat(tables).loc[order].reset_index(drop=True)
    comparison.attrs["notes"] = _list_limitations(metrics, steps)
    return comparison


def _resample(
    success: Float[np.ndarray, "seeds goals"], episodes: int, rng: np.random.Generator
) -> Float[np.ndarray, "samples goals"]:
    if len(success) > 1:
        return resample_means(success, rng)
    # Resampling four successes gives an interval of zero width. The spread of the Jeffreys posterior does not.
    alpha, beta = success[0] * episodes + 0.5, (1 - success[0]) * episodes + 0.5
    return success[0] + rng.beta(alpha, beta, (RESAMPLE_COUNT, len(alpha))) - alpha / (alpha + beta)


def _prepend_mean(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values.mean(axis=-1, keepdims=True), values], axis=-1)


def _list_limitations(metrics: Sequence[RunMetrics], steps: Sequence[int]) -> list[str]:
    notes = []
    if single_seed := [run.label for run in metrics if len(run.records) == 1]:
        notes.append(
            f"One seed in {', '.join(single_seed)}: the interval covers the sampling of evaluation episodes, but not "
            "the variation between training seeds. It cannot show that one method is better. Train with --seeds 5."
        )
    if few_seeds := [run.label for run in metrics if 1 < len(run.records) < _MIN_RELIABLE_SEEDS]:
        notes.append(
            f"Fewer than {_MIN_RELIABLE_SEEDS} seeds in {', '.join(few_seeds)}: a bootstrap interval then covers the "
            "true mean less often than 95%. For normal scores it is 50% with two seeds and 75% with three."
        )
    if len(set(steps)) > 1:
        notes.append(f"The runs were evaluated at different steps: {', '.join(f'{step:,}' for step in steps)}.")
    return notes
