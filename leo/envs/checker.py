"""Validation of a custom task."""

import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from leo.checks import UsageError, typed
from leo.envs.env import Task
from leo.fields import require_valid

_RANDOM_STEPS = 200


@typed
def check(task: Task, *, play: bool = True) -> None:
    """Raise a `UsageError` that describes the first fault of `task`. Training calls this with `play=False`.

    It finds code that cannot be jitted, results of the wrong structure, and shapes or dtypes that change. With `play`
    it also takes 200 random steps, to find non-finite observations and rewards, and indices that are out of range.
    """
    env, key = task.env, jax.random.key(0)
    if not isinstance(getattr(env, "num_actions", None), int) or env.num_actions < 1:
        raise UsageError(f"{type(env).__name__} needs num_actions, a positive int.")
    state = _trace("reset", lambda: task.example_state)
    if not jax.tree.leaves(_trace("observe", lambda: task.example_obs)):
        raise UsageError("observe must return at least one array.")
    _trace("The goals", lambda: jax.eval_shape(task.goals.outcome, state))
    result = _trace("step", lambda: jax.eval_shape(env.step, state, env.random_action(key), key))
    if not isinstance(result, tuple) or len(result) != 3 or hasattr(result, "_fields"):
        raise UsageError("step must return a tuple (state, terminated, truncated).")
    for name, flag in zip(["terminated", "truncated"], result[1:], strict=True):
        if getattr(flag, "shape", None) != () or flag.dtype != bool:
            raise UsageError(f"step must return {name} as one boolean, but returns {_describe_array(flag)}.")
    if jax.tree.structure(result[0]) != jax.tree.structure(state):
        raise UsageError(f"reset returns {jax.tree.structure(state)}, but step {jax.tree.structure(result[0])}.")
    for (path, before), after in zip(jax.tree.leaves_with_path(state), jax.tree.leaves(result[0]), strict=True):
        if (before.shape, before.dtype) != (after.shape, after.dtype):
            raise UsageError(
                f"state{jax.tree_util.keystr(path)} is {_describe_array(before)} after reset, "
                f"but {_describe_array(after)} after step."
            )
    if play:
        _check_values(task)


def _check_values(task: Task) -> None:
    vector_env = task.vector_env

    def step(carry: tuple, keys: jax.Array) -> tuple[tuple, PyTree]:
        states, obs, ended = carry
        states, obs, _ = vector_env.reset_where(ended, keys[:1], states, obs, jnp.zeros((1, len(task.goals)), bool))
        actions = task.env.random_action(keys[1])[None]
        states, next_obs, outcome, terminated, truncated = vector_env.step(states, actions, keys[2:])
        return (states, next_obs, terminated | truncated), (obs, next_obs, outcome.reward)

    carry = *vector_env.make_placeholders(1), jnp.ones(1, bool)
    with vector_env.propagate_errors():
        (states, *_), (obs, next_obs, reward) = jax.lax.scan(
            step, carry, jax.random.split(jax.random.key(0), (_RANDOM_STEPS, 3))
        )
        vector_env.close(jax.block_until_ready(states))
    require_valid(next_obs)
    require_valid(obs)
    if not jnp.isfinite(reward).all():
        raise UsageError("A goal's reward is not always finite.")


def _trace(description: str, function: Callable[[], Any]) -> Any:
    try:
        return function()
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        libraries = ("/jax/", "/jaxtyping/", "/numpy/", "/leo/", "<")
        user_frames = [
            f for f in traceback.extract_tb(error.__traceback__) if not any(x in f.filename for x in libraries)
        ]
        frame = user_frames[-1] if user_frames else None
        location = f" at {frame.filename}:{frame.lineno} (`{frame.line}`)" if frame else ""
        raise UsageError(
            f"{description} cannot be jitted{location}: {str(error).splitlines()[0]} "
            "Replace NumPy with jax.numpy, `if` with jnp.where, and `and` and `or` with & and |."
        ) from error


def _describe_array(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else type(x).__name__
