"""The learner, the policies, and the Dual agents against their components."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import KEY, TINY, assert_close, list_arrays, make_stream

from leo import agents, nets
from leo.agents import Learner, Ramp
from leo.run import find_recipe
from leo.settings import make_rollout, make_task


class CountingNetwork(nets.Network):
    counts: jax.Array

    def track(self, obs, goal):
        return self


def build_agent(name, **overrides):
    recipe = find_recipe(name)
    settings = recipe.configure(
        **TINY | ({"teacher": {"width": 8, "minibatch_size": 8}} if "dual" in name else {}) | overrides
    )
    task = make_task(settings)
    return recipe.build(task, settings, KEY), make_rollout(task, settings)


@eqx.filter_jit
def collect_stream(agent, rollout):
    return rollout.collect(agent, *rollout.start(agent), 0.0, KEY)[2]


@eqx.filter_jit
def update_agent(agent, stream, key=KEY):
    return agent.learn(stream, 0.0, key)[0]


@pytest.mark.parametrize("size", [10, 3, 4])
def test_each_epoch_uses_each_sample_once_scaled_by_the_schedule(size):
    stream = make_stream(np.zeros((5, 2, 1)), obs=np.arange(10).reshape(5, 2))
    learner = Learner(CountingNetwork(jnp.zeros(10)), optax.sgd(1.0), size, epochs=4, schedule=Ramp(1.0, 0.0))
    learner, _ = learner.fit(
        lambda n, b: (-(n.counts[b.obs] * b.weight).sum(), {}), stream, stream.rows(None), 0.25, KEY
    )
    assert learner.network.counts.tolist() == [3] * 10


def test_epsilon_greedy_and_action_noise():
    q, explore = jnp.tile(jnp.array([0.0, 1, 0, 0]), (20_000, 1)), agents.EpsilonGreedy(Ramp(0.8, 0.0, 0.5))
    np.testing.assert_allclose(np.bincount(explore(q, 0.25, KEY)) / 20_000, [0.1, 0.7, 0.1, 0.1], atol=0.01)
    assert (explore(q, 0.75, KEY) == 1).all()
    noisy = agents.ActionNoise(Ramp(0.1, 0.1))(q, 0.0, KEY)
    assert noisy.max() == 1 and noisy[:, 0].std() == pytest.approx(0.1, abs=0.005)


def test_q_value_mixtures():
    leo, uvfa = jnp.array([[1.0, 0.0]]), jnp.array([[0.0, 0.5]])
    assert_close(agents.LinearMix(Ramp(0.5, 0.1))(leo, uvfa, 0.5), np.array([[0.3, 0.35]]))
    assert agents.MaxMix()(leo, uvfa, 0.0).tolist() == [[1, 0.5]] and agents.MinMix()(leo, uvfa, 0.0).tolist() == [
        [0, 0]
    ]


@pytest.mark.parametrize("alpha, name, learner_name", [(0, "pqn", "student"), (1, "leo_pqn", "teacher")])
def test_dual_pqn_acts_as_one_component_at_alpha_zero_or_one(alpha, name, learner_name):
    dual, rollout = build_agent("dual_leo_pqn", alpha=alpha, epsilon_start=0.1)
    component = replace(build_agent(name, epsilon_start=0.1)[0], learner=getattr(dual, learner_name))
    opposite = replace(dual, mix=agents.LinearMix(Ramp(1 - alpha, 1 - alpha)))
    actions = [collect_stream(agent, rollout).action for agent in (dual, component, opposite)]
    assert (actions[0] == actions[1]).all() and (actions[0] != actions[2]).any()


def test_dual_ppo_without_cloning_is_ppo_and_each_auxiliary_loss_changes_the_update():
    dual, rollout = build_agent("dual_leo_ppo", clone_policy=0, clone_value=0)
    ppo = replace(build_agent("ppo")[0], learner=dual.student, objective=dual.objective)
    stream = collect_stream(dual, rollout)
    baseline = update_agent(dual, stream).student.network
    student_key = jax.random.split(KEY, 3)[1]
    assert_close(baseline, update_agent(ppo, collect_stream(ppo, rollout), student_key).learner.network, 1e-6)
    clonings = [agents.Cloning(0.1, 0), agents.Cloning(0, 1.0), agents.Cloning(0.1, 0, temperature=1.0)]
    others = [{"objective": replace(dual.objective, entropy=0.5)}, {"distillation": agents.Distillation(Ramp(1, 1))}]
    for change in [{"cloning": cloning} for cloning in clonings] + others:
        changed = update_agent(replace(dual, **change), stream).student.network
        assert max(np.abs(a - b).max() for a, b in zip(list_arrays(baseline), list_arrays(changed), strict=True)) > 1e-5


def test_target_network_is_a_polyak_average_and_is_not_trainable():
    control = nets.AllGoalsControl([nets.MLPTrunk(jnp.ones(2), 4, 1, key=KEY)] * 3, 2, 1, key=KEY)
    pair = eqx.tree_at(lambda x: x.online, nets.WithTarget(control, 0.25), jax.tree.map(lambda x: x + 1, control))
    assert_close(pair.track(jnp.ones((1, 2)), jnp.zeros(1, int)).target, jax.tree.map(lambda x: x + 0.25, control))
    assert not list_arrays(eqx.filter(pair, nets.trainable(pair)).lagging)
