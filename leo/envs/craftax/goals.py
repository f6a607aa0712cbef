"""Craftax's goals: each is achieved where one entry of the observation lies in a range of categories."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from leo.envs.env import Env, Task
from leo.fields import MultiHot, OneHot
from leo.goals import GoalSet

SIDES = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}


class Goal(NamedTuple):
    """Achieved where the observation's `field`, at `position`, has a category from `low` to `high`."""

    name: str
    field: str
    position: tuple[int, ...]
    low: int
    high: int


def make_equality_goal(name: str, field: str, position: tuple[int, ...], value: int) -> Goal:
    """A goal that is achieved where the entry equals `value`."""
    return Goal(name, field, position, value, value)


def make_inventory_goals(items: Iterable[str]) -> list[Goal]:
    """The goals of holding exactly 1 to 9 of each item."""
    return [
        make_equality_goal(f"inventory/{item}_{n}", "inventory", (i,), n)
        for i, item in enumerate(items)
        for n in range(1, 10)
    ]


def make_adjacency_goals(field: str, categories: Mapping[str, int], window: tuple[int, int]) -> list[Goal]:
    """The goals of having each category on each side of the player."""
    return [
        make_equality_goal(f"{field}/{name}_{side}", field, (window[0] // 2 + row, window[1] // 2 + column), category)
        for name, category in categories.items()
        for side, (row, column) in SIDES.items()
    ]


def make_task(env: Env, goals: list[Goal], impossible: tuple[str, ...] = ()) -> Task:
    """`env` with `goals`, of which those whose names start with any of `impossible` are marked as such."""
    used = list(dict.fromkeys(goal.field for goal in goals))
    indices = {field: [i for i, goal in enumerate(goals) if goal.field == field] for field in used}
    order = np.argsort(np.concatenate(list(indices.values())))

    def achieved(state: Any) -> Array:
        obs = env.observe(state)
        return jnp.concatenate([_look_up(obs[field], [goals[i] for i in indices[field]]) for field in used])[order]

    task = Task(env, GoalSet.of([goal.name for goal in goals], achieved))
    shapes = jax.eval_shape(lambda: {field: task.example_obs[field].dense() for field in used})
    features = _make_features(goals, {field: shapes[field].shape for field in used})
    impossible_names = frozenset(goal.name for goal in goals if goal.name.startswith(impossible))
    return Task(env, replace(task.goals, features=features, impossible=impossible_names))


def _look_up(field: OneHot | MultiHot, goals: list[Goal]) -> Array:
    positions = tuple(np.array([goal.position for goal in goals], int).T)
    low, high = np.array([(goal.low, goal.high) for goal in goals], np.int32).T
    if isinstance(field, MultiHot):
        expected = np.ravel_multi_index((*positions, low), field.shape).astype(np.int32)
        return (field.index.astype(int)[None] == np.reshape(expected, (-1, 1))).any(axis=1)
    value = jnp.broadcast_to(field.index.astype(int)[positions], low.shape)
    return (value >= low) & (value <= high)


def _make_features(goals: list[Goal], shapes: dict[str, tuple[int, ...]]) -> dict[str, MultiHot]:
    """The entries that satisfy each goal: those in maps, concatenated by channel, and the others, flattened."""
    starts, channels, size = {}, 0, 0
    for field, shape in shapes.items():
        starts[field] = channels if len(shape) == 3 else size
        channels, size = (channels + shape[-1], size) if len(shape) == 3 else (channels, size + math.prod(shape))
    map_shape = (*next(shape[:2] for shape in shapes.values() if len(shape) == 3), channels)
    on_map = np.full((len(goals), 1), -1, np.int32)
    others = np.full((len(goals), max(goal.high - goal.low + 1 for goal in goals)), -1, np.int32)
    for i, (_, field, position, low, high) in enumerate(goals):
        if len(shapes[field]) == 3:
            on_map[i] = np.ravel_multi_index((*position, starts[field] + low), map_shape)
        else:
            first = starts[field] + np.ravel_multi_index((*position, low), shapes[field])
            others[i, : high - low + 1] = first + np.arange(high - low + 1)
    return {"map": MultiHot(jnp.asarray(on_map), map_shape), "others": MultiHot(jnp.asarray(others), (size,))}
