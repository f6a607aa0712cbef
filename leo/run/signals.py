"""Deferring SIGINT and SIGTERM until the run has been saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from leo.run import display


class Stopped(KeyboardInterrupt):
    """A signal stopped the run, after a checkpoint was written. The only argument is the signal number."""


@contextlib.contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list that collects the numbers of the signals received. A second SIGINT raises `KeyboardInterrupt`.

    Outside the main thread, which alone can handle signals, the list stays empty.
    """
    received: list[int] = []

    def handle_signal(signal_number: int, _: object) -> None:
        if signal_number == signal.SIGINT:
            if signal_number in received:
                raise KeyboardInterrupt
            display.log_message("Saving after the current update. Press Ctrl-C again to quit without saving.")
        received.append(signal_number)

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {signal_number: signal.signal(signal_number, handle_signal) for signal_number in signals}
    try:
        yield received
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)
