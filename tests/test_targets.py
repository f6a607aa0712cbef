"""Targets and relabelling, against hand-worked values and NumPy loops."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, Chain, ConstantActionAgent, assert_close, list_arrays, make_stream

from leo import UsageError, agents, losses, nets
from leo.agents import PPO, AllGoalsTD, GoalTD, PolicyNotes, Rollout

GOALS = nets.GoalFeatures(4)
TRAJECTORY = np.eye(4)[1:, None]  # s0 → s1 → s2 → s3, in one environment


def make_networks(example):
    trunk = nets.MLPTrunk(GOALS.join(example), 8, 1, key=KEY)
    leo = nets.AllGoalsQ(nets.MLPTrunk(example, 8, 1, key=KEY), 4, 2, key=KEY)
    return leo, nets.GoalQ(trunk, GOALS, 2, key=KEY), nets.ActorCritic(trunk, GOALS, 2, key=KEY)


def make_constant_networks():
    """Networks whose every value is 0.5."""
    return jax.tree.map(lambda x: 0 * x if eqx.is_inexact_array(x) else x, make_networks(jnp.zeros(1)))


def test_truncation_bootstraps_and_termination_does_not():
    stream, (leo, uvfa, critic) = (
        make_stream(np.zeros((1, 2, 4)), terminated=[[0, 1]], truncated=[[1, 0]]),
        make_constant_networks(),
    )
    reward, discount = GoalTD(0.9).rows(uvfa, stream, KEY).target
    advantage = PPO(0.9).rows(critic, stream, PolicyNotes(jnp.zeros((1, 2)), jnp.zeros((1, 2)))).target.advantage
    leo_target = AllGoalsTD(0.9).rows(leo, stream, jnp.ones((1, 2, 4))).target.returns[:, 0]
    for target in (leo_target, reward + 0.5 * discount, GoalTD(0.9, 0.5).rows(uvfa, stream, KEY).target, advantage):
        np.testing.assert_allclose(target, [0.45, 0])


@pytest.mark.parametrize("lambda_", [0, 0.5, 1])
def test_rollout_and_targets_equal_a_numpy_loop(lambda_):
    class RandomAgent(ConstantActionAgent):
        def act(self, obs, goal, progress, key):
            return jax.random.randint(key, goal.shape, 0, 2), None

    task = Chain(4, limit=4, terminal_last_cell=True, random_start=True).task()
    rollout, (leo, uvfa, critic) = Rollout(task, 5, 12), make_networks(task.example_obs)
    stream = jax.jit(lambda: rollout.collect(RandomAgent(), *rollout.start(), 0.0, KEY)[2])()
    assert stream.terminated.any() and stream.truncated.any()
    goal, cell, terminated, ended = map(
        np.asarray, (stream.goal, stream.next_obs["cell"].index, stream.terminated, stream.ended)
    )

    def compute_returns(goal, value, cut_traces=False):
        returns, trace = np.zeros((12, 5)), np.full((12, 5), float(lambda_))
        if cut_traces:
            one_step = np.where(cell == goal, 1, 0.9 * value * ~terminated)
            trace[:-1] *= np.exp(-np.maximum(1 - one_step[1:] / value[:-1], 0) / 0.1)
        for env, time in np.ndindex(5, 12):
            t = 11 - time
            continues = t < 11 and not ended[t, env] and goal[t + 1, env] == goal[t, env]
            bootstrap = value[t, env] + (trace[t, env] * (returns[t + 1, env] - value[t, env]) if continues else 0)
            returns[t, env] = 1 if cell[t, env] == goal[t, env] else 0 if terminated[t, env] else 0.9 * bootstrap
        return returns.ravel()

    targets = AllGoalsTD(0.9, lambda_).rows(leo, stream, jax.vmap(leo.values)(stream.obs)).target.returns
    next_q = np.asarray(jax.vmap(leo)(stream.next_obs))
    for g in range(4):
        np.testing.assert_allclose(
            targets[:, g], compute_returns(np.full((12, 5), g), next_q[:, :, g].max(-1), True), atol=1e-6
        )

    next_value = np.asarray(jax.vmap(uvfa)(stream.next_obs, stream.goal).max(-1))
    target = GoalTD(0.9, lambda_).rows(uvfa, stream, KEY).target
    target = target if lambda_ else target[0] + target[1] * next_value.ravel()
    np.testing.assert_allclose(target, compute_returns(goal, next_value), atol=1e-6)

    value, next_value = (jax.vmap(critic)(obs, stream.goal)[1] for obs in (stream.obs, stream.next_obs))
    advantage = PPO(0.9, lambda_).rows(critic, stream, PolicyNotes(value, value)).target.advantage
    np.testing.assert_allclose(advantage + value.ravel(), compute_returns(goal, np.asarray(next_value)), atol=1e-6)


@pytest.mark.parametrize("progress, lambda_", [(None, 0.8), (0.75, 0.8), (0.825, 0.4), (0.9, 0), (0.99, 0)])
def test_lambda_is_annealed_to_zero_by_the_streams_progress(progress, lambda_):
    stream = replace(make_stream([[[0, 0, 0, 0]], [[1, 0, 0, 0]]]), progress=progress)
    leo, uvfa, _ = make_constant_networks()
    annealed, constant = (pytest.approx(0.9 * ((1 - x) * 0.5 + x)) for x in (lambda_, 0.8))
    assert AllGoalsTD(0.9, 0.8).rows(leo, stream).target.returns[0, 0] == annealed
    assert AllGoalsTD(0.9, 0.8, correct_lambda_bias=False).rows(leo, stream).target.returns[0, 0] == constant
    assert GoalTD(0.9, 0.8).rows(uvfa, stream, KEY).target[0] == constant


@pytest.mark.parametrize("replayed, correct, trace", [(0, True, 0.8 * np.exp(-1)), (1, True, 0.8), (0, False, 0.8)])
def test_traces_are_cut_only_in_streams_without_replay(replayed, correct, trace):
    stream = replace(make_stream(np.zeros((2, 1, 4))), replayed=replayed)
    objective = AllGoalsTD(0.9, 0.8, correct_lambda_bias=correct)
    returns = objective.rows(make_constant_networks()[0], stream).target.returns
    np.testing.assert_allclose(returns[0], 0.9 * ((1 - trace) * 0.5 + trace * 0.45), rtol=1e-5)


def sample_goal_sets(relabeller, stream):
    """The relabelled goals with positive weight, for each step of the first environment."""
    labels = relabeller(stream, KEY)
    return [
        set(np.asarray(g)[np.asarray(w) > 0].tolist())
        for g, w in zip(labels.goal[:, 0], labels.weight[:, 0], strict=True)
    ]


def test_relabellers_sample_goals_achieved_at_or_after_each_step():
    stream = make_stream(TRAJECTORY)
    assert sample_goal_sets(agents.AchievedGoals(50), stream) == [{1}, {2}, {3}]
    assert sample_goal_sets(agents.FutureGoals(50), stream) == [{1, 2, 3}, {2, 3}, {3}]
    assert sample_goal_sets(agents.FinalGoals(50), stream) == [{3}, {3}, {3}]
    assert sample_goal_sets(agents.RandomGoals(50), stream) == [{1, 2, 3}] * 3
    assert sample_goal_sets(agents.EveryGoal(), stream) == [{0, 1, 2, 3}] * 3
    assert sample_goal_sets(agents.FutureGoals(50, per_trajectory=True), stream) == [{1, 2, 3}, {2, 3}, {3}]


def test_discounted_goals_are_geometric_within_the_trajectory():
    goal = agents.DiscountedGoals(20_000, gamma=0.5)(make_stream(TRAJECTORY), KEY).goal[0, 0]
    np.testing.assert_allclose(np.bincount(goal) / 20_000, np.array([0, 4, 2, 1]) / 7, atol=0.01)


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_relabelling_stops_at_a_reset(end):
    stream = make_stream(TRAJECTORY, **{end: [[0], [1], [0]]})
    assert sample_goal_sets(agents.FutureGoals(50), stream) == [{1, 2}, {2}, {3}]
    assert sample_goal_sets(agents.FinalGoals(50), stream) == [{2}, {2}, {3}]
    goal = agents.RandomGoals(50, per_trajectory=True)(stream, KEY).goal
    assert (goal[0] == goal[1]).all() and (goal[1] != goal[2]).any()


def test_relabelled_targets():
    stream, uvfa = make_stream(TRAJECTORY), make_constant_networks()[1]
    assert GoalTD(0.9, 0.5, relabeller=agents.AchievedGoals()).rows(uvfa, stream, KEY).target.tolist() == [1, 1, 1]
    final = GoalTD(0.9, relabeller=agents.FinalGoals()).rows(uvfa, stream, KEY)
    assert final.goal.tolist() == [3, 3, 3] and final.target[0].tolist() == [0, 0, 1]


def test_a_step_that_achieved_nothing_gets_no_weight():
    assert sample_goal_sets(agents.AchievedGoals(), make_stream([[[0, 0, 0, 0]], [[0, 0, 1, 0]]])) == [set(), {2}]


def test_rows_copy_no_observation():
    stream = make_stream(TRAJECTORY, obs=np.ones((3, 1, 1000)))
    rows = GoalTD(0.9, relabeller=agents.hindsight("mixed", 8, 0.5)).rows(make_constant_networks()[1], stream, KEY)
    assert {x.shape for x in jax.tree.leaves(rows)} == {(27,)}


@pytest.mark.parametrize("count, fraction, kind", [(2, 0.9, "achieved"), (1, 1.0, "achieved"), (2, 0.1, "random")])
def test_a_mix_that_rounds_to_one_kind_raises(count, fraction, kind):
    with pytest.raises(UsageError, match=f"no {kind} goals"):
        agents.hindsight("mixed", count, fraction)


def make_random_stream(length=5, envs=3):
    random = np.random.default_rng(0)
    obs = random.normal(size=(length + 1, envs, 2)).astype("f")
    stream = make_stream(
        random.random((length, envs, 4)) < 0.3, random.integers(4, size=(length, envs)), obs=obs[:-1], next_obs=obs[1:]
    )
    return replace(stream, action=jnp.asarray(random.integers(2, size=(length, envs))))


def compute_loss_and_gradient(loss, network, stream, rows):
    return eqx.filter_value_and_grad(lambda n: loss(n, stream.take(rows))[0])(network)


def test_untuned_objective_equals_all_goals_loss_in_value_and_gradient():
    stream, network = (
        make_random_stream(),
        nets.AllGoalsQ(nets.MLPTrunk(jnp.ones(2), 8, 1, key=KEY), 4, 2, initial_value=None, key=KEY),
    )
    objective = AllGoalsTD(0.9, 0.0, agents.squared_error, action_gap=0, inverse_value_exponent=0)

    def compute_reference_loss(network):
        q, next_q = (jax.vmap(network)(obs) for obs in (stream.obs, stream.next_obs))
        reward = stream.outcome.achieved
        return losses.all_goals_loss(q, stream.action, reward, 0.9 * ~reward, next_q)

    actual = compute_loss_and_gradient(objective.loss, network, stream, objective.rows(network, stream))
    assert_close(actual, eqx.filter_value_and_grad(compute_reference_loss)(network), 1e-6)


def test_action_gap_and_inverse_value_weight_equal_hand_worked_gradients():
    network = make_constant_networks()[0]
    target = AllGoalsTD(0.9).rows(
        network, stream := make_stream(np.zeros((1, 1, 4))), jnp.array([[[0.5, 0.7, 0.99, 0.24]]])
    )
    grads = compute_loss_and_gradient(
        AllGoalsTD(0.9, action_gap=0.5, inverse_value_exponent=1).loss, network, stream, target
    )[1]
    targets = np.array([0.45, 0.45 - 0.1, 0.45 - 0.245, 0.45])
    np.testing.assert_allclose(grads.head.bias[0], (0.5 - targets) / np.array([0.51, 0.71, 1, 0.25]) / 4, rtol=1e-5)


def test_objectives_bootstrap_from_the_target_network():
    stream = make_stream(np.zeros((2, 1, 4)))
    leo, uvfa = (
        eqx.tree_at(lambda pair: pair.online, nets.WithTarget(target_network, 0.1), online)
        for target_network, online in zip(make_constant_networks()[:2], make_networks(jnp.zeros(1)), strict=False)
    )
    stored_values = jax.vmap(leo.values)(stream.obs)
    assert stored_values.max() < 0.03
    np.testing.assert_allclose(AllGoalsTD(0.9).rows(leo, stream, stored_values).target.returns, 0.45)
    np.testing.assert_allclose(GoalTD(0.9, 1e-9).rows(uvfa, stream, KEY).target, 0.45)
    objective = GoalTD(0.9, regression=lambda out, target, weight, bounded: target.mean())
    assert objective.loss(uvfa, stream.take(objective.rows(uvfa, stream, KEY)))[0] == pytest.approx(0.45)


@pytest.mark.parametrize("student", [1, 2])
def test_cloning_and_distillation_add_their_terms_to_the_student_loss(student):
    stream, (teacher, *_) = make_random_stream(), make_networks(jnp.ones(2))
    stream, student = replace(stream, seen=jnp.arange(4) == 2), make_networks(jnp.ones(2))[student]
    obs, goal = stream.obs.reshape(-1, 2), stream.goal.ravel()
    q = np.asarray(teacher.for_goal(obs, goal))
    loss, rows = agents.Cloning(2.0).add_to(lambda *_: (1.0, {}), stream.rows(None), jnp.asarray(q), 0.25)
    cloned = 1 - 0.75 * 2 * np.asarray(jax.nn.log_softmax(student.logits(obs, goal)))[np.arange(15), q.argmax(1)].mean()
    assert loss(student, stream.take(rows))[0] == pytest.approx(cloned, rel=1e-5)

    loss, rows = agents.Distillation(agents.Ramp(3, 3)).add_to(loss, rows, teacher, stream, 0.25, KEY)
    q, (logits, value) = np.asarray(teacher(obs)[:, 2]), jax.device_get(student.outputs(obs, jnp.full(15, 2)))
    if isinstance(student, nets.GoalQ):
        term = (np.logaddexp(0, logits) - q * logits).mean()
    else:
        term = (np.logaddexp(*logits.T) - logits[np.arange(15), q.argmax(1)] + 0.5 * (value - q.max(1)) ** 2).mean()
    assert loss(student, stream.take(rows))[0] == pytest.approx(cloned + 3 * term, rel=1e-5)


def test_td3_loss_and_gradients_equal_hand_worked_values():
    class LinearControl(nets.Control):
        """The actor outputs `actor_output`, and critic i outputs `intercept[i] + slope[i] * action`."""

        actor_output: jax.Array
        intercept: jax.Array
        slope: jax.Array
        bounded: bool = False

        def act(self, obs, goal):
            return jnp.tanh(self.actor(obs, goal)[:, 0])

        def actor(self, obs, goal):
            return jnp.full((len(goal), 1, 1), self.actor_output)

        def critics(self, obs, goal, action):
            return [self.intercept[i] + self.slope[i] * action[..., 0] for i in range(2)]

    online = LinearControl(jnp.array(0.3), jnp.array([1.0, 2.0]), jnp.array([0.5, -1.0]))
    target_network = LinearControl(jnp.arctanh(0.5), jnp.array([4.0, 3.0]), jnp.array([1.0, 2.0]))
    pair = eqx.tree_at(lambda pair: pair.online, nets.WithTarget(target_network, 0.1), online)
    stream = replace(make_stream(np.zeros((1, 1, 1))), action=jnp.full((1, 1, 1), 0.2))
    objective = agents.TD3(0.5, smoothing=0.0, action_penalty=0.1)
    value, grads = compute_loss_and_gradient(objective.loss, pair, stream, objective.all_goals_rows(stream, KEY))
    errors = np.array([1.1, 1.8]) - 0.5 * min(4.5, 4.0)
    assert value == pytest.approx(0.5 * (errors**2).sum() + 0.1 * 0.3**2 - (1 + 0.5 * np.tanh(0.3)), rel=1e-5)
    assert_close(grads.online, (np.array(0.2 * 0.3 - 0.5 / np.cosh(0.3) ** 2), errors, 0.2 * errors))
    assert not any(x.any() for x in list_arrays(grads.lagging))


class IncompleteObjective(agents.Objective[None]):
    gamma: float

    def rows(self, stream):
        return stream.rows(None)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: AllGoalsTD(0.9, action_gap=1.5), "action_gap must lie in"),
        (lambda: IncompleteObjective(0.9), "^IncompleteObjective has no attribute 'loss'"),
        (lambda: type("NoGamma", (agents.Objective,), {"rows": id, "loss": id})(), "has no attribute 'gamma'"),
        (lambda: agents.TD3(1.5), "gamma must lie in"),
        (lambda: GoalTD(0.9, 0.5, True), "must be a function"),
        (lambda: agents.cross_entropy(*[jnp.ones((1, 1))] * 3, False), "real rewards"),
        (
            lambda: PPO(0.9).rows(
                make_constant_networks()[2], replace(make_random_stream(), replayed=1), PolicyNotes(0, 0)
            ),
            "played",
        ),
    ],
)
def test_invalid_objective_arguments_raise_usage_errors(call, message):
    with pytest.raises(UsageError, match=message):
        call()
