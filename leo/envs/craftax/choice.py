"""A faster `jax.random.choice` for Craftax's game logic.

To spawn a mob, Craftax samples a cell, which takes a cumulative sum over the whole map. On a CPU those sums are most of
a step. Sampling the row and then the cell needs two short ones. Its other draws are among a few options, where
comparing with all of them replaces a binary search.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer, PRNGKeyArray

_MAX_UNROLLED_OPTIONS = 12


def choice(key: PRNGKeyArray, a: Any, shape: Any = (), replace: bool = True, p: Any = None, **options: Any) -> Array:
    """`jax.random.choice`. A key gives the same draw, unless it falls within rounding error of the next option."""
    if options or not replace or math.prod(shape) != 1 or not jnp.ndim(a):
        return jax.random.choice(key, a, shape, replace, p, **options)
    count, side = len(a), math.isqrt(len(a))
    if p is None:
        index = jax.random.randint(key, (), 0, count)
    elif count <= _MAX_UNROLLED_OPTIONS:
        ends = jnp.stack(list(itertools.accumulate(jnp.asarray(p, float))))
        index = (ends < ends[-1] * (1 - jax.random.uniform(key))).sum()
    elif count == side**2:
        grid = jnp.asarray(p, float).reshape(side, side)
        row_sums = grid.sum(axis=1)
        row, remainder = _find_interval(row_sums, row_sums.sum() * (1 - jax.random.uniform(key)))
        index = row * side + _find_interval(grid[row], remainder)[0]
    else:
        return jax.random.choice(key, a, shape, p=p)
    return jnp.asarray(a)[index].reshape((*shape, *jnp.shape(a)[1:]))


def _find_interval(weights: Float[Array, " n"], point: Float[Array, ""]) -> tuple[Integer[Array, ""], Float[Array, ""]]:
    """The last positive weight that starts below `point`, and how far below. Rounding cannot select a zero weight."""
    starts = jnp.matmul(weights, jnp.triu(jnp.ones((len(weights), len(weights))), 1), precision="highest")
    index = jnp.where((weights > 0) & (starts < point), jnp.arange(len(weights)), 0).max()
    return index, point - starts[index]
