"""Pixels, random mazes and the Q-map."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse import csgraph
from support import KEY, assert_close
from test_learning import train_agent

import leo
from leo import nets
from leo.envs.gridworld import MOVES, GridState
from leo.nets.q_map import propagate_values


def compute_distances(is_open):
    """The distances between a maze's cells."""
    size, links = len(is_open), np.zeros((len(is_open) ** 2,) * 2)
    for row, column, direction in np.argwhere(is_open):
        links[row * size + column, np.ravel_multi_index(tuple((row, column) + MOVES[1 + direction]), (size, size))] = 1
    assert (links == links.T).all()
    return csgraph.shortest_path(links)


@pytest.mark.parametrize("walls, passages", [(1, 24), (0, 40)])
def test_each_random_maze_is_connected_and_its_walls_stop_the_agent(walls, passages):
    env = leo.envs.RandomMaze(5, walls)
    states = jax.vmap(env.reset)(jax.random.split(KEY, 8))
    assert all(np.isfinite(compute_distances(x)).all() and x.sum() == 2 * passages for x in np.asarray(states.open))
    assert len(np.unique(states.open, axis=0)) == (8 if walls else 1)
    for action in range(4):
        after = jax.vmap(env.step, (0, None, None))(states, action, KEY)[0]
        free = states.open[np.arange(8), *states.place.T, action]
        np.testing.assert_array_equal(after.place, states.place + free[:, None] * MOVES[1 + action][None])
    assert env.painter("cell/1_2")(env.reset(KEY)).shape == (380, 380, 3)


def test_value_propagation_finds_shortest_paths():
    is_open = np.asarray(leo.envs.RandomMaze(6).reset(KEY).open)
    cost = np.where(is_open[..., [2, 3, 0, 1]], 1.0, 99).transpose(2, 0, 1)[..., None]
    start, exact = jnp.full((1, 6, 6, 1), -50.0).at[0, 1, 4].set(0), compute_distances(is_open)[10]
    np.testing.assert_array_equal(propagate_values(start, cost, 36).ravel(), -exact)
    np.testing.assert_array_equal(propagate_values(start, cost, 3).ravel(), np.where(exact <= 3, -exact, -50))


@pytest.mark.slow
def test_a_q_map_solves_unseen_mazes_of_another_size(optimised):
    agent = train_agent("q_map", leo.envs.RandomMaze(8).task(), steps=4e4, reach=20)
    assert leo.evaluate(leo.envs.RandomMaze(7).task(), agent.policies(1.0)["leo"], max_steps=40).mean_success > 0.9
    with pytest.raises(leo.UsageError, match="a goal for each of their cells"):
        train_agent("q_map", leo.envs.make("gridworld", size=4))


@pytest.mark.parametrize("shape, strides", [((63, 63, 3), [7]), ((210, 160, 1), [5, 2, 2]), ((17, 19, 2), [4])])
def test_images_are_encoded_by_strided_convolutions_that_equal_xlas(shape, strides):
    example = {"image": jnp.zeros(shape, "uint8"), "grid": jnp.zeros((7, 7, 3), "uint8")}
    (layers,) = nets.make_trunk(example, 8, 1, key=KEY).encoders.values()
    assert [layer.stride for layer in layers] == strides
    x, first, n = jax.random.normal(KEY, (2, *shape)), layers[0], strides[0]
    padding, kernel = [(0, -side % n) for side in shape[:2]], first.weight.reshape(n, n, shape[2], -1)
    expected = jax.lax.conv_general_dilated(x, kernel, (n, n), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))
    assert_close(eqx.filter_jit(first)(x), jax.nn.relu(jax.nn.standardize(expected, epsilon=1e-6)), 1e-4)


@pytest.mark.long
def test_a_maze_is_learned_from_its_pixels(optimised):
    task = leo.envs.make("gridworld-pixels", size=4)
    image, (row, column) = task.env.observe(GridState(3, 0)), task.env.cells[3]
    assert image.shape == (16, 16, 3) and image[4 * row, 4 * column].tolist() == [0, 114, 178]
    agent = train_agent("leo_pqn", task, steps=6e4, width=32, num_envs=16, minibatch_size=64, learning_rate=5e-3)
    assert isinstance(agent.learner.network.trunk, nets.PixelTrunk)
    assert leo.evaluate(task, agent.policies(1.0)["leo"]).mean_success > 0.95
