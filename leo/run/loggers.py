"""TensorBoard and Weights & Biases loggers. `metrics.jsonl` is always written, with or without them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from leo.checks import import_extra
from leo.settings import Settings
from leo.storage.directory import Description, LogRecord

Logger = Callable[[LogRecord], None]


def make_loggers(
    description: Description, settings: Settings, directory: Path, seeds: range, first_step: int
) -> Iterator[contextlib.AbstractContextManager[Logger]]:
    """A context manager for each logger that `settings` enables."""
    if settings.tensorboard:
        yield open_tensorboard(directory, seeds, first_step)
    if settings.wandb:
        config = {"recipe": description["recipe"], **settings.identity()}
        yield open_wandb(settings.wandb, directory, seeds, description["id"], config)


@contextlib.contextmanager
def open_tensorboard(directory: Path, seeds: range, first_step: int) -> Iterator[Logger]:
    """Log each seed as a TensorBoard run. Events after `first_step` from an earlier process are discarded."""
    make_writer = import_extra("tensorboardX", "tensorboard").SummaryWriter
    with contextlib.ExitStack() as stack:
        # tensorboardX takes the start of a relative path with a colon for a URL scheme.
        paths = {seed: str(directory.absolute() / "tensorboard" / f"seed{seed}") for seed in seeds}
        writers = {seed: stack.enter_context(make_writer(paths[seed], purge_step=first_step + 1)) for seed in seeds}

        def log_record(record: LogRecord) -> None:
            for name, value in _select_scalars(record).items():
                writers[record["seed"]].add_scalar(name, value, record["step"])

        yield log_record


@contextlib.contextmanager
def open_wandb(project: str, directory: Path, seeds: range, run_id: str, config: dict[str, Any]) -> Iterator[Logger]:
    """Log each seed as a W&B run in one group. A resumed run, which has the same `run_id`, continues the same ones."""
    wandb = import_extra("wandb", "wandb")
    with contextlib.ExitStack() as stack:
        runs = {}
        for seed in seeds:
            runs[seed] = wandb.init(
                project=project,
                dir=directory,
                group=directory.name,
                name=f"{directory.name}-seed{seed}",
                id=f"{run_id}-{seed}",
                resume="allow",
                reinit="create_new",
                config=config | {"seed": seed},
            )
            stack.push(functools.partial(_finish_wandb_run, runs[seed]))
        # With `step`, W&B by default holds a record back until the next one arrives.
        yield lambda record: runs[record["seed"]].log(_select_scalars(record), step=record["step"], commit=True)


def _finish_wandb_run(run: Any, error_type: type[BaseException] | None, *_: object) -> None:
    """Set the exit code, which W&B shows as finished (0), killed (255) or failed. `Run.__exit__` prints a traceback."""
    run.finish(exit_code=0 if error_type is None else 255 if issubclass(error_type, KeyboardInterrupt) else 1)


def _select_scalars(record: LogRecord) -> dict[str, float]:
    return {name: x for name, x in record.items() if isinstance(x, int | float) and name not in ("step", "seed")}
