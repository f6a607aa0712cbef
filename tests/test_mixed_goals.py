"""Networks and objectives on goal sets that mix binary and real-reward goals, and the validation of networks."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from support import KEY, make_stream

from leo import UsageError, agents, nets

MASK = (True, True, True, False)
GOALS, GOAL, OBS = nets.GoalFeatures(4), jnp.arange(4), jnp.ones((4, 1))


def make_network(network_type, **options):
    options = {"bounded": MASK, "key": KEY} | options
    example = GOALS.join(OBS[0])
    trunk, uvfa_trunk = (nets.MLPTrunk(x, 8, 1, key=KEY) for x in (OBS[0], example))
    match network_type:
        case nets.AllGoalsQ:
            return nets.AllGoalsQ(trunk, 4, 2, **options)
        case nets.AllGoalsControl:
            return nets.AllGoalsControl([trunk] * 3, 4, 2, **options)
        case nets.GoalControl:
            critic_trunk = nets.MLPTrunk((example, jnp.zeros(2)), 8, 1, key=KEY)
            return nets.GoalControl([uvfa_trunk, critic_trunk, critic_trunk], GOALS, 2, **options)
    return network_type(uvfa_trunk, GOALS, 2, **options)


def make_constant_network(network_type):
    """A network whose outputs are all 0, so that binary goals have value 0.5 and the real-reward goal has value 0."""
    return jax.tree.map(lambda x: 0 * x if eqx.is_inexact_array(x) else x, make_network(network_type))


def test_only_binary_goals_pass_through_the_sigmoid():
    network = make_network(nets.AllGoalsQ, initial_value=None)
    logits = np.asarray(network.logits(OBS))
    expected = np.where(np.array(MASK)[:, None], special.expit(logits), logits)
    np.testing.assert_allclose(network(OBS), expected, atol=1e-6)
    for q, values in (network.for_goal_and_values(OBS, GOAL), (network.for_goal(OBS, GOAL), network.values(OBS))):
        np.testing.assert_allclose(q, expected[GOAL, GOAL], atol=1e-6)
        np.testing.assert_allclose(values, expected.max(axis=-1), atol=1e-6)


def test_both_kinds_of_goal_start_at_initial_value():
    control = make_network(nets.GoalControl, initial_value=0.2)
    maps = jnp.ones((1, 2, 2, 1))
    for values in (
        make_network(nets.AllGoalsQ, initial_value=0.2)(OBS),
        make_network(nets.GoalQ, initial_value=0.2)(OBS, GOAL),
        make_network(nets.ActorCritic, initial_value=0.2)(OBS, GOAL).value,
        make_network(nets.AllGoalsControl, initial_value=0.2).values(OBS),
        nets.to_value(control.critics(OBS, GOAL, jnp.zeros((4, 1, 2)))[0], control.get_bounded(GOAL)),
        nets.QMap(maps[0], 4, 2, reach=0, bounded=MASK, initial_value=0.2, key=KEY)(maps),
    ):
        np.testing.assert_allclose(values, 0.2, atol=0.04)


def test_a_uniform_mask_is_equivalent_to_a_bool():
    assert [make_network(nets.GoalQ, bounded=(x,) * 4).bounded for x in (True, False)] == [True, False]


def test_only_binary_goals_get_lambda_returns():
    stream = make_stream([[[0, 0, 0, 0]] * 2, [[1, 1, 1, 1]] * 2], goal=[[0, 3]] * 2)
    binary, real = 0.9 * (0.5 * 0.5 + 0.5 * 1), 0
    rows = agents.AllGoalsTD(0.9, 0.5).rows(make_constant_network(nets.AllGoalsQ), stream)
    np.testing.assert_allclose(rows.target.returns[0], [binary] * 3 + [real])
    rows = agents.GoalTD(0.9, 0.5).rows(make_constant_network(nets.GoalQ), stream, KEY)
    np.testing.assert_allclose(rows.target[:2], [binary, real])


def test_uvfa_and_td3_losses_use_cross_entropy_for_binary_goals_and_squared_error_for_others():
    stream = make_stream(np.ones((1, 4, 4)), goal=[[0, 1, 2, 3]])
    expected = (3 * np.log(2) + 0.5) / 4
    network, objective = make_constant_network(nets.GoalQ), agents.GoalTD(0.9, regression=agents.cross_entropy)
    assert objective.loss(network, stream.take(objective.rows(network, stream, KEY)))[0] == pytest.approx(expected)

    stream, objective = replace(stream, action=jnp.zeros((1, 4, 2))), agents.TD3(0.9)
    for network_type, rows in (
        (nets.AllGoalsControl, objective.all_goals_rows(stream, KEY)),
        (nets.GoalControl, objective.rows(stream, agents.Commanded()(stream, KEY), KEY)),
    ):
        network = nets.WithTarget(make_constant_network(network_type), 0.1)
        metrics = eqx.filter_jit(objective.loss)(network, stream.take(rows))[1]
        assert metrics["critic_loss"] == pytest.approx(2 * expected)


def test_ppo_loss_is_independent_of_the_real_reward_scale():
    objective, stream = agents.PPO(0.9), make_stream(np.eye(4)[None], goal=[[0, 1, 0, 3]])

    def compute_loss(scale):
        network = eqx.tree_at(lambda x: x.real_offset, make_constant_network(nets.ActorCritic), jnp.array(2.0 * scale))
        reward = jnp.asarray(np.eye(4)[None] * [1, 1, 1, scale], float)
        scaled = replace(stream, outcome=replace(stream.outcome, reward=reward))
        notes = jax.tree.map(lambda x: x[None], objective.act(network, OBS, stream.goal[0], KEY)[1])
        return float(objective.loss(network, scaled.take(objective.rows(network, scaled, notes)))[0])

    assert compute_loss(1000) == pytest.approx(compute_loss(1), rel=1e-5)


class ZeroNetwork(nets.AllGoalsNetwork):
    shape: tuple[int, ...]
    bounded: bool | tuple[bool, ...] = MASK

    def logits(self, obs):
        return jnp.zeros((len(obs), *self.shape))


@pytest.mark.parametrize(
    "make_invalid, message",
    [
        (lambda: ZeroNetwork((4, 3)), r"returns shape \[4, 4, 3\].*\[batch, goals, actions\] = \[4, 4, 2\]"),
        (lambda: nets.WithTarget(ZeroNetwork((5, 2)), 0.1), r"\[batch, goals, actions\]"),
        (lambda: ZeroNetwork((2, 4)), r"\[batch, goals, actions\]"),
        (lambda: ZeroNetwork((4, 2), True), "sigmoid to goals with real rewards"),
        (lambda: ZeroNetwork((4, 2), (True, False)), "2 entries, but the task has 4 goals"),
        (lambda: make_network(nets.GoalQ, bounded=True), "GoalQ applies a sigmoid"),
    ],
)
def test_a_network_that_does_not_match_its_task_raises(make_invalid, message):
    with pytest.raises(UsageError, match=message):
        nets.validate_networks({"network": make_invalid()}, MASK, 2, OBS)


@pytest.mark.parametrize("network_type", [nets.AllGoalsQ, nets.ActorCritic, nets.AllGoalsControl, nets.GoalControl])
def test_validation_checks_the_action_count_of_a_learners_network(network_type):
    def validate(num_actions):
        learner = agents.Learner(make_network(network_type), agents.soap())
        nets.validate_networks(learner, MASK, num_actions, OBS)

    eqx.filter_eval_shape(validate, 2)
    with pytest.raises(UsageError, match=r"actions\] = \[4, (4, )?3\]"):
        eqx.filter_eval_shape(validate, 3)
