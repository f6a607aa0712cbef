"""Each adapter against the real package. A target bootstraps from the final state on truncation, not on termination."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, NEVER, ConstantActionAgent, collect_stream_and_targets

import leo
from leo import envs
from leo.envs import reacher


def compute_rewards(env, actions):
    """The adapter's own reward for each of `actions`, from a reset."""

    def step(state, action):
        next_state = env.step(state, action, KEY)[0]
        return next_state, env.compute_reward(state, action, next_state)

    return jax.jit(lambda: jax.lax.scan(step, env.reset(KEY), jnp.array(actions))[1])().tolist()


def test_gymnax():
    gymnax = pytest.importorskip("gymnax", reason="gymnax needs a JAX below 0.12")
    env, params = gymnax.make("CartPole-v1")
    stream, targets = collect_stream_and_targets(envs.Gymnax(env, params), 14, ConstantActionAgent(1))
    end = int(stream.terminated.argmax())
    assert end > 3 and targets[end] == 0 and not stream.truncated.any()
    assert abs(stream.next_obs[end, 0, 2]) > params.theta_threshold_radians > abs(stream.obs[end + 1, 0, 2])
    stream, targets = collect_stream_and_targets(
        envs.Gymnax(env, params.replace(max_steps_in_episode=3)), 4, ConstantActionAgent(1)
    )
    assert stream.truncated.ravel().tolist() == [0, 0, 1, 0] and not stream.terminated.any()
    assert targets[2] == pytest.approx(0.45) and stream.next_obs[2, 0, 1] > 0.4 > stream.obs[3, 0, 1]
    adapter = envs.Gymnax(env, params)
    assert adapter.episode_steps == 500 and compute_rewards(adapter, [1, 0]) == [1, 1]


def test_gymnax_offsets_actions_and_keeps_the_reward():
    env = SimpleNamespace(
        action_space=lambda params: SimpleNamespace(n=3, start=-1),
        step_env=lambda key, state, action, params: (action, state + action, 2 * action, False, {}),
        is_truncated=lambda state, params: False,
    )
    adapter, state = envs.Gymnax(env, SimpleNamespace(max_steps_in_episode=7)), {"state": 10}
    next_states = [adapter.step(state, action, KEY)[0] for action in range(3)]
    assert [x["state"] for x in next_states] == [9, 10, 11] and adapter.episode_steps == 7
    assert [adapter.compute_reward(state, action, x) for action, x in enumerate(next_states)] == [-2, 0, 2]


@pytest.mark.long
def test_xminigrid():
    import xminigrid

    class Solver(ConstantActionAgent):
        def act(self, obs, goal, progress, key):  # east to the wall, turn right, and south to the green tile
            return ((obs["column"].index == 3) & (obs["direction"].index == 1)).astype(int), None

    env, params = xminigrid.make("MiniGrid-Empty-5x5")
    envs.check(envs.Task(envs.XMiniGrid(env, params), NEVER))
    stream, targets = collect_stream_and_targets(envs.XMiniGrid(env, params), 6, Solver())
    assert stream.terminated.ravel().tolist() == [0, 0, 0, 0, 1, 0] and targets[4] == 0
    assert (stream.next_obs["row"].index[4], stream.obs["row"].index[5]) == (3, 1)
    stream, targets = collect_stream_and_targets(envs.XMiniGrid(env, params.replace(max_steps=2)), 3, Solver())
    assert stream.truncated.ravel().tolist() == [0, 1, 0] and not stream.terminated.any()
    assert targets[1] == pytest.approx(0.45) and stream.next_obs["column"].index[1] == 3
    adapter = envs.XMiniGrid(env, params)
    assert adapter.episode_steps == 100
    assert compute_rewards(adapter, [0, 0, 1, 0, 0]) == pytest.approx([0, 0, 0, 0, 1 - 0.9 * 5 / 100])


def test_brax():
    from brax.envs import get_environment

    class Push(ConstantActionAgent):
        def act(self, obs, goal, progress, key):
            return jnp.full((len(goal), 1), self.action, float), None

    pendulum = get_environment("inverted_pendulum", backend="spring")
    stream, targets = collect_stream_and_targets(envs.Brax(pendulum, 1000), 12, Push(1))
    end = int(stream.terminated.argmax())
    assert targets[end] == 0 and abs(stream.next_obs[end, 0, 1]) > 0.2 > abs(stream.obs[end + 1, 0, 1])
    assert (stream.obs[end + 1] != stream.obs[0]).all()  # a new start, not a cached one
    stream, targets = collect_stream_and_targets(envs.Brax(pendulum, 2), 3, Push(0))
    assert stream.truncated.ravel().tolist() == [0, 1, 0] and targets[1] == pytest.approx(0.45)


def test_reacher_fingertip_and_reward_match_brax():
    task = leo.envs.make("reacher")
    state = jax.jit(task.env.reset)(KEY)
    target, offset = state["state"].obs[4:6], state["state"].obs[8:10]
    np.testing.assert_allclose(reacher.fingertip(state), target + offset, atol=1e-5)
    action = jnp.array([0.1, 0.0])
    next_state = jax.jit(task.env.step)(state, action, KEY)[0]
    expected = -np.linalg.norm(next_state["state"].obs[8:]) - 0.1**2
    assert task.env.compute_reward(state, action, next_state) == pytest.approx(expected, abs=1e-5)
    assert task.env.painter(task.goals.names[0])(state).shape == (384, 384, 3)


@pytest.mark.long
def test_the_ant_starts_on_the_floor_and_is_stopped_by_each_wall(optimised):
    task = leo.envs.make("ant-maze")
    starts = jax.jit(jax.vmap(task.env.reset))(jax.random.split(KEY, 5))
    assert (jax.vmap(task.goals.achieved)(starts).sum(axis=1) == 1).all()

    def compute_displacement(state, position, velocity):
        body = state["state"].pipeline_state
        body = task.env.env.pipeline_init(body.q.at[:2].set(position), body.qd.at[:2].set(velocity))
        state = state | {"state": state["state"].replace(pipeline_state=body)}
        step = lambda _, state: task.env.step(state, jnp.zeros(8), KEY)[0]  # noqa: E731
        return (jax.lax.fori_loop(0, 10, step, state)["state"].obs[:2] - position) @ velocity / 6

    positions = jnp.array([[0.6, 2], [11.4, 6], [6, 0.6], [6, 11.4], [3, 3.4]])
    towards = 6 * jnp.array([[-1.0, 0], [1, 0], [0, -1], [0, 1], [0, 1]])
    travel = jax.jit(jax.vmap(compute_displacement))
    assert travel(starts, positions, towards).max() < 0.6 < travel(starts, positions, -towards).min()
    assert task.env.painter(task.goals.names[0])(jax.tree.map(lambda x: x[0], starts)).shape == (384, 384, 3)
