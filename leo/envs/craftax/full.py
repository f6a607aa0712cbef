"""The full game of Craftax: its observation and its 512 goals."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from craftax.craftax.constants import (
    ACHIEVEMENT_REWARD_MAP,
    MONSTERS_KILLED_TO_CLEAR_LEVEL,
    OBS_DIM,
    BlockType,
    ItemType,
)
from craftax.craftax.util.game_logic_utils import has_beaten_boss, is_boss_vulnerable
from jaxtyping import Array, Bool

from leo.checks import typed
from leo.envs.craftax.floor import make_single_floor_step
from leo.envs.craftax.game import CraftaxGame, get_window, make_mob_map, make_one_hot, make_shared_fields
from leo.envs.craftax.goals import Goal, make_adjacency_goals, make_equality_goal, make_inventory_goals, make_task
from leo.envs.env import Task
from leo.fields import MultiHot, OneHot

_ITEMS = ("wood", "stone", "coal", "iron", "diamond", "sapphire", "ruby", "sapling", "torches", "arrows")
_PLENTIFUL = ("wood", "stone", "coal", "iron", "torches", "arrows")
_INTRINSICS = ("health", "food", "drink", "energy", "mana", "xp", "dexterity", "strength", "intelligence")
_ARMOUR = ("helmet", "chestplate", "pants", "boots")
_WEAPONS = ("sword", "bow")
_ELEMENTS = {"fire": 1, "ice": 2}
_MOB_TYPES = 8
_MOBS = {  # each class of mob in the state, with its names by type_id; "-" has no goal
    "melee_mobs": "zombie gnome_warrior orc_soldier lizard knight troll pigman frost_troll",
    "passive_mobs": "cow bat snail",
    "ranged_mobs": "skeleton gnome_archer orc_mage kobold knight_archer deep_thing fire_elemental ice_elemental",
    "mob_projectiles": "arrow dagger fireball - arrow2 slimeball fireball2 iceball2",
    "player_projectiles": "- - player_fireball player_iceball player_arrow",
}
# Cells outside the map are dark, and the other two exist only in the pixel renderer.
_IMPOSSIBLE = ("block_map/OUT_OF_BOUNDS", "block_map/NECROMANCER_VULNERABLE", "item_map/LADDER_DOWN_BLOCKED")


class Craftax(CraftaxGame):
    """The full game: nine floors and 43 actions."""

    kind = "craftax"
    achievement_rewards = np.asarray(ACHIEVEMENT_REWARD_MAP, np.float32)

    def __init__(self) -> None:
        super().__init__("Craftax-Symbolic-v1", "craftax")

    def terminated(self, state: Any) -> Bool[Array, ""]:
        return (state.player_health <= 0) | has_beaten_boss(state, self.game.static_env_params)

    def _make_step(self, logic: Any) -> Callable[..., tuple[Any, Any]]:
        return make_single_floor_step(logic)

    @typed
    def observe(self, state: Any) -> dict[str, OneHot | MultiHot]:
        level, centre, inventory = state.player_level, state.player_position, state.inventory
        lit = get_window(state.light_map, level, centre, OBS_DIM, 0) > 0.05
        mobs = [getattr(state, name) for name in _MOBS]
        return {
            "block_map": make_one_hot(
                jnp.where(lit, get_window(state.map, level, centre, OBS_DIM, 0), -1), len(BlockType)
            ),
            "item_map": make_one_hot(
                jnp.where(lit, get_window(state.item_map, level, centre, OBS_DIM, 0), -1), len(ItemType)
            ),
            "light_map": make_one_hot(lit, 2),
            "mob_map": make_mob_map(
                position=jnp.concatenate([kind.position[level] for kind in mobs]),
                alive=jnp.concatenate([kind.mask[level] for kind in mobs]),
                channel=jnp.concatenate([i * _MOB_TYPES + kind.type_id[level] for i, kind in enumerate(mobs)]),
                centre=centre,
                lit=lit,
                channels=len(_MOBS) * _MOB_TYPES,
            ),
            "inventory": make_one_hot([getattr(inventory, name) for name in _ITEMS], 100, ordered=True),
            "potions": make_one_hot(inventory.potions, 100),
            # Armour makes health fractional. Rounding up keeps 0 for the dead. Mana reaches 21.
            "intrinsics": make_one_hot(
                [jnp.ceil(getattr(state, f"player_{name}")) for name in _INTRINSICS], 22, ordered=True
            ),
            "armour": make_one_hot(inventory.armour, 3),
            "armour_enchantments": make_one_hot(state.armour_enchantments, 3),
            "weapon_enchantments": make_one_hot([state.sword_enchantment, state.bow_enchantment], 3),
            "tools": make_one_hot([inventory.pickaxe, inventory.sword], 5, ordered=True),
            "bow": make_one_hot(inventory.bow, 2),
            "books": make_one_hot(inventory.books, 3),
            "spells": make_one_hot(state.learned_spells, 2),
            "resting": make_one_hot(state.is_resting, 2),
            "level": make_one_hot(level, 9),
            "level_cleared": make_one_hot(state.monsters_killed[level] >= MONSTERS_KILLED_TO_CLEAR_LEVEL, 2),
            "boss_vulnerable": make_one_hot(is_boss_vulnerable(state), 2),
            **make_shared_fields(state),
        }


def task() -> Task:
    """The game with its published goals, in their published order."""
    blocks = {b.name: b.value for b in BlockType if b.name not in ("INVALID", "WOOD", "DARKNESS", "GRAVEL")}
    mobs = {
        name: i * _MOB_TYPES + type_id
        for i, names in enumerate(_MOBS.values())
        for type_id, name in enumerate(names.split())
        if name != "-"
    }
    goals = make_inventory_goals(_ITEMS)
    for item in _PLENTIFUL:
        position = (_ITEMS.index(item),)
        goals += [Goal(f"inventory/{item}_{n}-{n + 4}", "inventory", position, n, n + 4) for n in range(10, 100, 5)]
    goals += make_adjacency_goals("block_map", blocks, OBS_DIM) + make_adjacency_goals("mob_map", mobs, OBS_DIM)
    goals += make_adjacency_goals(
        "item_map", {item.name: item.value for item in ItemType if item.name != "NONE"}, OBS_DIM
    )
    for grade, material in enumerate(["wood", "stone", "iron", "diamond"], 1):
        goals += [
            make_equality_goal(f"tools/{material}_{t}", "tools", (i,), grade)
            for i, t in enumerate(["pickaxe", "sword"])
        ]
    goals.append(make_equality_goal("tools/bow", "bow", (), 1))
    for i, piece in enumerate(_ARMOUR):
        goals += [
            make_equality_goal(f"tools/{m}_{piece}", "armour", (i,), grade)
            for grade, m in enumerate(["iron", "diamond"], 1)
        ]
    for i, piece in enumerate(_ARMOUR):
        goals += [
            make_equality_goal(f"enchant/{piece}_{name}", "armour_enchantments", (i,), n)
            for name, n in _ELEMENTS.items()
        ]
    for name, n in _ELEMENTS.items():
        goals += [
            make_equality_goal(f"enchant/{w}_{name}", "weapon_enchantments", (i,), n) for i, w in enumerate(_WEAPONS)
        ]
    goals += [make_equality_goal(f"dungeon_level/dlvl_{level}", "level", (), level) for level in range(9)]
    for name in ("intelligence", "strength", "dexterity"):
        goals += [
            make_equality_goal(f"intrinsics/{name}_{n}", "intrinsics", (_INTRINSICS.index(name),), n)
            for n in range(2, 6)
        ]
    return make_task(Craftax(), goals, _IMPOSSIBLE)
