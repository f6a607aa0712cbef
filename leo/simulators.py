"""Gymnasium environments on one dedicated thread, or each in a process of its own.

This module is outside `leo.envs` so that a worker process does not import JAX.
"""

import contextlib
import copy
import functools
import multiprocessing
import multiprocessing.resource_tracker
import queue
import signal
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from leo.checks import UsageError

GetState = Callable[[Any, Any, dict[str, Any]], Any]

CLOSE_TIMEOUT_SECONDS = 10
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_THREAD_NAME = "leo-simulators"
_FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")  # set by same-step automatic resets
_instances: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # all that make_env has returned


class Simulator:
    """One new `gymnasium.Env`. `reset` and `step` return (obs, goal input, reward, terminated, truncated)."""

    def __init__(self, make_env: Callable[[], Any], get_state: GetState | None) -> None:
        import gymnasium

        self.env, self._get_state = make_env(), get_state
        if not isinstance(self.env, gymnasium.Env):
            raise UsageError(f"make_env must return one gymnasium.Env, but returns {type(self.env).__name__}.")
        if id(base := self.env.unwrapped) in _instances:
            raise UsageError(
                f"make_env returned the same {type(base).__name__} twice, so parallel environments would share one "
                "state. Create the environment inside make_env, as in lambda: gymnasium.make(name)."
            )
        _instances[id(base)] = base

    def reset(self, seed: int) -> tuple:
        obs, info = self.env.reset(seed=seed, options=None)
        return obs, self._get_state and self._get_state(self.env, obs, info), 0.0, False, False

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if (terminated or truncated) and (keys := [key for key in _FINAL_OBS_KEYS if key in info]):
            raise UsageError(
                f"The environment resets itself when an episode ends (its info has {keys[0]!r}), so step does not "
                "return the final observation. Remove the automatic reset from make_env."
            )
        return obs, self._get_state and self._get_state(self.env, obs, info), reward, bool(terminated), bool(truncated)

    def render(self, _: None) -> np.ndarray:
        return np.array(self.env.render())

    def close(self) -> None:
        self.env.close()


def run_on_simulator_thread[Result](function: Callable[[], Result], timeout: float | None = None) -> Result:
    """Return `function()`, or raise its exception. After `timeout` seconds raise `queue.Empty`.

    XLA calls the host from any thread of its pool, but an OpenGL context or a database connection works only on the
    thread that created it. An executor would cost more per call, and refuses work once the interpreter is exiting.
    """
    if threading.current_thread().name == _THREAD_NAME:  # the garbage collector may close an episode there
        return function()
    reply: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    _start_simulator_thread().put((function, reply))
    result, error = reply.get(timeout=timeout)
    if error is not None:
        raise error
    return result


@functools.cache
def _start_simulator_thread() -> queue.SimpleQueue:
    requests = queue.SimpleQueue()

    def serve() -> None:
        while True:
            function, reply = requests.get()
            try:
                reply.put((function(), None))
            except BaseException as error:
                reply.put((None, error))

    threading.Thread(target=serve, name=_THREAD_NAME, daemon=True).start()
    return requests


class LocalPool:
    """Simulators in this process, called in turn."""

    def __init__(self) -> None:
        self._simulators: list[Simulator] = []

    def open(self, make_simulator: Callable[[], Simulator], size: int) -> None:
        """Create `size` simulators. If that fails, `close` closes those that exist."""
        for _ in range(size):
            self._simulators.append(make_simulator())

    def call(self, method: str, indices: list[int], arguments: Sequence[Any] | np.ndarray) -> list[Any]:
        """Return `simulators[i].method(arguments[i])` for each `i` in `indices`."""
        return [getattr(self._simulators[i], method)(arguments[i]) for i in indices]

    def close(self) -> None:
        """Close every simulator, even if closing one raises."""
        with contextlib.ExitStack() as stack:
            while self._simulators:
                stack.callback(self._simulators.pop().close)


class ProcessPool:
    """`LocalPool` with a process for each simulator. They run concurrently.

    A terminal or a job scheduler signals every process of a run. The workers ignore SIGINT and SIGTERM, so that the
    run can finish its update and save. A worker exits when its pipe closes.
    """

    def __init__(self) -> None:
        self._workers: list[tuple[Any, Any]] = []  # each process with its pipe

    def open(self, make_simulator: Callable[[], Simulator], size: int) -> None:
        from gymnasium.vector.utils import CloudpickleWrapper

        context = multiprocessing.get_context("spawn")
        multiprocessing.resource_tracker.ensure_running()  # starting it changes the signal mask
        # A worker inherits the mask, which protects it during the seconds before it installs its handlers.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            for _ in range(size):
                pipe, worker_pipe = context.Pipe()
                process = context.Process(target=_serve_process, args=(worker_pipe, CloudpickleWrapper(make_simulator)))  # pyright: ignore[reportArgumentType]
                with worker_pipe:
                    process.start()
                self._workers.append((process, pipe))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        for index in range(size):
            self._receive(index)

    def call(self, method: str, indices: list[int], arguments: Sequence[Any] | np.ndarray) -> list[Any]:
        for index in indices:
            with contextlib.suppress(ConnectionError):  # _receive reports a dead worker
                self._workers[index][1].send((method, arguments[index]))
        return [self._receive(index) for index in indices]

    def close(self) -> None:
        for _, pipe in self._workers:
            pipe.close()
        while self._workers:
            process, _ = self._workers.pop()
            process.join(CLOSE_TIMEOUT_SECONDS)
            process.kill()

    def _receive(self, index: int) -> Any:
        process, pipe = self._workers[index]
        try:
            result, error = pipe.recv()
        except EOFError, ConnectionError:
            process.join(CLOSE_TIMEOUT_SECONDS)
            raise RuntimeError(
                f"The process of environment {index} exited with code {process.exitcode}. With processes=True, "
                'a script must start training under `if __name__ == "__main__":`.'
            ) from None
        if error is not None:
            raise error.fn
        return result


def _serve_process(pipe: Any, make_simulator: Callable[[], Simulator]) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, this is not inherited by the simulator's subprocesses
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    try:
        with contextlib.closing(make_simulator()) as simulator:
            pipe.send((None, None))
            while True:
                try:
                    method, argument = pipe.recv()
                except EOFError, ConnectionError:
                    return
                pipe.send((getattr(simulator, method)(argument), None))
    except Exception as error:
        with contextlib.suppress(ConnectionError):
            pipe.send((None, _wrap_exception(error)))


def _wrap_exception(error: Exception) -> Any:
    """`error` in a form that can be sent to the parent process, with its traceback as a note."""
    from gymnasium.vector.utils import CloudpickleWrapper

    report = "In the environment's process:\n" + "".join(traceback.format_exception(error))
    error.add_note(report)
    try:
        return copy.copy(CloudpickleWrapper(error))  # pyright: ignore[reportArgumentType]
    except Exception:  # it holds a handle, or its constructor does not accept its `args`
        return CloudpickleWrapper(RuntimeError(report))  # pyright: ignore[reportArgumentType]
