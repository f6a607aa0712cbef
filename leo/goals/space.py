"""A continuous goal space that a grid of goals discretises."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, PRNGKeyArray

from leo.checks import UsageError, typed


@dataclass(frozen=True, eq=False)
class GoalSpace:
    """Maps commanded points to goals, and evaluates success at the commanded point.

    Attributes:
        read: Maps a state to its point.
        centres: The centre of each goal's cell, or NaN for a goal outside the grid.
        cell: The size of a cell.
        tolerance: A point is reached within this distance.
    """

    read: Callable[[Any], ArrayLike]
    centres: Float[np.ndarray, "goals axes"]
    cell: Float[np.ndarray, " axes"]
    tolerance: float

    @typed
    def nearest(self, point: Float[ArrayLike, "..."]) -> int:
        """The index of the goal whose centre is nearest to `point`."""
        if np.shape(point) != self.cell.shape or not np.isfinite(np.asarray(point)).all():
            raise UsageError(f"A point needs {len(self.cell)} finite coordinates, but is {point}.")
        return int(np.nanargmin(np.linalg.norm(self.centres - np.asarray(point), axis=1)))

    @typed
    def sample(self, goal: Integer[ArrayLike, ""], key: PRNGKeyArray) -> Float[Array, " axes"]:
        """A uniform point in the cell of `goal`, or NaN if it has no cell."""
        return jnp.asarray(self.centres)[goal] + self.cell * (jax.random.uniform(key, self.cell.shape) - 0.5)

    @typed
    def reached(self, state: Any, point: Float[ArrayLike, " axes"]) -> Bool[Array, ""]:
        """Whether `state` is within `tolerance` of `point`."""
        return jnp.linalg.norm(jnp.ravel(self.read(state)) - point) <= self.tolerance

    def select(self, goals: Integer[np.ndarray, " selected"]) -> GoalSpace | None:
        """The space of the goal indices `goals`, or None if none of them has a cell."""
        return None if np.isnan(self.centres[goals]).all() else replace(self, centres=self.centres[goals])


def join_spaces(first: GoalSpace | None, second: GoalSpace | None, sizes: tuple[int, int]) -> GoalSpace | None:
    """The space of two concatenated goal sets, whose goal counts are `sizes`."""
    if not (space := first or second):
        return None
    if first and second:
        is_compatible = first.read is second.read and first.tolerance == second.tolerance
        if not (is_compatible and np.array_equal(first.cell, second.cell)):
            raise UsageError(
                "Both sets of goals have a continuous space, so a commanded point would be ambiguous. "
                "Omit tolerance from one grid."
            )
    centres = [
        operand.centres if operand else np.full((size, len(space.cell)), np.nan, np.float32)
        for operand, size in zip((first, second), sizes, strict=True)
    ]
    return replace(space, centres=np.concatenate(centres))
