"""Timing whole updates and single functions."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax

from leo.envs import Task
from leo.run import Recipe, Settings
from leo.run.program import Program


class Speed(NamedTuple):
    steps_per_second: float
    compile_seconds: float
    temporary_gb: float

    def __str__(self) -> str:
        return "{:,.0f} steps/s, {:.0f} s to compile, {:.2f} GB temporary".format(*self)


def time_training(recipe: Recipe, task: Task, settings: Settings, seconds: float) -> Speed:
    """Time the run loop's compiled chunks for at least `seconds`, after two updates that reset every environment."""
    start = time.perf_counter()
    program = Program(recipe, task, settings)
    states = program.compile(program.start)
    compiled = time.perf_counter() - start
    if not seconds:
        return Speed(float("nan"), compiled, program.temporary_bytes / 1e9)
    states = program.advance(states, 0, 1, True)
    start = time.perf_counter()
    states = program.advance(states, 1, 2, True)
    length = program.chunk_updates(time.perf_counter() - start)
    start, done = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        states, done = program.advance(states, 2 + done, 2 + done + length, True), done + length
    steps = done * settings.steps_per_update * settings.seeds
    return Speed(steps / elapsed, compiled, program.temporary_bytes / 1e9)


def time_call(function: Callable[..., Any], *args: Any, repeats: int = 3) -> tuple[float, Any]:
    """The median seconds of a jitted call, and its result."""
    compiled = eqx.filter_jit(function)
    result, times = jax.block_until_ready(compiled(*args)), []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready(compiled(*args))
        times.append(time.perf_counter() - start)
    return statistics.median(times), result
