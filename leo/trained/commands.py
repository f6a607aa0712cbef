"""Resolves a user's command to goal indices."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Integer

from leo.checks import UsageError
from leo.goals import GoalSet

Command = str | Sequence[str] | Mapping[str, Any] | Sequence[float] | np.ndarray | Array


class ResolvedCommand(NamedTuple):
    """A command as arrays.

    Attributes:
        goals: The indices of the goals that the command names.
        weights: The weight of each of `goals`, or None if achieving any one of them suffices.
        point: The commanded point of a continuous goal space, if any.
    """

    goals: Integer[np.ndarray | Array, "*batch candidates"]
    weights: Float[np.ndarray | Array, " candidates"] | None = None
    point: Float[Array, " axes"] | None = None

    def is_achieved(self, goal_set: GoalSet, state: Any, achieved: Bool[ArrayLike, " goals"]) -> bool:
        """Whether `state`, in which the goals `achieved` are true, completes the command."""
        if goal_set.space is not None and self.point is not None:
            return bool(goal_set.space.reached(state, self.point))
        goals, return_only = np.asarray(self.goals), goal_set.auxiliary.intersection(get_reward_goals(goal_set))
        if self.weights is not None:
            goals = goals[np.asarray(self.weights) > 0]
        return any(goal_set.names[goal] not in return_only for goal in goals[np.asarray(achieved)[goals]])


def get_reward_goals(goal_set: GoalSet) -> list[str]:
    """Return the names of the goals that have a real-valued reward."""
    return [name for name, bounded in zip(goal_set.names, goal_set.bounded_mask, strict=True) if not bounded]


def resolve_command(goal_set: GoalSet, command: Command) -> ResolvedCommand:
    """Resolve a name, pattern, list of names, mapping to weights, or point against `goal_set`."""
    if isinstance(command, Mapping):
        return _resolve_weights(goal_set, command)
    if goal_set.space is not None and (point := _parse_point(command)) is not None:
        return ResolvedCommand(np.array([goal_set.space.nearest(point)], np.int32), point=point)
    if not len(command) or not all(isinstance(name, str) for name in command):
        raise UsageError(f"These goals are commanded by name, such as {goal_set.names[0]!r}, but got {command}.")
    patterns = [command] if isinstance(command, str) else map(str, command)
    return ResolvedCommand(np.array(match_goals(goal_set, *patterns), np.int32))


def match_goals(goal_set: GoalSet, *patterns: str) -> list[int]:
    """`GoalSet.matching`, where a pattern may also list alternatives as `"a|b"`."""
    return goal_set.matching(*(part for x in patterns for part in ([x] if x in goal_set.names else x.split("|"))))


def _resolve_weights(goal_set: GoalSet, command: Mapping[str, Any]) -> ResolvedCommand:
    weights = np.zeros(len(goal_set), np.float32)
    for pattern, weight in command.items():
        weight = weight.item() if isinstance(weight, np.ndarray | Array) and weight.ndim == 0 else weight
        if not isinstance(pattern, str) or not isinstance(weight, numbers.Real) or not math.isfinite(weight):
            raise UsageError(f"A weighted command maps goal names to finite numbers, but has {pattern!r}: {weight!r}.")
        weights[match_goals(goal_set, pattern)] = weight
    if not weights.any():
        raise UsageError(f"A weighted command needs a nonzero weight, but is {dict(command)}.")
    return ResolvedCommand(np.flatnonzero(weights).astype(np.int32), weights[weights != 0])


def _parse_point(command: Any) -> Float[Array, " axes"] | None:
    try:
        return jnp.array([float(x) for x in (command.split(",") if isinstance(command, str) else command)])
    except ValueError:
        return None
