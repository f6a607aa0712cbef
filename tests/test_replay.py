"""Replay buffers, the Replayed source, and hidden states in both."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import KEY, Chain, ConstantActionAgent, assert_close, make_stream

import leo
from leo import agents, nets
from leo.agents import RareReplay, Replay, Replayed, Rollout, Stream
from leo.goals import Outcome


def generate_streams(source, agent, count=1):
    state, step = source.init(agent), eqx.filter_jit(source.step)
    for key in jax.random.split(KEY, count):
        state, stream = step(agent, state, 0.0, key)
        yield stream


def test_replay_retains_the_most_recent_whole_sequences():
    task = Chain().task()
    stream, replay = (
        next(generate_streams(Rollout(task, 2, 3), ConstantActionAgent())),
        Replay(task, length=3, capacity=15),
    )

    def sample_goals():
        sample = replay.read(replay.sample_indices(200, KEY))[0]
        assert (np.arange(3) == sample.obs["cell"].index.T).all()
        return set(sample.goal.ravel().tolist())

    for first, expected in [(1, {1, 2}), (3, {1, 2, 3, 4}), (5, {2, 3, 4, 5, 6})]:
        replay = replay.add(replace(stream, goal=jnp.tile(first + jnp.arange(2), (3, 1))))
        assert sample_goals() == expected


def test_rare_replay_evicts_common_goals_first_and_oversamples_rare_ones():
    task = Chain(4).task()

    def make_sequences(index, goals):
        """A sequence for each entry of `goals`, in which those goals become achieved. Goal 3 is always achieved."""
        achieved = np.zeros((2, len(goals), 4), bool)
        achieved[..., 3] = True
        for env, new in enumerate(goals):
            achieved[1, env, new] = True
        stream, outcome = Stream.zeros(task, (2, len(goals))), Outcome(*[jnp.asarray(achieved)] * 3)
        return replace(
            stream, goal=stream.goal + index, outcome=outcome, achieved_before=outcome.achieved[:1].repeat(2, 0)
        )

    add, buffer = eqx.filter_jit(RareReplay.add), RareReplay(task, 2, 2 * 12)
    for index in range(40):
        buffer = add(buffer, make_sequences(index, [[0, 1] if index in (3, 4) else [0], []]), KEY)
    kept = [sorted(buffer.sequences.goal[buffer.assigned_goal == goal, 0].tolist()) for goal in range(4)]
    assert kept == [list(range(31, 40)), [3, 4], [], []]
    counts = np.bincount(buffer.assigned_goal[buffer.sample_indices(20_000, KEY)], minlength=5)
    weights = np.array([9 / np.sqrt(41), 2 / np.sqrt(3), 0, 0, 0])
    np.testing.assert_allclose(counts / 20_000, weights / weights.sum(), atol=0.015)


@pytest.mark.parametrize("length", [1, 2, 3])
def test_rare_replay_counts_a_goal_once_wherever_it_becomes_achieved(length):
    """Episodes are 0 1 2 2. Goal 1 is achieved directly after a reset, and goal 2 on some first steps."""
    source, agent = Replayed(Rollout(Chain(3, limit=3).task(), 1, length), 0, 0, 1, 12), ConstantActionAgent()

    def step(state, key):
        return source.step(agent, state, 0.0, key)[0], None

    buffer = jax.lax.scan(step, source.init(agent), jax.random.split(KEY, 6 // length))[0]["rare"]
    assert buffer.occurrences.tolist() == [0, 2, 2]


def test_without_achieved_before_a_first_step_counts_as_newly_achieved():
    stream = make_stream(np.ones((4, 1, 1)), truncated=[[0], [1], [0], [0]])
    assert stream.newly_achieved.ravel().tolist() == [True, False, True, False]


class RecurrentAgent(ConstantActionAgent):
    """Acts at random, and returns its network's values as notes."""

    learner: agents.Learner = None

    def act(self, obs, goal, progress, key):
        return jax.random.randint(key, goal.shape, 0, 2), self.learner.network.values(obs)


def make_recurrent_agent(task, key=KEY):
    trunk = nets.make_trunk(task.example_obs, 8, 1, memory=4, key=key)
    return RecurrentAgent(
        learner=agents.Learner(nets.AllGoalsQ(trunk, 4, 2, initial_value=None, key=key), optax.adam(0.1), 12)
    )


TASK = Chain(4, limit=4, terminal_last_cell=True, random_start=True).task()


def test_rollout_carries_the_hidden_state_and_clears_it_at_episode_end():
    agent = make_recurrent_agent(TASK)
    cell = agent.learner.network.trunk.cell
    state = np.zeros((3, 4))
    for stream in generate_streams(Rollout(TASK, 3, 6), agent, 2):
        for time in range(6):
            assert_close(stream.obs.memory["memory"][time], state)
            state = jax.vmap(cell.gru)(cell.encoder(jax.tree.map(lambda x, t=time: x[t], stream.obs.obs)), state)
            assert_close(stream.next_obs.memory["memory"][time], state)
            state = np.where(stream.ended[time, :, None], 0, state)
        assert stream.ended.any() and not stream.ended.all()


def test_training_unroll_reproduces_the_acting_values_and_backpropagates_through_time():
    agent = make_recurrent_agent(TASK)
    *_, stream = generate_streams(Rollout(TASK, 4, 6), agent, 2)
    stored = stream.obs.memory["memory"]
    is_first_step = jnp.roll(stream.ended, 1, axis=0).at[0].set(True)[..., None]
    corrupted = replace(stream, obs=replace(stream.obs, memory={"memory": jnp.where(is_first_step, stored, 9.0)}))

    def loss(network, batch):
        error = agent.learner.network.values(batch.obs) - batch.target
        return jnp.zeros(()), {"error": jnp.abs(error).max(), "rows": jnp.array(1.0 * len(error))}

    metrics = agent.learner.fit(loss, corrupted, corrupted.rows(stream.notes), 0.0, KEY)[1]
    assert metrics["error"] < 1e-6 and metrics["rows"] == 12

    def compute_last_value(memory):
        obs = nets.RecurrentObs(nets.OneHot(jnp.arange(3), 4), {"memory": memory}, jnp.arange(3) > 0, 3)
        return agent.learner.network.values(obs)[-1].sum()

    assert (jnp.abs(jax.grad(compute_last_value)(jnp.zeros((3, 4)))).sum(axis=1) > 0).tolist() == [True, False, False]


def test_replayed_sequences_are_appended_with_notes_from_the_current_parameters():
    source, old, new = (
        Replayed(Rollout(TASK, 2, 5), 3, 100, 2, 100),
        make_recurrent_agent(TASK),
        make_recurrent_agent(TASK, jax.random.key(1)),
    )
    state, first = source.step(old, source.init(old), 0.0, KEY)
    stream = source.step(new, state, 0.0, jax.random.key(1))[1]
    assert (stream.goal.shape, stream.replayed, stream.played().goal.shape) == ((5, 7), 5, (5, 2))
    assert_close(stream.notes, jax.vmap(new.learner.network.values)(stream.obs))

    def list_sequences(stream):
        return [
            (*cell, *action)
            for cell, action in zip(stream.obs.obs["cell"].index.T.tolist(), stream.action.T.tolist(), strict=True)
        ]

    played = {*list_sequences(first.played())}, {*list_sequences(stream.played())}
    assert set(list_sequences(stream)[2:]) <= played[0] | played[1] and set(list_sequences(stream)[2:]) - played[1]


def test_duplicate_trunk_names_and_a_missing_hidden_state_are_rejected():
    network = make_recurrent_agent(TASK).learner.network
    with pytest.raises(leo.UsageError, match="name"):
        nets.Memory([network, network])
    with pytest.raises(leo.UsageError, match=r"Memory\.attach"):
        leo.evaluate(TASK, lambda obs, goal, key: network.for_goal(obs, goal).argmax(axis=1))
