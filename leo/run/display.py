"""Messages and the progress bar, on standard error."""

import contextlib
from collections.abc import Callable, Iterator

import jax
from rich import progress
from rich.console import Console


def log_message(message: str) -> None:
    """Print `message` verbatim, on the first process only."""
    _make_console().print(message)


@contextlib.contextmanager
def show_progress(first_step: int, total_steps: int) -> Iterator[Callable[[int, float, float | None], None]]:
    """Yield `update(step, steps_per_second, live_success)`. Without a terminal, it prints a line for every 10%."""
    columns = [progress.BarColumn(20), progress.TaskProgressColumn(), progress.TextColumn("{task.description}")]
    console, previous_step = _make_console(), first_step
    bar = progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        console=console,
        speed_estimate_period=600,
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=total_steps, completed=first_step)

    def update(step: int, steps_per_second: float, live_success: float | None) -> None:
        nonlocal previous_step
        text = f"{step:,} steps, {steps_per_second:,.0f} steps/s"
        text += "" if live_success is None else f", live success {live_success:.3f}"
        bar.update(task, completed=step, description=text)
        if bar.disable and step * 10 // total_steps > previous_step * 10 // total_steps:
            console.print(f"{step / total_steps:4.0%} {text}, {(total_steps - step) / steps_per_second:,.0f} s left")
        previous_step = step

    with bar:
        yield update


def _make_console() -> Console:
    quiet = jax.process_index() > 0
    return Console(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
