"""Observations and goals against Craftax's own symbolic renderer, on randomly reached and on constructed states."""

import functools
import hashlib
import importlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, assert_close

import leo
from leo import backend
from leo.envs import single
from leo.envs.craftax import keys
from leo.envs.craftax.choice import choice
from leo.envs.craftax.game import _load_textures
from leo.fields import to_dense
from leo.settings import make_rollout

pytestmark = pytest.mark.xdist_group("craftax")
GAMES = ["craftax", "craftax-classic"]
PUBLISHED = {
    "craftax": (512, 43, "917dfbdeec43c4999ca30218c1868d9699bfab44db37c139c9f8b762508b0016"),
    "craftax-classic": (136, 17, "5dcfb08091241f31e0c7cd57bf5b2cd84e0867b23921f5848b3d7b3d04159a37"),
}
FULL_ITEMS = "wood stone coal iron diamond sapphire ruby sapling torches arrows".split()
FULL_MOBS = dict(
    zip(
        "zombie gnome_warrior orc_soldier lizard knight troll pigman frost_troll cow bat snail".split(),
        range(11),
        strict=True,
    )
)
FULL_MOBS |= dict(
    zip(
        "skeleton gnome_archer orc_mage kobold knight_archer deep_thing fire_elemental ice_elemental".split(),
        range(16, 24),
        strict=True,
    )
)
make = functools.cache(leo.envs.make)


def import_game_module(game, name):
    return importlib.import_module(f"craftax.{game.replace('-', '_')}.{name}")


@functools.cache
def collect_random_states(game):
    task, random, states = make(game), np.random.default_rng(0), []
    state = single.reset(task, KEY)[0]
    for key in jax.random.split(KEY, 400):
        state, _, _, ended = single.step(task, state, np.asarray(random.integers(7), np.int32), key)
        states.append(jax.device_get(state))
        if ended:
            state = single.reset(task, key)[0]
    return states[::4]


def construct_state(game, seed):
    """A state with everything drawn at random: any floor, patchy darkness, the map's edges, and mobs all around."""
    random, state, constants = (
        np.random.default_rng(seed),
        collect_random_states(game)[0],
        import_game_module(game, "constants"),
    )

    def draw(like, low, high):
        return random.integers(low, high, np.shape(like)).astype(like.dtype)

    size = state.map.shape[-1]
    position = random.choice([0, 1, 20, size - 1], 2).astype(np.int32)
    changes = {"map": draw(state.map, 2, len(constants.BlockType)), "player_position": position}
    for name in [name for name, x in vars(state).items() if hasattr(x, "mask")]:
        mobs = getattr(state, name)
        mobs = mobs.replace(position=position + draw(mobs.position, -1, 2), mask=np.ones_like(mobs.mask))
        changes[name] = mobs.replace(type_id=draw(mobs.type_id, 0, 8)) if game == "craftax" else mobs
    if game == "craftax-classic":
        return state.replace(inventory=jax.tree.map(lambda x: draw(x, 0, 10), state.inventory), **changes)
    tops = dict.fromkeys([*FULL_ITEMS, "potions"], 100 if seed % 2 else 10) | {"pickaxe": 5, "sword": 5, "bow": 2}
    inventory = {name: draw(x, 0, tops.get(name, 3)) for name, x in vars(state.inventory).items()}
    limits = {"item_map": 4, "player_level": 9, "sword_enchantment": 3, "bow_enchantment": 3, "armour_enchantments": 3}
    limits |= {"player_mana": 22, "player_strength": 6, "player_dexterity": 6, "player_intelligence": 6}
    changes |= {name: draw(getattr(state, name), 0, top) for name, top in limits.items()}
    light = random.choice([0, 0.05, 0.06, 1, 1], state.light_map.shape).astype("f")
    health = np.float32(random.uniform(0.1, 13))
    return state.replace(
        inventory=state.inventory.replace(**inventory), light_map=light, player_health=health, **changes
    )


@functools.cache
def collect_views(game):
    """For many states: the state, Craftax's map and other entries, our observation, and the goals that we say hold."""
    task, states = make(game), collect_random_states(game) + [construct_state(game, seed) for seed in range(300)]
    render, shape = (
        import_game_module(game, "renderer").render_craftax_symbolic,
        (9, 11, 83) if game == "craftax" else (7, 9, 21),
    )

    @jax.jit
    def view(state):
        flat, obs = render(state), {name: to_dense(field) for name, field in task.env.observe(state).items()}
        return flat[: np.prod(shape)].reshape(shape), flat[np.prod(shape) :], obs, task.goals.achieved(state)

    return [(state, *jax.device_get(view(state))) for state in states]


@pytest.mark.parametrize("game", GAMES)
def test_names_and_indices_are_the_published_ones(game):
    task = make(game)
    digest = hashlib.sha256("\n".join(task.goals.names).encode()).hexdigest()
    assert (len(task.goals), task.env.num_actions, digest) == PUBLISHED[game]
    assert len(task.goals.impossible) == (12 if game == "craftax" else 0)


@pytest.mark.parametrize("game", GAMES)
def test_maps_equal_the_renderers_but_for_the_mobs_that_it_erases(game):
    for i, (_, grid, _, obs, _) in enumerate(collect_views(game)):
        parts = [obs["block_map"], obs["mob_map"]]
        if game == "craftax":
            parts = [obs["block_map"], obs["item_map"], obs["mob_map"], obs["light_map"][..., 1:]]
        actual, mobs = np.concatenate(parts, axis=-1), slice(42, 82) if game == "craftax" else slice(17, 21)
        if i < len(
            collect_random_states(game)
        ):  # only reached states have dead or distant mobs, which may erase others
            assert (grid[..., mobs] <= actual[..., mobs]).all() and actual.sum() <= grid.sum() + 1
            actual[..., mobs] = grid[..., mobs]
        np.testing.assert_array_equal(actual, grid)


def test_the_full_games_textures_equal_those_of_its_own_loader():
    renderer = import_game_module("craftax", "renderer")
    actual, expected = _load_textures(renderer, 10), renderer.load_all_textures_given_size(10)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_the_full_games_other_fields_equal_the_renderers_and_every_value_has_a_category():
    for _, _, flat, obs, _ in collect_views("craftax"):
        assert all((x.sum(axis=-1) == 1).all() for name, x in obs.items() if "map" not in name)
        n = {name: np.atleast_1d(x.argmax(axis=-1)) for name, x in obs.items()}
        actual = [np.sqrt(n["inventory"]) / 10, n["books"] / 2, n["tools"] / 4, n["weapon_enchantments"], n["bow"]]
        actual += [np.sqrt(n["potions"]) / 10, n["intrinsics"] / 10, obs["facing"], n["armour"] / 2]
        actual += [n["armour_enchantments"], n["daylight"], n["sleeping"], n["resting"], n["spells"], n["level"] / 10]
        expected = flat.copy()
        expected[22], expected[43] = np.ceil(np.round(flat[22] * 10, 4)) / 10, int(flat[43] * 9.9)
        np.testing.assert_allclose(
            np.concatenate([*actual, n["level_cleared"], n["boss_vulnerable"]]), expected, atol=1e-5
        )


def test_classics_other_fields_equal_the_renderers():
    for _, _, flat, obs, _ in collect_views("craftax-classic"):
        counts = np.concatenate([obs["inventory"].argmax(-1), obs["intrinsics"].argmax(-1)])
        np.testing.assert_allclose([*counts / 10, *obs["facing"]], np.maximum(flat[:20], 0), atol=1e-3)
        assert (obs["daylight"].argmax(), obs["sleeping"].argmax()) == (int(flat[20] * 9.9), flat[21])


def is_goal_achieved(game, name, state, grid, mobs):
    """What a goal's name says, read from the state and from Craftax's image of it. None for the rarer mobs."""
    (family, rest), constants, full = name.split("/"), import_game_module(game, "constants"), game == "craftax"
    thing, _, last = rest.rpartition("_")
    if family.endswith("_map"):
        row, column = (
            np.array(grid.shape[:2]) // 2 + {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}[last]
        )
        if family == "mob_map":
            channel = (FULL_MOBS if full else {"zombie": 0, "cow": 1, "skeleton": 2, "arrow": 3}).get(thing)
            return None if channel is None else mobs[row, column, channel]
        return grid[
            row,
            column,
            constants.BlockType[thing].value if family == "block_map" else 37 + constants.ItemType[thing].value,
        ]
    if family == "inventory":
        bounds = [int(n) for n in re.findall(r"\d+", last)]
        return bounds[0] <= getattr(state.inventory, thing) <= bounds[-1]
    armour = ["helmet", "chestplate", "pants", "boots"]
    if family == "tools" and (not full or rest == "bow"):
        return getattr(state.inventory, rest) >= 1
    if family == "tools" and last in armour:
        return state.inventory.armour[armour.index(last)] == ["", "iron", "diamond"].index(thing)
    if family == "tools":
        return getattr(state.inventory, last) == ["", "wood", "stone", "iron", "diamond"].index(thing)
    if family == "enchant":
        worn = (
            state.armour_enchantments[armour.index(thing)]
            if thing in armour
            else getattr(state, f"{thing}_enchantment")
        )
        return worn == ["", "fire", "ice"].index(last)
    return getattr(state, "player_level" if family == "dungeon_level" else f"player_{thing}") == int(last)


@pytest.mark.parametrize("game", GAMES)
def test_goals_are_achieved_exactly_when_their_names_say(game):
    goals = make(game).goals
    for state, grid, _, obs, achieved in collect_views(game)[::2]:
        for name, holds in zip(goals.names, achieved, strict=True):
            assert is_goal_achieved(game, name, state, grid, obs["mob_map"]) in (None, holds), name
    assert np.any([view[-1] for view in collect_views(game)], axis=0).mean() > 0.9


@pytest.mark.parametrize("game", [pytest.param("craftax", marks=pytest.mark.long), "craftax-classic"])
def test_death_and_the_time_limit_are_told_apart(game):
    task, state, action = make(game), collect_random_states(game)[0], np.zeros((), np.int32)
    late = state.replace(timestep=np.int32(task.env.params.max_timesteps - 1))
    dead = late.replace(player_health=0 * state.player_health)
    assert [task.env.step(x, action, KEY)[1:] for x in (state, late, dead)] == [(0, 0), (0, 1), (1, 0)]


@pytest.mark.parametrize("density", [0.002, 0.1, 1])
def test_choice_equals_jax_choice_and_never_picks_a_cell_of_zero_weight(density):
    random, cells = np.random.default_rng(0), jnp.arange(48 * 48)
    weights = (random.random((500, len(cells))) < density).astype("f")
    weights[1:, 7] = 1  # the first map has nowhere to spawn, as Craftax's often have not
    weights[0] = 0
    actual, expected = (
        jax.vmap(lambda key, p, f=f: f(key, cells, (1,), p=p / p.sum())[0])(jax.random.split(KEY, 500), weights)
        for f in (choice, jax.random.choice)
    )
    assert weights[np.arange(500), actual][1:].all() and 0 <= actual[0] < len(cells)
    assert (actual != expected)[1:].sum() <= 1  # rounding may move a draw to the next cell


def test_unrolled_keys_equal_jax_keys():
    def draws(key):
        first, *others = jax.random.split(key, 3)
        grid = jax.random.key_data(jax.random.split(jax.random.fold_in(first, 9), (2, 3)))
        bits = [jax.random.bits(first, (5, 2), dtype) for dtype in ("uint8", "uint16", "uint32")]
        return grid, bits, jax.random.uniform(others[0], (48, 48)), jax.random.randint(others[1], (), 0, 1000)

    many = jax.random.split(KEY, 20)
    actual, expected = jax.vmap(lambda key: draws(keys.to_unrolled_key(key)))(many), jax.vmap(draws)(many)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    assert keys.to_threefry_key(keys.to_unrolled_key(jax.random.PRNGKey(3))) == jax.random.key(3)


def test_classic_reset_equals_craftax_reset():
    task = make("craftax-classic")
    actual, expected = (
        single.reset(task, KEY)[0],
        jax.jit(lambda key: task.env.game.reset_env(key, task.env.params)[1])(KEY),
    )
    assert actual.state_rng == expected.state_rng
    assert_close(actual.replace(state_rng=None), expected.replace(state_rng=None))


def test_classic_step_equals_craftax_step():
    env, states = make("craftax-classic").env, collect_random_states("craftax-classic")
    assert jax.random.choice is not choice
    step = jax.jit(lambda key, state: env.game.step_env(key, state, 0, env.params)[1])
    spawn_count = 0
    for key, state in zip(jax.random.split(KEY, len(states)), states, strict=True):
        state = state.replace(cows=state.cows.replace(mask=np.zeros_like(state.cows.mask)))
        actual = single.step(make("craftax-classic"), state, np.zeros((), np.int32), key)[0]
        assert_close(actual.replace(state_rng=None), step(key, state).replace(state_rng=None))
        spawn_count += actual.cows.mask.sum()
    assert spawn_count > 0


@pytest.mark.slow
def test_full_game_step_equals_craftax_step():
    """Long random play from states on every floor, with ladders underfoot, things to place, and plants that ripen."""
    env, states = make("craftax").env, []
    for seed in range(24):
        state = construct_state("craftax", seed)
        items = np.where(np.random.default_rng(seed).random(state.item_map.shape) < 0.3, state.item_map, 0)
        floor = np.where(state.map % 2, state.map, 2)  # more grass
        ladders = {"monsters_killed": state.monsters_killed + 8, "item_map": items.astype(state.item_map.dtype)}
        plants = {
            "growing_plants_mask": ~state.growing_plants_mask,
            "growing_plants_age": state.growing_plants_age + 550,
        }
        states.append(state.replace(map=floor, **ladders, **plants))
    state = jax.tree.map(lambda *x: jnp.stack(x), *states)
    step = jax.jit(jax.vmap(lambda *x: env.step(*x)[0]))
    craftax_step = jax.jit(jax.vmap(lambda state, action, key: env.game.step_env(key, state, action, env.params)[1:3]))
    change_counts, samples = dict.fromkeys(["player_level", "map", "item_map", "mob_map", "light_map"], 0), []
    for time, key in enumerate(jax.random.split(KEY, 200)):
        inputs = state, jax.random.randint(key, (24,), 0, 43), jax.random.split(key, 24)
        next_state, (expected, reward) = step(*inputs), craftax_step(*inputs)
        assert_states_equal(next_state, expected)
        assert_close(jax.vmap(env.compute_reward)(*inputs[:2], next_state), reward)
        for name in change_counts:
            change_counts[name] += (getattr(next_state, name) != getattr(state, name)).any()
        samples += [(inputs, expected)] if time % 10 == 0 else []
        state = next_state
    assert min(change_counts.values()) > 2
    assert_fused_step_equals(env, *jax.tree.map(lambda *x: jnp.concatenate(x), *samples))


def assert_states_equal(state, expected):
    assert (state.state_rng == expected.state_rng).all()
    assert_close(state.replace(state_rng=None), expected.replace(state_rng=None))


def assert_fused_step_equals(env, inputs, expected):
    with backend.kernel_target("gpu"):  # without jit, since XLA takes many minutes to compile this for a CPU
        assert_states_equal(jax.vmap(env.compute_step)(*inputs)[0], expected)


@pytest.mark.slow
def test_fused_classic_step_equals_craftax_step():
    env = make("craftax-classic").env
    states = [
        *collect_random_states("craftax-classic"),
        *(construct_state("craftax-classic", seed) for seed in range(200)),
    ]
    states = jax.tree.map(lambda *x: jnp.stack(x), *states)
    inputs = states, jax.random.randint(KEY, (300,), 0, 17), jax.random.split(KEY, 300)
    craftax_step = jax.jit(jax.vmap(lambda state, action, key: env.game.step_env(key, state, action, env.params)[1:3]))
    expected, reward = craftax_step(*inputs)
    assert_fused_step_equals(env, inputs, expected)
    assert_close(jax.vmap(env.compute_reward)(*inputs[:2], expected), reward)


def test_classic_can_be_seen_as_pixels():
    task, state = make("craftax-classic-pixels"), collect_random_states("craftax-classic")[5]
    image = jax.jit(task.env.observe)(state)
    assert (image.shape, image.dtype, task.goals.names) == (
        (63, 63, 3),
        "uint8",
        make("craftax-classic").goals.names,
    )
    assert (image != jax.jit(task.env.observe)(collect_random_states("craftax-classic")[9])).any()


def test_a_goals_features_are_the_entries_that_satisfy_it():
    goals = make("craftax").goals
    features = jax.tree.map(
        lambda x: x[np.array([goals.index("inventory/wood_10-14"), goals.index("block_map/TREE_up")])], goals.features
    )
    assert np.argwhere(features["others"].dense()).tolist() == [[0, n] for n in range(10, 15)]
    assert np.argwhere(features["map"].dense()).tolist() == [
        [1, 3, 5, import_game_module("craftax", "constants").BlockType.TREE.value]
    ]


@pytest.mark.parametrize("recipe", leo.run.RECIPES[:7])
def test_the_paper_presets_trace_on_the_full_game_without_an_array_of_all_values(recipe):
    recipe = leo.run.find_recipe(recipe)
    settings, task = recipe.configure(env="craftax", preset="paper"), make("craftax")
    rollout = make_rollout(task, settings)

    def update(key):
        agent = recipe.build(task, settings, key)
        return agent.learn(rollout.collect(agent, *rollout.start(agent), 0.0, key)[2], 0.0, key)[1]

    shapes = set(re.findall(r"\w+\[([\d,]+)\]", str(jax.make_jaxpr(update)(KEY))))
    largest = max(np.prod([int(n) for n in shape.split(",")]) for shape in shapes)
    assert 1024 * 1024 <= largest < 1024 * 32 * 512 * 43 / 4


@pytest.mark.long
def test_classic_trains_evaluates_and_renders_a_gif(tmp_path):
    from PIL import Image

    sizes = {"width": 16, "num_envs": 8, "minibatch_size": 64, "conv_features": 4, "normalise_inputs": True}
    agent = leo.train("leo_pqn", make("craftax-classic"), steps=1e3, out=tmp_path / "run", goals="block_map/*", **sizes)
    success = agent.evaluate(episodes=1, max_steps=8).per_goal
    assert success["block_map/GRASS_left"] == 1 and success["block_map/DIAMOND_left"] == 0
    leo.pictures.gif(agent, tmp_path / "a.gif", "block_map/DIAMOND_left", max_steps=3)
    assert Image.open(tmp_path / "a.gif").n_frames == 4
    assert agent.task.env.painter("block_map/GRASS_up") is agent.task.env.painter()  # building one takes seconds
    assert jnp.isfinite(leo.run.RunDirectory(tmp_path / "run").read_records()[-1]["loss"])
