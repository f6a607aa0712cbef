"""Executing one run, from the start or from its latest checkpoint."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
from jax.experimental.multihost_utils import sync_global_devices

from leo import backend
from leo.agents import Source
from leo.checks import UsageError
from leo.data import Offline, Recording, Transitions
from leo.envs import Task
from leo.run import display
from leo.run.loggers import Logger, make_loggers
from leo.run.loop import Counters, Diverged, Loop
from leo.run.program import Program, State
from leo.run.references import References
from leo.run.signals import Stopped
from leo.run.warm_start import WarmStart
from leo.settings import Recipe, Settings, make_rollout
from leo.storage import agent_file, checkpoints, migrations, snapshots
from leo.storage.arrays import flatten_with_paths, unflatten_from_paths
from leo.storage.directory import Description, RunDirectory
from leo.trained import TrainedAgent, load


@dataclass
class Job:
    """A run whose settings, task and data have been validated.

    Attributes:
        description: The content that `run.json` will have.
        stored: The content of `run.json` when the job was planned, or None for a new run.
        data: The data set of an offline run.
        references: For the commands that the job prints.
        signal_number: A signal that arrived during the last updates, too late to stop this run, or 0.
    """

    recipe: Recipe
    task: Task
    settings: Settings
    directory: RunDirectory
    description: Description
    stored: Description | None
    data: Transitions | None
    references: References
    signal_number: int = 0

    def run(self, loggers: Sequence[Logger], resume_path: Path, on_start: Callable[[], None]) -> TrainedAgent:
        """Train for the remaining steps, and return the first seed's agent.

        Args:
            loggers: Each is called with every log record.
            resume_path: The directory to name in the printed resume command: the run's own, or its sweep's.
            on_start: Called by the first process when `run.json` has been written.
        """
        directory, settings = self.directory, self.settings
        self._restore_snapshots()
        manifest = checkpoints.read_latest_manifest(directory.checkpoints)
        if self._is_finished(manifest):
            self._report_result(f"The run in {directory.path} is already finished.")
            return load(directory.path, task=self.task, recipe=self.recipe)
        self.task = migrations.migrate_task(self.task, manifest["arrays"] if manifest else ())
        warm_start = self._load_warm_start() if settings.init and not manifest else None
        program = Program(self.recipe, self.task, settings, self._make_base_source())
        with contextlib.ExitStack() as stack:
            if jax.process_index() == 0:
                stack.enter_context(self._lock_directory())
            sync_global_devices("run directory is locked")
            loop = self._compile_loop(program, warm_start)
            stack.callback(lambda: program.close(loop.states))
            if jax.process_index() == 0:
                self._write_description()
                directory.truncate_metrics(loop.counters.metrics_size)
                on_start()
                contexts = make_loggers(self.description, settings, directory.path, program.seeds, loop.step)
                loggers = [*loggers, *map(stack.enter_context, contexts)]
            self._run_loop(loop, loggers, resume_path)
        self._report_result("Finished.")
        return loop.get_trained_agent(settings.seed)

    def _run_loop(self, loop: Loop, loggers: Sequence[Logger], resume_path: Path) -> None:
        try:
            self.signal_number = loop.run(loggers)
            if not loop.is_finished:
                raise Stopped(self.signal_number)
        except Diverged:
            raise
        except Exception, Stopped:
            if step := loop.saved_update * self.settings.steps_per_update:
                command = self.references.format_resume_command(resume_path)
                display.log_message(f"Stopped. The run is saved at step {step:,}. To resume: {command}")
            raise

    @contextlib.contextmanager
    def _lock_directory(self) -> Iterator[None]:
        with self.directory.lock():
            if (self.directory.read_description() if self.directory.contains_run() else None) != self.stored:
                raise UsageError(f"Another process has just trained in {self.directory.path}. Run the command again.")
            yield

    def _get_length(self, description: Description) -> int:
        """The run's environment steps according to `description`, rounded up to whole rollouts."""
        return description["settings"]["steps"] + -description["settings"]["steps"] % self.settings.steps_per_update

    def _restore_snapshots(self) -> None:
        """Roll back an interrupted change of length, and return to the requested length if the run has had it."""
        if self.stored is None:
            return
        directory, current, requested = self.directory, *map(self._get_length, (self.stored, self.description))
        available = snapshots.find_snapshots(directory)
        sync_global_devices("snapshots are listed")
        if jax.process_index() == 0 and available.keys() & {current, requested}:
            with self._lock_directory():
                if current in available:
                    snapshots.restore_snapshot(directory, available[current])
                if requested != current and requested in available:
                    self._create_snapshot(current)
                    snapshots.restore_snapshot(directory, available[requested])
                    display.log_message(f"Restored the run as it was with a length of {requested:,} steps.")
                self.stored = directory.read_description()
        sync_global_devices("snapshots are restored")

    def _create_snapshot(self, steps: int) -> None:
        path = snapshots.create_snapshot(self.directory, steps)
        command = self.references.format_resume_command(self.directory.path, steps)
        display.log_message(f"The run of {steps:,} steps is kept in {path}. To return to it: {command}")

    def _write_description(self) -> None:
        if self.stored and (length := self._get_length(self.stored)) != self._get_length(self.description):
            self._create_snapshot(length)
        self.directory.write_description(self.description)

    def _is_finished(self, manifest: checkpoints.Manifest | None) -> bool:
        if manifest and manifest["position"]["logged_update"] < self.settings.updates:
            return False
        try:  # the checkpoints of a finished run may have been deleted
            steps = [agent_file.read_metadata(path)["step"] for path in self.directory.find_agents().values()]
        except UsageError:  # a corrupt agent file is written again from the checkpoint
            return False
        return len(steps) == self.settings.seeds and min(steps) >= self.settings.steps

    def _load_warm_start(self) -> WarmStart:
        path = Path(self.description["paths"].get("init", self.settings.init))
        return WarmStart(self.recipe, self.task, self.settings.model_copy(update={"init": path}))

    def _make_base_source(self) -> Source:
        if self.data is not None:
            return Offline(self.task, self.data, self.settings.num_envs, self.settings.rollout_length)
        rollout = make_rollout(self.task, self.settings)
        return Recording(rollout, self.directory.recording) if self.settings.record else rollout

    def _compile_loop(self, program: Program, warm_start: WarmStart | None) -> Loop:
        directory, settings = self.directory, self.settings
        checkpoint = checkpoints.find_latest_checkpoint(directory.checkpoints, display.log_message)
        if checkpoint is None and directory.find_agents():
            raise UsageError(f"{directory.path} has an agent but no checkpoint. Start a new run from it with --init.")
        counters = Counters(**checkpoint.manifest["position"]) if checkpoint else Counters()
        if isinstance(program.base_source, Recording):
            program.base_source.check_files(counters.update, settings.steps_per_update)
        verb = f"Resuming from step {counters.update * settings.steps_per_update:,}:" if checkpoint else "Training"
        subject = f"{self.recipe.name} on {settings.env} ({len(self.task.goals)} goals)"
        if not checkpoint and self._has_larger_preset():
            display.log_message("The preset quick is sized for a CPU. For this accelerator there is --preset large.")
        display.log_message(f"{verb} {subject} in {directory.path}. Compiling...")

        def load_states() -> dict[int, State]:
            if checkpoint:
                shapes = {seed: flatten_with_paths(x) for seed, x in program.shapes.items()}
                arrays = checkpoints.restore_checkpoint(checkpoint, shapes)
                return {seed: unflatten_from_paths(x, arrays[seed]) for seed, x in program.shapes.items()}
            states = program.start()
            return {seed: x | {"agent": warm_start(x["agent"])} for seed, x in states.items()} if warm_start else states

        return Loop(self.recipe, self.task, settings, directory, program, program.compile(load_states), counters)

    def _has_larger_preset(self) -> bool:
        is_quick_on_accelerator = self.settings.preset == "quick" and not backend.is_cpu()
        return is_quick_on_accelerator and f"large/{self.settings.env}" in self.recipe.presets

    def _report_result(self, status: str) -> None:
        """Print `status`, the final evaluation of each policy, and the command that evaluates each goal."""
        display.log_message(status)
        records = self.directory.read_records()[-self.settings.seeds :]
        for name in [name for record in records[:1] for name in record if name.startswith("eval_success")]:
            scores = {record["seed"]: record[name] for record in records}
            details = [f"policy {policy}"] if (policy := name.partition("/")[2]) else []
            details += [f"seed {seed}: {x:.3f}" for seed, x in scores.items()] if len(scores) > 1 else []
            details = details or [f"eval_episodes={self.settings.eval_episodes}"]
            mean = statistics.fmean(scores.values())
            display.log_message(f"Final evaluation: mean success {mean:.3f} ({', '.join(details)})")
        display.log_message(f"To evaluate: {self.references.format_eval_command(self.directory.path)}")
