"""The continuous recipes whose critics compare embeddings, against NumPy loops."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from support import KEY, list_arrays, make_stream
from test_learning import train_agent

import leo
from leo import agents, nets

RANDOM = np.random.default_rng(0)
OBS, ACTION = RANDOM.normal(size=(6, 1, 2)).astype("f"), RANDOM.uniform(-1, 1, (5, 1, 2)).astype("f")
STREAM = replace(make_stream(np.eye(5)[:, None], obs=OBS[:-1], next_obs=OBS[1:]), action=jnp.asarray(ACTION))


def make_network(network_type):
    def make_trunk(example, key):
        return nets.MLPTrunk(example, 8, 1, key=key)

    network = network_type(make_trunk, jnp.zeros(2), nets.GoalFeatures(5), 2, 3, key=KEY)
    random = np.random.default_rng(1)
    return jax.tree.map(lambda x: x + 0.3 * random.normal(size=x.shape) if eqx.is_inexact_array(x) else x, network)


def compute_distance(x, y):
    return np.sqrt(((np.asarray(x) - np.asarray(y)) ** 2).sum(axis=-1) + 1e-3)


def get_modules_with_gradient(loss, network, term):
    grads = eqx.filter_jit(eqx.filter_grad(lambda network: loss(network)[1][term]))(network)
    return {name for name, x in vars(grads).items() if any(leaf.any() for leaf in list_arrays(x))}


@pytest.mark.parametrize("bc_weight", [0, 2])
def test_the_metric_losses_equal_a_numpy_loop_and_update_separate_modules(bc_weight):
    network, objective = (
        make_network(nets.FactoredValues),
        agents.AllGoalsMetric(0.9, 0.5, 0.8, 0.1, bc_weight, arrival_weight=0.25),
    )
    columns = objective.columns(STREAM, KEY)
    batch = STREAM.take(eqx.filter_jit(objective.rows)(network, STREAM, columns, KEY))
    states, goals = np.asarray(network.state(jnp.asarray(OBS[:, 0]))), np.asarray(network.embed_goals(columns))
    values = np.exp(-compute_distance(states[:, None], goals[None]))
    returns = values.copy()
    for t in reversed(range(5)):
        returns[t] = np.where(np.arange(5) == t, 1, 0.9 * (values[t + 1] + returns[t + 1]) / 2)
    error = np.log(returns[:5] / values[:5])
    assert error.min() < 0 < error.max()
    action = np.asarray(network.act(batch.obs, batch.goal))
    steps = [np.asarray(network.pair((batch.obs, jnp.asarray(x)))) for x in (ACTION[:, 0], action)]
    gain = 10 * (compute_distance(states[:5], goals[batch.goal]) - compute_distance(states[1:], goals[batch.goal]))
    awr_weight = special.softmax(3 * gain.clip(-1, 1))
    expected = {
        "value_loss": 10 * (np.where(error > 0, 0.8, 0.2) * special.huber(0.3, error) * (1 + 1.25 * np.eye(5))).mean(),
        "step_loss": ((steps[0] - np.diff(states, axis=0)) ** 2).sum(axis=1).mean(),
        "actor_loss": 10 * compute_distance(states[:5] + steps[1], goals[batch.goal]).mean()
        + 0.1 * (np.arctanh(action) ** 2).mean()
        + bc_weight * awr_weight @ ((action - ACTION[:, 0]) ** 2).mean(axis=1),
    }
    total, metrics = eqx.filter_jit(objective.loss)(network, batch, columns)
    assert metrics == pytest.approx(expected, rel=1e-3) and total == pytest.approx(sum(expected.values()), rel=1e-3)
    modules = [
        get_modules_with_gradient(lambda x: objective.loss(x, batch, columns), network, term) for term in expected
    ]
    assert modules == [{"state", "target"}, {"pair"}, {"actor"}]
    assert replace(objective, max_goals=2).columns(STREAM, KEY).shape == (2,)
    assert set(objective.columns(replace(STREAM, seen=jnp.arange(5) > 2), KEY).tolist()) == {3, 4}


def test_half_of_the_actor_goals_are_near_and_the_rest_uniform():
    network, objective = make_network(nets.FactoredValues), agents.AllGoalsMetric(0.9, near_goals=0.5)
    goals = jax.vmap(lambda key: objective.rows(network, STREAM, jnp.arange(5), key).goal)(jax.random.split(KEY, 2000))
    frequencies = (np.asarray(goals)[..., None] == np.arange(5)).mean(axis=0)
    np.testing.assert_allclose(frequencies, 0.5 * np.eye(5) + 0.1, atol=0.04)  # step i achieves goal i


def test_the_contrastive_losses_equal_a_numpy_loop_and_update_separate_modules():
    network, objective = make_network(nets.ContrastiveControl), agents.Contrastive(0.9)
    batch = STREAM.take(eqx.filter_jit(objective.rows)(STREAM, KEY))
    assert (batch.goal >= np.arange(5)).all()
    goals = np.asarray(network.embed_goals(batch.goal))
    logits = -compute_distance(network.pair((batch.obs, batch.action))[:, None], goals[None])
    critic = -np.diag(special.log_softmax(logits, axis=1)) + 0.1 * special.logsumexp(logits, axis=1) ** 2
    mean, action = network.act(batch.obs, batch.goal), network.sample(batch.obs, batch.goal, batch.target)[0]
    std = (np.arctanh(action) - np.arctanh(mean)) / np.asarray(batch.target)
    density = stats.norm.pdf(np.arctanh(action), np.arctanh(mean), std) / (1 - np.asarray(action) ** 2)
    entropy = -np.log(density).sum(axis=1).mean()
    actor = (
        compute_distance(network.pair((batch.obs, action)), goals).mean() - np.exp(network.log_temperature) * entropy
    )
    expected = {"critic_loss": critic.mean(), "actor_loss": actor, "entropy": entropy}
    assert eqx.filter_jit(objective.loss)(network, batch)[1] == pytest.approx(expected, rel=1e-3)
    modules = [
        get_modules_with_gradient(lambda x: objective.loss(x, batch), network, term)
        for term in ("critic_loss", "actor_loss")
    ]
    assert modules == [{"pair", "target"}, {"actor"}]


@pytest.mark.slow
@pytest.mark.parametrize("recipe, min_success", [("leo_metric", 0.9), ("crl", 0.7)])
def test_recipe_learns_the_point_maze(recipe, min_success, optimised):
    task = leo.envs.make("point-maze")
    assert (
        leo.evaluate(task, train_agent(recipe, task, steps=3e4, width=64).policies(1.0)["actor"]).mean_success
        > min_success
    )


def test_leo_metric_raises_for_real_rewards(tmp_path):
    task = leo.envs.Task(leo.envs.PointMaze(), leo.goals.GoalSet.from_rewards(["x"], lambda s: s.position[:1]))
    with pytest.raises(leo.UsageError, match="leo_td3"):
        leo.train("leo_metric", task, out=tmp_path)


def test_the_ends_of_the_long_maze_are_200_steps_compute_distance():
    env = leo.envs.LongMaze()
    corners, step = env.floor.squares + 0.5, jax.jit(env.step)
    state, steps = env.reset(jax.random.key(0))._replace(position=jnp.asarray(corners[0])), 0
    for corner in corners[1:]:
        while np.abs(direction := corner - np.asarray(state.position)).max() > 0.6:
            state, steps = step(state, jnp.asarray(direction / np.abs(direction).max()), KEY)[0], steps + 1
            assert steps < env.episode_steps
    assert steps > 200 and len(env.task().goals) == 196
