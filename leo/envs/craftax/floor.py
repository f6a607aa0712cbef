"""A step of the full game that touches one floor's maps.

Craftax's logic reads and writes only the player's floor, but XLA then copies all nine, several times a step. So the
logic runs on a state whose maps are that floor alone. Taking a ladder and ripening plants come before and after.
"""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray

from leo.envs.craftax.patching import patch_namespace

_MAPS = ("map", "item_map", "mob_map", "light_map")


class _Floor(eqx.Module):
    """One floor's map, indexed like the array of all floors. The first index, the floor, is ignored."""

    cells: Array

    def __getitem__(self, index: Any) -> Array:
        return self.cells[_drop_floor_index(index)]

    @property
    def at(self) -> _IndexUpdateHelper:
        return _IndexUpdateHelper(self.cells)


class _IndexUpdateHelper(eqx.Module):
    cells: Array
    index: tuple = ()

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.cells, _drop_floor_index(index))

    def set(self, value: Array) -> _Floor:
        return _Floor(self.cells.at[self.index].set(value))


def _drop_floor_index(index: Any) -> tuple:
    return index[1:] if isinstance(index, tuple) else ()


def make_single_floor_step(logic: Any) -> Callable[..., tuple[Any, None]]:
    """`logic.craftax_step`, with the same states and no reward. This patches `logic`, which must be a private copy."""
    change_floor, update_plants = logic.change_floor, logic.update_plants
    logic.change_floor = logic.update_plants = lambda state, *_: state
    logic.jax = patch_namespace(logic.jax, lax=patch_namespace(jax.lax, select=_select))

    def step(key: PRNGKeyArray, state: Any, action: Array, params: Any, static: Any) -> tuple[Any, None]:
        awake = ~(state.is_sleeping | state.is_resting)
        all_floors = change_floor(state, action * awake, params, static)  # 0 is no action
        level = all_floors.player_level
        one_floor = all_floors.replace(**{name: _Floor(getattr(all_floors, name)[level]) for name in _MAPS})
        one_floor, _ = logic.craftax_step(key, one_floor, action, params, static)
        maps = {name: getattr(all_floors, name).at[level].set(getattr(one_floor, name).cells) for name in _MAPS}
        return update_plants(one_floor.replace(**maps), static), None

    return step


def _select(which: Array, first: Any, second: Any) -> Any:
    return jax.tree.map(lambda *pair: jax.lax.select(which, *pair), first, second)
