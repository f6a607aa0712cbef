"""Craftax-Classic: its observation and its 136 goals."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from craftax.craftax_classic.constants import BLOCK_PIXEL_SIZE_AGENT, OBS_DIM, Achievement, BlockType
from jaxtyping import Array, Bool

from leo.checks import typed
from leo.envs.craftax.game import CraftaxGame, get_window, make_mob_map, make_one_hot, make_shared_fields
from leo.envs.craftax.goals import Goal, make_adjacency_goals, make_inventory_goals, make_task
from leo.envs.env import Task
from leo.fields import MultiHot, OneHot

_ITEMS = ("wood", "stone", "coal", "iron", "diamond", "sapling")
_TOOLS = tuple(f"{material}_{tool}" for tool in ("pickaxe", "sword") for material in ("wood", "stone", "iron"))
_MOBS = ("zombie", "cow", "skeleton", "arrow")


class CraftaxClassic(CraftaxGame):
    """The smaller game: one floor, 17 actions, and no darkness."""

    kind = "craftax-classic"
    achievement_rewards = np.ones(len(Achievement), np.float32)

    def __init__(self) -> None:
        super().__init__("Craftax-Classic-Symbolic-v1", "craftax_classic")

    def terminated(self, state: Any) -> Bool[Array, ""]:
        return state.player_health <= 0  # lava sets it to 0

    @typed
    def observe(self, state: Any) -> dict[str, OneHot | MultiHot]:
        centre, mobs = state.player_position, [getattr(state, f"{name}s") for name in _MOBS]
        blocks = get_window(state.map[None], 0, centre, OBS_DIM, BlockType.OUT_OF_BOUNDS.value)
        return {
            "block_map": make_one_hot(blocks, len(BlockType)),
            "mob_map": make_mob_map(
                position=jnp.concatenate([kind.position for kind in mobs]),
                alive=jnp.concatenate([kind.mask for kind in mobs]),
                channel=jnp.concatenate([jnp.full(len(kind.mask), i) for i, kind in enumerate(mobs)]),
                centre=centre,
                lit=jnp.ones(OBS_DIM, bool),
                channels=len(_MOBS),
            ),
            "inventory": make_one_hot([getattr(state.inventory, name) for name in _ITEMS + _TOOLS], 10, ordered=True),
            "intrinsics": make_one_hot(
                [jnp.maximum(state.player_health, 0), state.player_food, state.player_drink, state.player_energy],
                10,
                ordered=True,
            ),
            **make_shared_fields(state),
        }


def task() -> Task:
    """The game with its published goals, in their published order."""
    blocks = {block.name: block.value for block in BlockType if block.name not in ("INVALID", "WOOD")}
    goals = [
        *make_inventory_goals(_ITEMS),
        *(Goal(f"tools/{tool}", "inventory", (len(_ITEMS) + i,), 1, 9) for i, tool in enumerate(_TOOLS)),
        *make_adjacency_goals("block_map", blocks, OBS_DIM),
        *make_adjacency_goals("mob_map", {name: i for i, name in enumerate(_MOBS)}, OBS_DIM),
    ]
    return make_task(CraftaxClassic(), goals)


class _Pixels(CraftaxClassic):
    def __init__(self) -> None:
        super().__init__()
        self._render = self.renderer(BLOCK_PIXEL_SIZE_AGENT)

    def observe(self, state: Any) -> Any:
        return self._render(state)


def pixel_task() -> Task:
    """The same game and goals, observed as Craftax's own 63×63 image."""
    return Task(_Pixels(), task().goals)
