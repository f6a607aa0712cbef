"""Compiled `reset` and `step` of one environment, for loops that run in Python."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree

from leo import backend
from leo.envs.env import Task, remove_weak_types


def jit_with_env(function: Callable[..., Any]) -> Callable[..., Any]:
    """`eqx.filter_jit` for an outermost function that steps an environment."""

    @functools.cache  # choosing the options may start the backend, which must not happen on import
    def make_jitted() -> Callable[..., Any]:
        return eqx.filter_jit(function, compiler_options=backend.get_compiler_options())  # pyright: ignore[reportCallIssue]

    return functools.wraps(function)(lambda *args, **kwargs: make_jitted()(*args, **kwargs))


def reset_and_observe(task: Task, key: PRNGKeyArray) -> tuple[Any, PyTree, Bool[Array, " goals"]]:
    """`reset`, for use inside compiled code."""
    state = remove_weak_types(task.env.reset(key))
    return state, remove_weak_types(task.env.observe(state)), task.goals.achieved(state)


def reset(task: Task, key: PRNGKeyArray) -> tuple[Any, PyTree, Bool[Array, " goals"]]:
    """Return an initial state, its observation and the achieved goals. Pass the last state to `vector_env.close`."""
    with task.vector_env.propagate_errors():
        return jax.block_until_ready(_reset(task, key))


def step(
    task: Task, state: Any, action: ArrayLike, key: PRNGKeyArray
) -> tuple[Any, PyTree, Bool[Array, " goals"], Bool[Array, ""]]:
    """Return the next state, its observation, the achieved goals, and whether the episode ended."""
    with task.vector_env.propagate_errors():
        return jax.block_until_ready(_step(task, state, action, key))


_reset = jit_with_env(reset_and_observe)


@jit_with_env
def _step(task: Task, state: Any, action: ArrayLike, key: PRNGKeyArray) -> tuple[Any, PyTree, Array, Array]:
    state, terminated, truncated = remove_weak_types(task.env.step(state, remove_weak_types(action), key))
    return state, remove_weak_types(task.env.observe(state)), task.goals.achieved(state), terminated | truncated
