"""Families of goals over one field of the state. Each family is evaluated by one vectorised comparison."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from leo.checks import UsageError, typed
from leo.goals.goal_set import GoalSet
from leo.goals.space import GoalSpace

FieldGetter = Callable[[Any], ArrayLike]


@typed
def each_value(family: str, read: FieldGetter, values: Mapping[str, int] | Iterable[int]) -> GoalSet:
    """A goal `family/value` for each of the `values` of the integer `read(state)`. A mapping names the values."""
    named = list(values.items()) if isinstance(values, Mapping) else [(str(value), value) for value in values]
    expected = np.array([value for _, value in named], np.int32)
    return GoalSet.of([f"{family}/{name}" for name, _ in named], lambda state: jnp.asarray(read(state)) == expected)


@typed
def ranges(family: str, read: FieldGetter, edges: Sequence[float] | np.ndarray) -> GoalSet:
    """A goal `family/low..high` for `low <= read(state) < high`, for each pair of consecutive `edges`."""
    bounds = np.asarray(edges, np.float32)
    if len(bounds) < 2 or (np.diff(bounds) <= 0).any():
        raise UsageError(f"The edges of {family!r} must be two or more increasing numbers, but are {list(edges)}.")

    def achieved(state: Any) -> Array:
        value = jnp.asarray(read(state), float)
        return (value >= bounds[:-1]) & (value < bounds[1:])

    return GoalSet.of([f"{family}/{low:g}..{high:g}" for low, high in itertools.pairwise(bounds)], achieved)


@typed
def grid(
    family: str,
    read: FieldGetter,
    low: Sequence[float],
    high: Sequence[float],
    cells: int | Sequence[int],
    tolerance: float | None = None,
    keep: Callable[[np.ndarray], ArrayLike] | None = None,
) -> GoalSet:
    """A goal `family/i_j` for each cell of a grid over a real vector. Its features are its centre, scaled to [-1, 1].

    Args:
        family: The prefix of the goals' names.
        read: Maps a state to the vector.
        low: The inclusive lower bound of each axis.
        high: The inclusive upper bound of each axis.
        cells: The number of cells on all axes, or on each.
        tolerance: If set, any point of the space can be commanded, and is reached within this distance.
        keep: Maps a cell's centre to whether that cell is a goal.
    """
    shape = (cells,) * len(low) if isinstance(cells, int) else tuple(cells)
    if not len(low) == len(high) == len(shape) or min(shape) < 1 or np.greater_equal(low, high).any():
        raise UsageError(f"The grid {family!r} needs low < high and at least one cell on each of its axes.")
    start, end, counts = (np.array(x, np.float32) for x in (low, high, shape))
    indices, cell = np.array(list(np.ndindex(shape)), np.float32), (end - start) / counts
    if keep is not None:
        indices = indices[[bool(keep(start + (index + 0.5) * cell)) for index in indices]]

    def achieved(state: Any) -> Array:
        point = jnp.asarray(read(state), float).reshape(len(shape))
        index = jnp.minimum(jnp.floor((point - start) / (end - start) * counts), counts - 1)
        return (index[None] == indices).all(axis=1) & (point <= end).all()

    names = [f"{family}/{'_'.join(map(str, index))}" for index in indices.astype(int)]
    space = None if tolerance is None else GoalSpace(read, start + (indices + 0.5) * cell, cell, tolerance)
    return replace(GoalSet.of(names, achieved, features=(2 * indices + 1) / counts - 1), space=space)
