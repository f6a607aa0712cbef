"""Rollouts, goal schedulers, goal samplers and the Source interface."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, Chain, ConstantActionAgent

import leo
from leo.agents import GoalScheduler, Replayed, Rollout, Source, Stream
from leo.agents.sources.source import init_source, step_source
from leo.envs import Task
from leo.goals import GoalRecord, GoalSampler, GoalSet, SeenGoals


def collect(task, length, agent=None, envs=16, **options):
    rollout = Rollout(task, envs, length, **options)
    return jax.jit(lambda: rollout.collect(agent or ConstantActionAgent(), *rollout.start(), 0.0, KEY))()


def test_terminal_step_rewards_the_terminal_state_and_not_the_next_initial_state():
    _, _, stream = collect(Chain(terminal_last_cell=True).task(), 3)
    assert stream.terminated[:, 0].tolist() == [False, True, False]
    assert stream.outcome.reward[1, 0].tolist() == [False, False, True]
    assert (stream.next_obs["cell"].index[1, 0], stream.obs["cell"].index[2, 0]) == (2, 0)


def test_goal_changes_only_when_achieved_or_at_episode_end_and_causes_no_reset():
    _, record, stream = collect(Chain(cells=6, limit=5).task(), 40)
    achieved = np.take_along_axis(stream.outcome.achieved, stream.goal[..., None], -1)[..., 0]
    changed, done = stream.goal[1:] != stream.goal[:-1], (achieved | stream.ended)[:-1]
    assert not changed[~done].any() and changed[done].mean() > 0.5
    assert (stream.obs["cell"].index == np.arange(40)[:, None] % 5).all()
    assert (stream.goal[0] == 0).all() and record.seen.all()  # at first only the start has been seen
    assert record.live_success.tolist() == [0, 1, 1, 1, 1, 1]


def test_reset_pool_states_are_used_once_and_then_resets_are_computed_on_demand(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    task = Task(Chain(cells=100_000, limit=5, random_start=True), Chain().task().goals)
    assert len(task.vector_env.make_reset_pool(20 * 64, KEY)[0][-1]) == 10
    for envs, length in [(64, 20), (2, 400)]:  # the pool is exhausted in the first step, and later
        _, _, stream = collect(task, length, envs=envs)
        cells = np.asarray(stream.obs["cell"].index).reshape(-1, 5, envs)
        assert (np.diff(cells, axis=1) == 1).all()
        assert len(np.unique(cells[:, 0])) >= cells[:, 0].size - 2


def test_goal_timeout_samples_a_new_goal():
    _, _, stream = collect(Chain(cells=30, random_start=True).task(), 9, ConstantActionAgent(0), 64, goal_timeout=3)
    never_achieved = ~np.take_along_axis(stream.outcome.achieved, stream.goal[..., None], -1).any(axis=(0, 2))
    assert np.flatnonzero((stream.goal[1:] != stream.goal[:-1])[:, never_achieved].any(axis=1)).tolist() == [2, 5]


def test_post_goal_random_steps_precede_the_next_goal():
    _, _, stream = collect(Chain(cells=4, limit=12).task(), 48, envs=256, post_goal_random_steps=3)
    goal, ended, action = (np.asarray(x) for x in (stream.goal, stream.ended, stream.action))
    achieved = np.take_along_axis(stream.outcome.achieved, goal[..., None], -1)[..., 0]
    remaining, is_random, resample = np.zeros(256, int), np.zeros_like(ended), np.zeros_like(ended)
    for t in range(48):
        is_random[t], resample[t] = remaining > 0, ended[t] | (remaining == 1)
        remaining = np.where(ended[t], 0, np.where(remaining > 0, remaining - 1, 3 * achieved[t]))
    assert (action[~is_random] == 1).all() and action[is_random].mean() == pytest.approx(0.5, abs=0.05)
    changed = goal[1:] != goal[:-1]
    assert not changed[~resample[:-1]].any() and changed[resample[:-1]].mean() > 0.5


@pytest.mark.parametrize("length", [2, 8])
def test_record_decay_depends_on_environment_steps_and_not_on_rollout_length(length):
    rollout = Rollout(Chain().task(), 4, length, memory=32)
    actors, record = rollout.start()
    record = record.add_attempts(jnp.array([2]), jnp.array([True]), jnp.array([True]))
    for _ in range(8 // length):
        actors, record, _ = rollout.collect(ConstantActionAgent(0), actors, record, 0.0, KEY)
    assert record.successes[2] == pytest.approx(np.exp(-1))


def test_evaluation_counts_any_step_within_the_limits():
    def success(env, **options):
        return list(leo.evaluate(env.task(), ConstantActionAgent().policies(0)["always"], **options).per_goal.values())

    assert success(Chain(5), max_steps=2) == [0, 1, 1, 0, 0]  # the start does not count
    assert success(Chain(5, limit=3), episodes=30) == [0, 1, 1, 1, 0]
    assert success(Chain(5, terminal_last_cell=True), episodes=1) == [0, 1, 1, 1, 1]
    np.testing.assert_allclose(success(Chain(5, 9, random_start=True), episodes=800), np.arange(5) / 4, atol=0.05)


def test_evaluation_in_a_continuous_space_is_at_the_commanded_point():
    line = Chain()  # it stays at 0, in the goal's cell, and within reach of a tenth of the cell's points
    goals = leo.goals.grid("x", lambda state: 1.0 * state["cell"], [0], [1], 1, tolerance=0.1)
    task = Task(line, goals + line.task().goals.select("cell/0"))
    result = leo.evaluate(task, ConstantActionAgent(0).policies(0)["always"], episodes=2000, max_steps=1)
    assert result.per_goal == {"x/0": pytest.approx(0.1, abs=0.03), "cell/0": 1}


class DistanceAgent(ConstantActionAgent):
    """Has the exact values of a chain of six cells, and counts how often they are traced."""

    calls: list = None

    def values(self, obs):
        self.calls.append(obs)
        distance = jnp.arange(6) - obs["cell"].index[:, None]
        return jnp.where(distance > 0, 0.5 ** (distance - 1.0), 0)


class NextCell(GoalSampler):
    def compute_env_weights(self, context):
        return (context.compute_values() == 1) & ~context.achieved


def test_sampler_selects_each_goal_from_the_values_of_its_environment():
    agent = DistanceAgent(calls=[])
    _, _, stream = collect(Chain(6, limit=3, random_start=True).task(), 6, agent, 64, sampler=NextCell())
    cell = np.asarray(stream.obs["cell"].index)
    assert (stream.goal[1:] == cell[1:] + 1)[cell[1:] < 5].all() and len(set(cell[3])) == 5
    assert (stream.goal[0][cell[0] == 4] != 5).all()  # an unseen goal is never sampled
    assert (stream.achieved_before == (cell[..., None] == np.arange(6))).all()


def test_released_weights_interface_works_and_computes_no_values():
    class EvenGoals(GoalSampler):
        def weights(self, record):
            return 1 - jnp.arange(6) % 2 + 0 * record.live_success

    agent, rollout = DistanceAgent(calls=[]), Rollout(Chain(6, limit=3, random_start=True).task(), 64, 6)
    rollout = replace(rollout, sampler=EvenGoals())
    stream = jax.jit(lambda: rollout.collect(agent, *rollout.start(), 0.0, KEY)[2])()
    assert set(stream.goal.ravel().tolist()) == {0, 2, 4} and not agent.calls


def test_invalid_sampler_is_rejected():
    class Misspelled(GoalSampler):
        def weight(self, record):
            return record.episodes

    class Transposed(GoalSampler):
        def compute_env_weights(self, context):
            return context.achieved.T

    with pytest.raises(leo.UsageError, match="Misspelled must define weights"):
        Misspelled()
    with pytest.raises(leo.UsageError, match=r"shape \[3, 16\], but must be .*\[16, 3\]"):
        collect(Chain().task(), 1, sampler=Transposed())


def test_custom_scheduler_sets_the_goals_and_the_attempts():
    class Countdown(GoalScheduler):
        """Commands goal 3, 2, 1 and 0 for one step each."""

        def init(self, goals, num_envs):
            return jnp.zeros(num_envs, int)

        def select_goals(self, state, context, key):
            goal = jnp.where(context.episode_start, 3, state)
            return goal, goal

        def update(self, state, outcome):
            return state - 1, jnp.ones(len(state), bool)

    _, record, stream = collect(Chain(4, limit=4).task(), 8, envs=2, scheduler=Countdown())
    assert stream.goal.T.tolist() == [[3, 2, 1, 0] * 2] * 2
    assert record.attempts.tolist() == [0, 0, 0, 4] and not record.successes.any()


def test_only_real_reward_goals_start_as_seen():
    goals = Chain().task().goals + GoalSet.from_rewards(["reward"], lambda state: -jnp.ones(1))
    record = GoalRecord.empty(goals)
    assert record.seen.tolist() == [False, False, False, True]
    assert set(SeenGoals()(record.add_achieved(jnp.eye(1, 4, dtype=bool)), (99,), KEY).tolist()) == {0, 3}


class ZeroSource(Source):
    task, length = Chain().task(), 2

    def init(self, agent):
        return {"record": GoalRecord.empty(self.task.goals), "count": jnp.zeros((), int)}

    def step(self, agent, state, progress, key):
        return state, Stream.zeros(self.task, (2, 1))


@pytest.mark.parametrize(
    "attributes, message",
    [
        ({"length": property(lambda self: self.missing)}, "Faulty has no attribute 'length'"),
        ({"length": 3}, "returned 2 time steps, but its length is 3"),
        (
            {"init": lambda self, agent: {"count": jnp.zeros(())}},
            "Faulty.init must return a dict with the entry 'record'",
        ),
        ({"init": lambda self, agent: ZeroSource.init(self, agent) | {"agent": None}}, "'agent', which is reserved"),
        ({"init": lambda self, agent: ZeroSource.init(self, agent) | {"count": 0}}, "Python number as 'count'"),
        ({"step": lambda self, *args: ZeroSource.step(self, *args)[1]}, "must return the next state"),
        (
            {
                "step": lambda self, agent, state, *args: ZeroSource.step(
                    self, agent, {"record": state["record"]}, *args
                )
            },
            r"count is missing, but in the state from init it is int32\[\]",
        ),
    ],
)
@pytest.mark.parametrize("wrap", [lambda source: source, lambda source: Replayed(source, 1, 4, 0)])
def test_faulty_source_gets_a_one_line_error(attributes, message, wrap):
    def run_one_step():
        source, agent = wrap(type("Faulty", (ZeroSource,), attributes)()), ConstantActionAgent()
        step_source(source, agent, init_source(source, agent), 0.0, KEY)

    with pytest.raises(leo.UsageError, match=message) as error:
        jax.eval_shape(run_one_step)
    assert "\n" not in str(error.value)
