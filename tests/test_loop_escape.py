"""Loop escape: detection, and its use in rollouts and evaluation."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, TINY, Chain, ConstantActionAgent

import leo
from leo.agents import LoopEscape, Rollout
from leo.backend import get_compiler_options
from leo.checks import UsageError
from leo.envs import Task
from leo.goals import GoalSampler, GoalSet
from leo.nets import OneHot
from leo.settings import make_rollout
from leo.trained.agent import TrainedAgent
from leo.trained.deduplicated import DeduplicatedPyTree

# By state. Goal 0 is commanded. Goals 2 and 3 are in the escape value range, goal 1 is above it, and goal 4 below.
VALUES = jnp.array(
    [[0.3, 0.9, 0.1, 0.7, 0], [0.4, 0.9, 0.3, 0.5, 0], [0.5, 0.9, 0.7, 0.1, 0], [0.31, 0.9, 0.1, 0.7, 0]]
)


class TableAgent(ConstantActionAgent):
    def values(self, obs):
        return VALUES[obs]


def run_loop_escape(states, steps=3, goals=None, resets=(), batch=1, agent=None, goal_set=None):
    agent = agent or TableAgent()
    loop_escape = LoopEscape(agent, steps)
    escape_state = loop_escape.init(batch, goal_set or Chain(cells=agent.values(jnp.array([0])).size).task().goals)
    times = jnp.arange(len(states))
    script = jnp.array(states), jnp.array(goals or [0] * len(states)), jnp.isin(times, jnp.array(resets, int))

    def step(escape_state, inputs):
        return loop_escape(escape_state, *(jnp.full(batch, x) for x in inputs[:3]), jax.random.fold_in(KEY, inputs[3]))

    return np.asarray(jax.lax.scan(step, escape_state, (*script, times))[1])


def get_escape_steps(*args, **options):
    return np.flatnonzero(np.isin(run_loop_escape(*args, **options), [2, 3])).tolist()


def test_revisit_starts_an_escape_to_one_goal_in_the_value_range_and_clears_the_history():
    goal = run_loop_escape([0, 1] * 6, batch=400)
    assert np.flatnonzero(goal[:, 0]).tolist() == [2, 3, 4, 7, 8, 9]
    assert (goal[2:5] == goal[2]).all() and set(goal[2]) == {2, 3}
    assert (goal[2] == 2).mean() == pytest.approx(0.5, abs=0.08)


def test_revisit_with_a_higher_value_or_a_new_goal_or_episode_is_no_loop():
    assert get_escape_steps([3, 1, 0]) == [2]
    assert (
        get_escape_steps([0, 1, 3])
        == get_escape_steps([0, 1, 0], goals=[0, 1, 1])
        == get_escape_steps([0, 1, 0], resets=[1])
        == []
    )
    assert (
        get_escape_steps([0, 1, 0, 1, 2], goals=[0, 0, 0, 1, 1]) == get_escape_steps([0, 1, 0, 1, 2], resets=[3]) == [2]
    )


def test_zero_value_goals_do_not_raise_the_match_tolerance():
    class PaddedAgent(TableAgent):
        def values(self, obs):
            return jnp.pad(VALUES[obs], ((0, 0), (0, 195)))

    assert np.flatnonzero(run_loop_escape([0, 1, 0], agent=PaddedAgent())).tolist() == [2]


def test_stall_timeout_is_twenty_steps():
    assert get_escape_steps([0] * 25) == [20, 21, 22]


def test_history_length_is_32_steps():
    assert get_escape_steps([0] + [1] * 16 + [2] * 15 + [0]) == [32]
    assert get_escape_steps([0] + [1] * 16 + [2] * 16 + [0]) == []


def test_real_reward_goals_are_neither_compared_nor_escaped_from_or_to():
    class MixedAgent(TableAgent):
        def values(self, obs):  # states 0 and 4 differ only in the real-reward values
            real = jnp.stack([0.5 + 0 * obs, -3.0 - obs], axis=1)
            return jnp.concatenate([VALUES[obs % 4], real], axis=1)

    goal_set = Chain(5).task().goals + GoalSet.from_rewards(["a", "b"], lambda state: jnp.zeros(2))
    options = {"agent": MixedAgent(), "goal_set": goal_set, "batch": 64}
    goal = run_loop_escape([0, 1, 4], **options)
    assert not goal[:2].any() and set(goal[2]) == {2, 3}
    assert (run_loop_escape([0, 1, 0], goals=[5] * 3, **options) == 5).all()


class ExactAgent(ConstantActionAgent):
    """Walks a chain of 60 cells with exact values, which differ by only 0.01 in their logarithm from cell to cell."""

    def values(self, obs):
        return 0.99 ** jnp.abs(jnp.arange(60) - obs["cell"].index[:, None])


def test_slow_progress_starts_no_escape():
    task, agent = Chain(cells=60).task(), ExactAgent()
    loop_escape, cells = LoopEscape(agent, 3), jnp.arange(59)[:, None]

    def step(escape_state, cell):
        return loop_escape(escape_state, {"cell": OneHot(cell, 60)}, jnp.array([59]), jnp.array([False]), KEY)

    assert (jax.lax.scan(step, loop_escape.init(1, task.goals), cells)[1] == 59).all()


@dataclass(frozen=True)
class StallingPolicy:
    """Stays in cell 1 when told to go to cell 3, and moves on for any other goal."""

    def __call__(self, obs, goal, key):
        return ((obs["cell"].index != 1) | (goal != 3)).astype(int)


class StallingAgent(ConstantActionAgent):
    def act(self, obs, goal, progress, key):
        return StallingPolicy()(obs, goal, key), None

    def policies(self, progress):
        return {"stalling": StallingPolicy()}

    def values(self, obs):
        return jnp.array([0, 0, 0.5, 0.9]) * 0.8 ** (3 - obs["cell"].index[:, None]) + jnp.array([0, 0, 0, 0.4])


def make_trained_agent(loop_escape_steps):
    return TrainedAgent(
        StallingAgent(), Chain(cells=4).task(), "stalling", leo.Settings(loop_escape_steps=loop_escape_steps), 0, 1
    )


def test_escape_applies_to_evaluate_and_pursue():
    assert (
        make_trained_agent(0).evaluate(1, 40).per_goal["cell/3"]
        == make_trained_agent(1).evaluate(1, 40, loop_escape_steps=0).per_goal["cell/3"]
        == 0
    )
    assert (
        make_trained_agent(1).evaluate(1, 23).per_goal["cell/3"]
        == make_trained_agent(0).evaluate(1, 23, loop_escape_steps=1).per_goal["cell/3"]
        == 1
    )
    assert make_trained_agent(1).evaluate(1, 22).per_goal["cell/3"] == 0
    assert [int(x.state["cell"]) for x in make_trained_agent(1).pursue("cell/3")] == [0] + [1] * 21 + [2, 3]
    assert not any(x.reached for x in make_trained_agent(0).pursue("cell/3", max_steps=30))


class LastGoal(GoalSampler):
    def weights(self, record):
        return jnp.arange(4) == 3


def collect_for_last_goal(rollout):
    rollout = replace(rollout, sampler=LastGoal())
    actors, record = rollout.start(StallingAgent())
    return jax.jit(lambda: rollout.collect(StallingAgent(), actors, replace(record, seen=~record.seen), 0.0, KEY))()[1:]


def test_stream_stores_the_escape_goal_and_the_record_counts_the_commanded_goal():
    record, stream = collect_for_last_goal(Rollout(Chain(cells=4).task(), 4, 23, loop_escape_steps=1))
    assert (jnp.array([3] * 21 + [2, 3]) == stream.goal.T).all()
    assert record.attempts.tolist() == record.successes.tolist() == [0, 0, 0, 4]


@pytest.mark.parametrize(("in_training", "goals"), [(True, {2, 3}), (False, {3})])
def test_loop_escape_in_training_affects_the_rollout_only(in_training, goals):
    task = Chain(cells=4).task()
    settings = leo.Settings(num_envs=4, rollout_length=23, loop_escape_steps=1, loop_escape_in_training=in_training)
    assert set(collect_for_last_goal(make_rollout(task, settings))[1].goal.ravel().tolist()) == goals
    assert TrainedAgent(StallingAgent(), task, "stalling", settings, 0, 1).evaluate(1, 23).per_goal["cell/3"] == 1


def test_unsupported_loop_escape_is_rejected_before_training(tmp_path):
    rewards = Task(Chain(), GoalSet.from_rewards(["cell"], lambda state: state["cell"][None] * 1.0))
    settings = {"out": tmp_path / "run", "loop_escape_steps": 5, "steps": TINY["steps"]}
    for recipe, task, cause in [("leo_pqn", rewards, "real rewards"), ("pqn", Chain().task(), "no all-goals network")]:
        for in_training in (False, True):
            with pytest.raises(UsageError, match=cause):
                leo.train(recipe, task, loop_escape_in_training=in_training, **settings)
            assert not settings["out"].exists()
    with pytest.raises(UsageError, match="must be 0 or more"):
        make_trained_agent(0).evaluate(loop_escape_steps=-1)
    with pytest.raises(UsageError, match="needs an agent"):
        LoopEscape(None, 5)


def test_trunk_shared_by_loop_escape_and_the_policy_is_computed_once():
    def observe(x):
        return {"map": OneHot(x[..., :60], 17), "light": x[..., 60:] * 1.0}

    def count_matmuls(*trunks):
        def run_trunks(deduplicated, xs):
            return jax.lax.map(lambda x: [(f(observe(x)) + i).max() for i, f in enumerate(deduplicated.parts)], xs)

        lowered = jax.jit(run_trunks).lower(DeduplicatedPyTree(*trunks), jnp.zeros((4, 8, 62), int))
        return lowered.compile(get_compiler_options()).as_text().count(" dot(")

    trunk = leo.nets.make_trunk(observe(jnp.zeros(62, int)), 32, 2, normalise_inputs=True, key=KEY)
    assert 0 < count_matmuls(trunk) == count_matmuls(trunk, trunk) < count_matmuls(trunk, jax.tree.map(jnp.copy, trunk))
