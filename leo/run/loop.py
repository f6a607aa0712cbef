"""The run loop: compiled chunks of updates, with logging, evaluation and checkpoints between them."""

import bisect
import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field

import equinox as eqx
import jax
import numpy as np
import psutil
from jax.experimental.multihost_utils import process_allgather

from leo.envs import Task
from leo.run import display
from leo.run.loggers import Logger
from leo.run.program import Program, State
from leo.run.signals import defer_signals
from leo.settings import Recipe, Settings
from leo.storage import checkpoints
from leo.storage.arrays import flatten_with_paths
from leo.storage.directory import LogRecord, RunDirectory
from leo.trained import TrainedAgent, saving


class Diverged(RuntimeError):
    """A metric or a parameter is NaN or infinite."""


@dataclass
class Counters:
    """The host's part of a checkpoint.

    Attributes:
        update: The number of completed updates.
        seconds: The time spent in those updates.
        logged_update: `update` at the last log point.
        logged_seconds: `seconds` at the last log point.
        metrics_size: The size of `metrics.jsonl` after the last log point, in bytes.
    """

    update: int = 0
    seconds: float = 0.0
    logged_update: int = 0
    logged_seconds: float = 0.0
    metrics_size: int = 0


@dataclass
class Loop:
    """Trains a compiled program, starting from `states` and `counters`.

    Attributes:
        saved_update: The update of the latest checkpoint, or 0 if there is none.
    """

    recipe: Recipe
    task: Task
    settings: Settings
    directory: RunDirectory
    program: Program
    states: dict[int, State]
    counters: Counters
    saved_update: int = field(init=False)

    def __post_init__(self) -> None:
        settings, goals = self.settings, self.task.goals
        self.saved_update = self.counters.update
        self._log_points = _select_evenly(settings.log_points, range(1, settings.updates + 1))
        self._scored_mask = np.array([name not in goals.auxiliary for name in goals.names])
        self._has_scores = bool(self._scored_mask.any())
        eval_count = max(settings.evals, 1) if settings.eval_episodes and self._has_scores else 0
        self._eval_points = _select_evenly(eval_count, self._log_points)

    @property
    def step(self) -> int:
        """Environment steps of each seed so far. The host counts them, because they can exceed int32."""
        return self.counters.update * self.settings.steps_per_update

    @property
    def is_finished(self) -> bool:
        """Whether all updates are done."""
        return self.counters.update == self.settings.updates

    def run(self, loggers: Sequence[Logger]) -> int:
        """Train until the last update, SIGINT or SIGTERM, and save. Return the signal number, or else 0."""
        settings, counters = self.settings, self.counters
        save_time, chunk_size, signal_number = time.monotonic(), 1, 0
        total_steps = settings.updates * settings.steps_per_update
        with defer_signals() as signals, display.show_progress(self.step, total_steps) as update_progress:
            # The previous process may have ended after its checkpoint, but before the agent files or the evaluation.
            if self.is_finished:
                self._save_agents()
            self._log_if_due(loggers)
            while not (self.is_finished or signal_number):
                log_point = self._log_points[bisect.bisect(self._log_points, counters.update)]
                seconds_per_update = self._advance(min(counters.update + chunk_size, log_point))
                scores = [self._get_live_scores(seed)[0] for seed in self.states]
                success = float(np.mean(scores)) if self._has_scores else None
                update_progress(self.step, settings.steps_per_update / seconds_per_update, success)
                if self.is_finished:  # before the final evaluation, which may fail or be interrupted
                    self._save_checkpoint()
                self._log_if_due(loggers)
                chunk_size, is_save_due, signal_number = _all_reduce_max(
                    self.program.chunk_updates(seconds_per_update),
                    time.monotonic() - save_time >= settings.checkpoint_seconds,
                    max(signals, default=0),
                )
                if is_save_due:
                    self._save_checkpoint()
                    save_time = time.monotonic()
            self._save_checkpoint()
        return signal_number

    def get_trained_agent(self, seed: int) -> TrainedAgent:
        """The current agent of `seed`. The next update invalidates its arrays."""
        agent = saving.strip_optimizer_state(self.program.agent(self.states[seed]))
        return TrainedAgent(agent, self.task, self.recipe.name, self.settings, seed, self.step)

    def _advance(self, stop: int) -> float:
        """Run the updates up to `stop`, and return the seconds per update."""
        counters, start_time = self.counters, time.perf_counter()
        reset_metrics = counters.update == counters.logged_update
        with self._save_on_error():
            self.states = self.program.advance(self.states, counters.update, stop, reset_metrics)
        seconds, update_count = time.perf_counter() - start_time, stop - counters.update
        counters.update, counters.seconds = stop, counters.seconds + seconds
        for seed, state in self.states.items():
            self._require_finite(seed, {k: math.isfinite(x) for k, x in self.program.get_metric_sums(state).items()})
        return seconds / update_count

    def _require_finite(self, seed: int, is_finite: dict[str, bool]) -> None:
        if names := [name for name, finite in is_finite.items() if not finite]:
            saved = checkpoints.list_checkpoints(self.directory.checkpoints)
            raise Diverged(
                f"Seed {seed}: {names[0]} is not finite by step {self.step:,}. Lower the learning rate, or check the "
                "task with leo.envs.check." + (f" The last finite checkpoint is {saved[0]}." if saved else "")
            )

    def _log_if_due(self, loggers: Sequence[Logger]) -> None:
        counters, records = self.counters, []
        if counters.update == counters.logged_update or counters.update not in self._log_points:
            return
        with self._save_on_error():
            if jax.process_index() == 0:
                records = [self._make_log_record(seed) for seed in self.states]
                counters.metrics_size = self.directory.append_records(records)
            counters.logged_update, counters.logged_seconds = counters.update, counters.seconds
            for record in records:
                for logger in loggers:
                    logger(record)

    def _get_live_scores(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Each scored goal's live success, and whether it has been achieved."""
        record = jax.device_get(self.program.get_goal_record(self.states[seed]))
        return np.asarray(record.live_success)[self._scored_mask], np.asarray(record.seen)[self._scored_mask]

    def _make_log_record(self, seed: int) -> LogRecord:
        counters, settings = self.counters, self.settings
        update_count, seconds = counters.update - counters.logged_update, counters.seconds - counters.logged_seconds
        live_success, discovered = self._get_live_scores(seed)
        record: LogRecord = {
            "step": self.step,
            "seed": seed,
            "seconds": time.time() - psutil.Process().create_time(),
            "training_seconds": counters.seconds,
            "steps_per_second": update_count * settings.steps_per_update / seconds,
        }
        if self._has_scores:
            record |= {"live_success": float(live_success.mean()), "goals_seen": int(discovered.sum())}
        metric_sums = self.program.get_metric_sums(self.states[seed])
        record |= {name: total / update_count for name, total in metric_sums.items() if name not in record}
        is_eval_point = counters.update in self._eval_points
        if is_eval_point or (self.is_finished and self._has_scores):
            record["live_per_goal"] = [round(x, 4) for x in live_success.tolist()]
        if is_eval_point:
            trained = self.get_trained_agent(seed)
            for index, policy in enumerate(trained.policies):
                result = trained.evaluate(settings.eval_episodes, max_steps=settings.eval_max_steps, policy=policy)
                suffix = f"/{policy}" if index else ""
                record[f"eval_success{suffix}"] = result.mean_success
                record[f"eval_per_goal{suffix}"] = list(result.per_goal.values())
        return record

    @contextlib.contextmanager
    def _save_on_error(self) -> Iterator[None]:
        """If a simulator, an evaluation or a logger raises, save the last complete state and re-raise."""
        try:
            yield
        except Exception:
            # Saving is collective, so one process of several cannot start it. A failed call deletes donated arrays.
            if jax.process_count() == 1 and not any(x.is_deleted() for x in jax.tree.leaves(self.states)):
                try:
                    self._save_checkpoint()
                except (OSError, Diverged) as save_error:
                    display.log_message(str(save_error))
            raise

    def _save_checkpoint(self) -> None:
        if self.counters.update == self.saved_update:
            return checkpoints.update_counters(self.directory.checkpoints, self.step, asdict(self.counters))
        for seed, state in self.states.items():
            parameters = {k: x.addressable_data(0) for k, x in state["agent"].items() if eqx.is_inexact_array(x)}
            self._require_finite(seed, {k: bool(np.isfinite(x).all()) for k, x in parameters.items()})
        arrays = {seed: flatten_with_paths(state) for seed, state in self.states.items()}
        checkpoints.save_checkpoint(self.directory.checkpoints, self.step, arrays, asdict(self.counters))
        self.saved_update = self.counters.update
        self._save_agents()

    def _save_agents(self) -> None:
        if jax.process_index() == 0:
            for seed in self.states:
                saving.save_agent(self.get_trained_agent(seed), self.directory.get_agent_path(seed))


def _select_evenly(count: int, points: Sequence[int]) -> list[int]:
    """At most `count` of `points`, evenly spaced, ending with the last."""
    count = min(count, len(points))
    return [points[(i + 1) * len(points) // count - 1] for i in range(count)]


def _all_reduce_max(*values: int) -> list[int]:
    """The maximum of each value over all processes, which must agree on what to do next."""
    local = np.array([values], np.int32)
    return np.max(process_allgather(local, tiled=True) if jax.process_count() > 1 else local, axis=0).tolist()
