"""Small tasks that ask for one thing each: a long horizon, or steps in the right order."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from leo.envs import Env, Task
from leo.goals import GoalSet, each_value
from leo.nets import OneHot

State = dict[str, Any]


class Corridor(Env):
    """Cells in a row, from the first. The actions are back, stay and on."""

    num_actions = 3

    def __init__(self, cells: int) -> None:
        self.cells = cells

    def reset(self, key: PRNGKeyArray) -> State:
        return {"cell": 0, "time": 0}

    def step(self, state: State, action: Array, key: PRNGKeyArray) -> tuple[State, bool, Array]:
        state = {"cell": jnp.clip(state["cell"] + action - 1, 0, self.cells - 1), "time": state["time"] + 1}
        return state, False, state["time"] >= 3 * self.cells

    def observe(self, state: State) -> OneHot:
        return OneHot(state["cell"], self.cells)


class KeyDoor(Env):
    """A corridor with a key at one end and a locked door before the other. The fourth action takes the key."""

    num_actions = 4
    cells, start, door = 121, 30, 80

    def reset(self, key: PRNGKeyArray) -> State:
        return {"cell": self.start, "key": False, "time": 0}

    def step(self, state: State, action: Array, key: PRNGKeyArray) -> tuple[State, bool, Array]:
        last = jnp.where(state["key"], self.cells - 1, self.door - 1)
        cell = jnp.clip(state["cell"] + jnp.array([-1, 0, 1, 0])[action], 0, last)
        state = {"cell": cell, "key": state["key"] | ((cell == 0) & (action == 3)), "time": state["time"] + 1}
        return state, False, state["time"] >= 450

    def observe(self, state: State) -> State:
        return {"cell": OneHot(state["cell"], self.cells), "key": state["key"]}


def corridor(cells: int = 151) -> Task:
    """A goal for each cell. The last is 150 steps away."""
    return Task(Corridor(cells), each_value("cell", lambda state: state["cell"], range(cells)))


def key_door() -> Task:
    """A goal for each cell, and one for the key. The last cell is 151 steps away."""
    cells = each_value("cell", lambda state: state["cell"], range(KeyDoor.cells))
    return Task(KeyDoor(), cells + GoalSet.from_predicates({"key": lambda state: state["key"]}))
