import json
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, Chain

from leo import UsageError, backend, envs
from leo.envs import fingerprint, resets, single
from leo.envs.gridworld import GridState
from leo.envs.point_maze import PointState
from leo.fields import MultiHot, OneHot, count_invalid_indices, describe_index_ranges
from leo.goals import GoalSet


@pytest.mark.parametrize("options", [{}, {"size": 7, "density": 0.4, "layout_seed": 3}])
def test_exact_values_equal_value_iteration_on_the_real_steps(options):
    task = envs.make("gridworld", **options)
    cells = jnp.arange(len(task.goals))
    step = jax.vmap(jax.vmap(lambda c, a: task.env.step(GridState(c, 0 * c), a, KEY)[0], (None, 0)), (0, None))
    after = step(cells, jnp.arange(5))
    reached, q = np.asarray(jax.vmap(jax.vmap(task.goals.achieved))(after)), np.zeros((len(cells), 5, len(cells)))
    for _ in cells:
        q = np.where(reached, 1, 0.9 * q.max(axis=1)[np.asarray(after.cell)])
    assert q.min() > 0  # every goal is reachable
    np.testing.assert_allclose(task.env.exact_q(0.9), q.swapaxes(1, 2))


def test_default_maze_layout_and_time_limit():
    maze = envs.make("GridWorld").env
    assert maze.walls.shape == (16, 16) and 0.25 < maze.walls.mean() < 0.37
    ends = [maze.step(GridState(jnp.array(0), jnp.array(time)), 0, KEY)[1:] for time in (198, 199)]
    assert ends == [(False, False), (False, True)]
    assert len(np.unique(jax.vmap(maze.reset)(jax.random.split(KEY, 5000)).cell)) == len(maze.cells)


def test_the_point_stays_in_the_corridor_and_slides_along_walls():
    task = envs.make("point-maze")
    step, state = jax.jit(task.env.step), PointState(jnp.array([0.5, 0.5]), jnp.zeros(2), jnp.array(0))
    np.testing.assert_allclose(step(state, jnp.array([9.0, 0.0]), KEY)[0].position, [0.55, 0.5])
    for time in range(100):
        state, _, truncated = step(state, jnp.ones(2), KEY)
        x, y = state.position
        assert task.goals.achieved(state).sum() == 1 and (y < 1 or x >= 2) and truncated == (time == 99)
    assert x > 2.9 and y > 2.9 and len(task.goals) == 112


@pytest.mark.parametrize("ended", [[], [5], [0, 7], range(8)])
@pytest.mark.parametrize("target, count", [("cpu", 8), ("gpu", 48)])
def test_reset_where_resets_each_masked_environment_with_its_own_key(ended, target, count):
    task, mask, keys = Chain().task(), np.isin(np.arange(count), ended), jax.random.split(KEY, count)
    state, obs = jax.tree.map(lambda x: x + 2, task.vector_env.make_placeholders(count))
    with backend.kernel_target(target):
        state, obs, achieved = task.vector_env.reset_where(
            jnp.asarray(mask), keys, state, obs, jnp.zeros((count, 3), bool)
        )
    np.testing.assert_array_equal(state["initial_sample"], np.where(mask, jax.vmap(jax.random.uniform)(keys), 2))
    np.testing.assert_array_equal(obs["cell"].index, np.where(mask, 0, 2))
    np.testing.assert_array_equal(achieved[:, 0], mask)


@pytest.mark.parametrize("block", [1, 3, 8])
def test_update_where_with_any_block_size(block):
    mask = jnp.array([1, 0, 1, 1, 0, 1, 0, 1], bool)
    updated = resets.update_where(mask, lambda indices: indices + 1, jnp.zeros(8, int), block)
    assert updated.tolist() == [1, 0, 3, 4, 0, 6, 0, 8]


@pytest.mark.parametrize(
    "method, code, message",
    [
        ("step", lambda s, a, k: (s, bool(a > 0), False), "step cannot be jitted at .*test_envs.py"),
        ("step", lambda s, a, k: (s | {"time": s["time"] + 0.5}, False, False), r"'time'\] is int32.*float32"),
        ("step", lambda s, a, k: (s | {"initial_sample": jnp.ones(2)}, False, False), r"float32\[2\] after step"),
        ("step", lambda s, a, k: (s, False), "must return a tuple"),
        ("step", lambda s, a, k: (s, 0.0, False), "terminated as one boolean"),
        ("observe", lambda s: np.asarray(s["cell"]), "observe cannot be jitted"),
        ("observe", lambda s: {"x": 1 / (0.0 * s["cell"])}, "observation.x is not always finite"),
        ("observe", lambda s: OneHot(s["time"], 3), "OneHot of size 3"),
        ("observe", lambda s: OneHot(jnp.where(s["time"] == 0, 3, 0), 3), "indices from 0 to 3"),
    ],
)
def test_check_describes_the_fault(method, code, message):
    env = Chain()
    envs.check(env.task())
    setattr(env, method, code)
    with pytest.raises(UsageError, match=message):
        envs.check(replace(Chain().task(), env=env))


def test_check_accepts_unsigned_categories_and_64_bit_mode():
    env = Chain()
    env.observe = lambda state: OneHot(jnp.asarray(state["cell"], jnp.uint8), 3)
    envs.check(env.task())
    with jax.enable_x64():
        envs.check(envs.make("gridworld", size=3))
        envs.check(envs.make("point-maze"))


class FloatSystem(envs.Env):
    """A stable linear system, and a logistic map with the growth rate `chaos`."""

    num_actions = 2

    def __init__(self, drag=0.9, chaos=0.0):
        self.drag, self.chaos = drag, chaos

    def reset(self, key):
        return jax.random.uniform(key, (2,))

    def step(self, state, action, key):
        return jnp.array([self.drag * state[0] + action, self.chaos * state[1] * (1 - state[1])]), False, False

    def observe(self, state):
        return state

    def task(self):
        return envs.Task(self, GoalSet.from_predicates({"never": lambda state: False}))


@pytest.mark.parametrize(
    "old, new, changed",
    [
        (Chain(20, limit=50), Chain(20, limit=50), False),
        (Chain(20, limit=50), Chain(20, limit=200), True),
        (Chain(20, limit=50), Chain(20, limit=50, terminal_last_cell=True), True),
        (FloatSystem(), FloatSystem(0.9000002), False),
        (FloatSystem(), FloatSystem(0.91), True),
        (FloatSystem(chaos=3.9), FloatSystem(chaos=3.9000005), False),
    ],
)
def test_fingerprint_detects_changed_dynamics_but_not_rounding(old, new, changed):
    old, new = (json.loads(json.dumps(fingerprint.compute_fingerprint(env.task()))) for env in (old, new))
    assert fingerprint.is_comparable(old, new) and fingerprint.has_changed(old, new) == changed


def test_fingerprint_rejects_an_out_of_range_index():
    env = Chain()
    env.observe = lambda state: {"cell": OneHot(state["cell"], 2), "time": state["time"]}
    with pytest.raises(UsageError, match=r"observation\.cell, a OneHot of size 2, has indices from 0 to 2"):
        fingerprint.compute_fingerprint(env.task())


def test_count_invalid_indices():
    obs = {
        "signed": OneHot(jnp.array([-2, -1, 0, 2, 3]), 3),
        "unsigned": OneHot(jnp.array([0, 255], jnp.uint8), 256),
        "flags": MultiHot(jnp.array([[5, -1], [6, 0]]), (2, 3)),
        "dense": jnp.array([-7.0]),
    }
    assert jax.jit(count_invalid_indices)(obs) == 3 and count_invalid_indices(obs["dense"]) == 0
    assert "observation.flags from -1 to 5, observation.signed from -1 to 2" in describe_index_ranges(obs)


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("gridworld", {"size": 100_000}, "size must be from 2 to 1024"),
        ("random-maze", {"size": 100_000}, "size must be from 2 to 256"),
        ("gridworld", {"episode_steps": 10**12}, "episode_steps must be from 1"),
        ("random-maze", {"episode_steps": 0}, "episode_steps must be from 1"),
        ("gridworld", {"layout_seed": 2**32}, "seed must be from 0"),
        ("gridworld", {"size": "large"}, "size: int = 16.*'large'"),
        ("gridworld", {"sise": 5}, "no argument 'sise'. Nearest: size"),
        ("point-maze", {"size": 5}, "takes no arguments"),
        ("tasks.py", {}, "needs the argument 'size': --env-args size=VALUE"),
        ("tasks.py", {"size": 3, "colour": 1}, "no argument 'colour'"),
        ("tasks.py:TASK", {"size": 3}, "takes no arguments"),
        ("craftax", {}, "craftax.*[Ii]nstall"),
    ],
)
def test_make_rejects_invalid_arguments(name, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "craftax", None)  # as if it were not installed
    (tmp_path / "tasks.py").write_text(
        "import leo\nmake_task = lambda size: leo.envs.make('gridworld', size=size, density=0)\nTASK = make_task(2)"
    )
    assert len(envs.make("tasks.py", size=3).goals) == 9
    with pytest.raises(UsageError, match=message):
        envs.make(name, **options)


class RewardedMaze(envs.PointMaze):
    def compute_reward(self, state, action, next_state):
        return next_state.position[0] - state.position[0] - action[1]


def test_with_task_reward_adds_an_auxiliary_goal_and_keeps_the_task():
    original = RewardedMaze().task()
    task = envs.with_task_reward(original)
    assert task.goals.names == (*original.goals.names, "task_reward") and task.goals.auxiliary == {"task_reward"}
    assert task.goals.bounded_mask == (True,) * 112 + (False,) and envs.with_task_reward(task) is task
    assert (task.env.kind, task.env.episode_steps, task.env.unwrapped) == ("point-maze", 100, original.env)
    start = task.env.wrap_state(PointState(jnp.array([0.5, 0.6]), jnp.zeros(2), jnp.array(0)))
    action = jnp.array([1.0, 0.5])
    state, _, achieved, _ = single.step(task, start, action, KEY)
    outcome = task.goals.outcome(state)
    assert outcome.reward[-1] == pytest.approx(0.05 - 0.5) and outcome.continuation[-1] == 1
    np.testing.assert_array_equal(achieved[:-1], original.goals.achieved(state.state))
    batch = jax.tree.map(lambda x: x[None], (start, action, state))
    assert task.vector_env.compute_rewards(*batch) == pytest.approx([-0.45])
    assert task.goals.outcome(task.env.make_goal_state(state.state, jnp.array(7.0))).reward[-1] == 7
    assert task.goals.space.reached(state, np.array([0.5, 0.5])) and not task.goals.space.reached(
        state, np.full(2, 2.0)
    )
    goal = task.goals.names[5]
    np.testing.assert_array_equal(task.env.painter(goal)(state), original.env.painter(goal)(state.state))


def test_with_task_reward_requires_a_scalar_reward():
    with pytest.raises(UsageError, match="Gridworld has no reward of its own"):
        envs.with_task_reward(envs.make("gridworld"))
    env = RewardedMaze()
    env.compute_reward = lambda state, action, next_state: action
    with pytest.raises(UsageError, match=r"scalar, but returns shape \[2\]"):
        envs.with_task_reward(env.task())
