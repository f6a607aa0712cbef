"""Loads the logged metrics of runs, grouped by label, for plots and comparisons."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float

from leo.checks import UsageError
from leo.storage.directory import LogRecord, RunDirectory, get_scored_goals

RESAMPLE_COUNT = 2000


@dataclass(frozen=True)
class RunMetrics:
    """The log records of the seeds that share a label.

    Attributes:
        label: The name to display.
        goals: The goals that per-goal metrics refer to. Auxiliary goals have no such metrics.
        records: The log records of each seed.
        eval_episodes: The number of evaluation episodes for each goal, in the first seed.
    """

    label: str
    goals: list[str]
    records: list[list[LogRecord]]
    eval_episodes: int

    @property
    def names(self) -> list[str]:
        """The names of all logged metrics."""
        return list(dict.fromkeys(name for records in self.records for record in records for name in record))

    def get_series(self, name: str, having: str | None = None) -> Float[np.ndarray, "seeds points ..."]:
        """Return metric `name` from the records that contain metric `having`, up to the last step of every seed."""
        having = having or name
        selected = [[record for record in records if having in record] for records in self.records]
        selected = [records[: min(map(len, selected))] for records in selected]
        if not selected[0]:
            raise UsageError(f"{self.label} has no {having} yet. Train with --evals N, or to the end.")
        if len({tuple(record["step"] for record in records) for records in selected}) > 1:
            raise UsageError(f"The runs that are labelled {self.label!r} were logged at different steps.")
        return np.array([[record[name] for record in records] for records in selected])


def load_run_metrics(runs: Sequence[str | Path], labels: Sequence[str] = ()) -> list[RunMetrics]:
    """Return one `RunMetrics` for each distinct label.

    Args:
        runs: Directories of runs or sweeps.
        labels: One for each run, by default its directory's name. Runs with the same label are pooled as seeds.
    """
    directories = [directory for run in runs for directory in RunDirectory.find_all(run)]
    if not directories or (labels and len(labels) != len(directories)):
        raise UsageError(
            f"Pass one or more runs, and no labels or one for each: got {len(directories)} runs, {len(labels)} labels."
        )
    names = [directory.path.resolve().name for directory in directories]
    labels = labels or (names if len(set(names)) == len(names) else [str(directory.path) for directory in directories])
    goals, eval_episodes, records_by_seed = {}, {}, defaultdict(lambda: defaultdict(list))
    for label, directory in zip(labels, directories, strict=True):
        description = directory.read_description()
        scored = get_scored_goals(description)
        if goals.setdefault(label, scored) != scored:
            raise UsageError(f"The runs that are labelled {label!r} have different goals.")
        if not (records := directory.read_records()):
            raise UsageError(f"{directory.path} has no metrics yet.")
        eval_episodes.setdefault(label, description["settings"].get("eval_episodes", 0))
        for record in records:
            records_by_seed[label][directory.path, record["seed"]].append(record)
    return [RunMetrics(x, goals[x], list(records_by_seed[x].values()), eval_episodes[x]) for x in goals]


def get_shared_goals(metrics: Sequence[RunMetrics]) -> list[str]:
    """Return the goals of `metrics`, which must all have the same."""
    if other := next((run for run in metrics if run.goals != metrics[0].goals), None):
        raise UsageError(f"{metrics[0].label} and {other.label} have different goals, so they cannot be compared.")
    return metrics[0].goals


def resample_means(values: Float[np.ndarray, "seeds n"], rng: np.random.Generator) -> Float[np.ndarray, "samples n"]:
    """Return bootstrap samples of the mean of `values` over its first axis."""
    return rng.multinomial(len(values), np.full(len(values), 1 / len(values)), RESAMPLE_COUNT) @ values / len(values)


def compute_interval(samples: Float[np.ndarray, "samples n"]) -> Float[np.ndarray, "2 n"]:
    """Return the ends of the central 95% of `samples`."""
    return np.percentile(samples, [2.5, 97.5], axis=0)
