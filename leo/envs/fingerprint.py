"""A task's fingerprint: checksums of a fixed random rollout, which reveal a change of its dynamics or goals."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from leo.envs import single
from leo.envs.env import Task
from leo.fields import compute_index_extremes, require_valid

_ENVS, _WINDOWS, _WINDOW_STEPS = 16, 16, 16
_PERTURBATION = 1e-6  # the relative rounding error that one step may add to a float
_TOLERANCE = 1e-3

Fingerprint = dict[str, Any]


def compute_fingerprint(task: Task) -> Fingerprint:
    """Compute the fingerprint of `task`, as JSON values. Raise `UsageError` if an observed index is out of range.

    A checksum that rounding could change, as in a chaotic system, is None. So are all checksums of a simulator whose
    randomness does not follow from its seed.
    """
    sums, perturbed = _compute_checksums(task, 0.0), _compute_checksums(task, _PERTURBATION)
    exact = bool((sums == perturbed).all())
    stable = np.logical_and.accumulate(_is_close(sums, perturbed, _TOLERANCE / 10), axis=1)
    if not exact and task.vector_env.can_fail:
        stable &= np.array_equal(sums, _compute_checksums(task, 0.0))
    rounded = [
        [float(f"{x:.6g}") if keep else None for x, keep in zip(*row, strict=True)]
        for row in zip(sums, stable, strict=True)
    ]
    return {"draws": _sample_reference_numbers(), "sums": rounded, "exact": exact}


def is_comparable(old: Fingerprint, new: Fingerprint) -> bool:
    """Whether both used the same random numbers, which JAX does not guarantee across its versions."""
    return bool(_is_close(np.array(old["draws"]), np.array(new["draws"]), _TOLERANCE).all())


def has_changed(old: Fingerprint, new: Fingerprint) -> bool:
    """Whether the rollouts differ. If the state has floats, one environment may differ through rounding alone."""
    old_sums, new_sums = (np.array(x["sums"], float) for x in (old, new))
    changed = ~_is_close(old_sums, new_sums, _TOLERANCE) & ~np.isnan(old_sums) & ~np.isnan(new_sums)
    return int(changed.any(axis=1).sum()) > (0 if old["exact"] else 1)


def _compute_checksums(task: Task, perturbation: float) -> Float[np.ndarray, "envs windows"]:
    with task.vector_env.propagate_errors():
        sums, extremes, states = jax.block_until_ready(_run_rollout(task, jnp.asarray(perturbation)))
        task.vector_env.close(states)
    require_valid(extremes)
    return np.asarray(sums, float)


@single.jit_with_env
def _run_rollout(task: Task, perturbation: Float[Array, ""]) -> tuple[Float[Array, "envs windows"], PyTree, Any]:
    reset_key, action_key, step_key = jax.random.split(jax.random.key(0), 3)
    vector_env, indices, fold_in = task.vector_env, jnp.arange(_ENVS), jax.vmap(jax.random.fold_in, (None, 0))

    def step(carry: tuple, time: Array) -> tuple[tuple, tuple]:
        states, obs, ended = carry
        counters, achieved = time * _ENVS + indices, jnp.zeros((_ENVS, len(task.goals)), bool)
        states, *_ = vector_env.reset_where(ended, fold_in(reset_key, counters), states, obs, achieved)
        # Environment n repeats each action n + 1 times, so that some of them move far from the start.
        actions = jax.vmap(task.env.random_action)(fold_in(action_key, time // (indices + 1) * _ENVS + indices))
        states, actions = jax.tree.map(
            lambda x: x * (1 + perturbation).astype(x.dtype) if eqx.is_inexact_array(x) else x, (states, actions)
        )
        states, obs, outcome, terminated, truncated = vector_env.step(states, actions, fold_in(step_key, counters))
        sums = _project_leaves((obs, outcome, terminated, truncated), time)
        return (states, obs, terminated | truncated), (sums, compute_index_extremes(obs))

    carry = *vector_env.make_placeholders(_ENVS), jnp.ones(_ENVS, bool)
    (states, *_), (sums, extremes) = jax.lax.scan(step, carry, jnp.arange(_WINDOWS * _WINDOW_STEPS))
    return sums.reshape(_WINDOWS, _WINDOW_STEPS, _ENVS).sum(axis=1).T, extremes, states


def _project_leaves(tree: PyTree, time: Array) -> Float[Array, " envs"]:
    """A weighted sum of each environment's values. `arcsinh` keeps large values from masking the others."""
    x = jnp.concatenate([jnp.asarray(leaf, float).reshape(_ENVS, -1) for leaf in jax.tree.leaves(tree)], axis=1)
    weights = jnp.sin(((jnp.arange(x.shape[1]) * 37 + time * 11) % 1009).astype(float))
    return (jnp.arcsinh(x) * weights[None]).sum(axis=1)


def _sample_reference_numbers() -> list[float]:
    key = jax.random.split(jax.random.fold_in(jax.random.key(0), 1))[0]
    draws = jax.random.uniform(key), jax.random.normal(key), jax.random.randint(key, (), 0, 999)
    return [float(x) for x in (*draws, jax.random.choice(key, 999), jax.random.permutation(key, 99)[0])]


def _is_close(a: np.ndarray, b: np.ndarray, tolerance: float) -> np.ndarray:
    return np.isclose(a, b, rtol=tolerance, atol=tolerance)
