"""The Gymnasium adapter, against environments whose trajectories are known."""

import json
import os
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from support import KEY, NEVER, ConstantActionAgent, collect_stream_and_targets, list_arrays

import leo
from leo import backend
from leo.envs import fingerprint, from_gymnasium, single
from leo.envs.spaces import Actions
from leo.goals import each_value

GOALS = each_value("at", lambda obs: obs["position"], [-2, 2])
SETTINGS = {"width": 8, "num_envs": 4, "rollout_length": 4, "steps": 160, "seeds": 2, "evals": 2}


class Line(gymnasium.Env):
    """A step adds the action to a position, which is also the reward. The observation has noise from the seed."""

    metadata = {"render_modes": ["rgb_array"]}
    action_space = spaces.Discrete(3, start=-1)
    observation_space = spaces.Dict(
        position=spaces.Discrete(41, start=-20),
        rest=spaces.Tuple([spaces.Box(-np.inf, np.inf, (1,), np.float64), spaces.MultiDiscrete([2, 3], start=[1, 5])]),
        obstacles=spaces.Box(0, 1, (0,)),
    )

    def __init__(self, terminal_position=None, render_mode=None):
        self.terminal_position, self.render_mode = terminal_position, render_mode

    def reset(self, seed=None, options=None):
        assert options is None
        super().reset(seed=seed)
        self.position, self.noise = 0, self.np_random.normal(size=1)
        return self.observe(), {"moves": 0}

    def step(self, action):
        assert action in self.action_space
        self.position += int(action)
        return self.observe(), self.position / 2, self.position == self.terminal_position, False, {"moves": 1}

    def observe(self):
        return {"position": self.position, "rest": (self.noise, np.array([2, 7])), "obstacles": np.zeros(0, "f")}

    def render(self):
        return np.full((8, 8, 3), 100 + self.position, np.uint8)


def make_line_task(limit=3, **options):
    return from_gymnasium(lambda: wrappers.TimeLimit(Line(**options), limit), GOALS)


class SimulatorError(Exception):
    pass


def make_tracked_task(fail_at=None):
    """A task, and a list of its environments. Each records its calls and threads, and raises at `fail_at`."""
    instances = []

    class TrackedLine(Line):
        def __init__(self):
            super().__init__(terminal_position=3)
            self.calls, self.threads = [], {threading.get_ident()}
            instances.append(self)

        def record(self, call):
            self.calls.append(call)
            self.threads.add(threading.get_ident())

        def reset(self, **options):
            self.record("reset")
            return super().reset(**options)

        def step(self, action):
            self.record("step")
            if self.position == fail_at:
                raise SimulatorError("contact solver failed")
            return super().step(action)

        def close(self):
            self.record("close")

    return from_gymnasium(lambda: wrappers.TimeLimit(TrackedLine(), 12), GOALS), instances


def reset_batch(task, count):
    vector_env, achieved = task.vector_env, jnp.zeros((count, len(task.goals)), bool)
    placeholders = vector_env.make_placeholders(count)
    return vector_env.reset_where(jnp.ones(count, bool), jax.random.split(KEY, count), *placeholders, achieved)[0]


def step_batch(task, states, actions):
    return task.vector_env.step(states, jnp.array(actions), jax.random.split(KEY, len(actions)))


@pytest.mark.parametrize("is_cpu", [True, False])
@pytest.mark.parametrize("terminal_position, limit, target", [(2, 9, 0), (None, 2, 0.45)])
def test_final_observation_is_kept_and_only_truncation_bootstraps(
    terminal_position, limit, target, is_cpu, monkeypatch
):
    monkeypatch.setattr(backend, "is_cpu", lambda: is_cpu)  # an accelerator uses io_callback
    env = make_line_task(limit, terminal_position=terminal_position).env
    stream, targets = collect_stream_and_targets(env, 3, ConstantActionAgent(2))
    assert (stream.obs["position"].index.ravel() - 20).tolist() == [0, 1, 0]
    assert (stream.next_obs["position"].index.ravel() - 20).tolist() == [1, 2, 1]
    assert targets[1] == pytest.approx(target)
    noise, codes = stream.obs["rest"]
    assert noise[0] == noise[1] != noise[2] and codes.index[0, 0].tolist() == [1, 2]


def test_each_environment_is_used_on_one_thread_and_closed_once():
    task, instances = make_tracked_task()
    leo.envs.check(task)
    policy = ConstantActionAgent(0).policies(0)["always"]
    assert leo.evaluate(task, policy, episodes=3).per_goal == {"at/-2": 1, "at/2": 0}
    state = single.reset(task, KEY)[0]
    caller = threading.Thread(target=single.step, args=(task, state, np.int32(0), KEY))
    caller.start()
    caller.join()
    task.vector_env.close(state)
    task.vector_env.close(state)
    assert instances[-1].calls == ["reset", "step", "close"]
    assert all(len(env.threads) == 1 and env.calls.index("close") == len(env.calls) - 1 for env in instances)


def test_rewards_are_kept_and_an_ended_environment_is_not_stepped():
    task, instances = make_tracked_task()
    task = leo.envs.with_task_reward(task)
    states, rewards = reset_batch(task, 2), []
    for _ in range(4):
        next_states, _, outcome, terminated, _ = step_batch(task, states, [2, 0])
        rewards.append(task.vector_env.compute_rewards(states, jnp.array([2, 0]), next_states).tolist())
        assert outcome.reward[:, -1].tolist() == rewards[-1]
        states = next_states
    assert rewards == [[0.5, -0.5], [1, -1], [1.5, -1.5], [0, -2]] and terminated.tolist() == [True, False]
    assert [env.calls.count("step") for env in instances[-2:]] == [3, 4]


def test_simulator_exception_is_propagated_and_its_batch_is_not_reused():
    task, instances = make_tracked_task(fail_at=1)
    states = step_batch(task, reset_batch(task, 2), [2, 0])[0]
    assert not task.vector_env.needs_recreation(states)
    with pytest.raises(SimulatorError, match="contact solver"), task.vector_env.propagate_errors():
        step_batch(task, states, [0, 0])
    assert task.vector_env.needs_recreation(states) and all(env.calls[-1] == "close" for env in instances)
    with pytest.raises(leo.UsageError, match="is closed"), task.vector_env.propagate_errors():
        step_batch(task, states, [0, 0])
    with pytest.raises(KeyboardInterrupt), task.vector_env.propagate_errors():
        reset_batch(task, 2)
        raise KeyboardInterrupt
    assert instances[-1].calls == ["reset", "close"]


def test_goals_read_get_state_and_the_agent_does_not_observe_it():
    def get_state(env, obs, info):
        return {"pose": (env.unwrapped.position, obs["position"] * 10), "info": {"moves": info["moves"]}}

    goals = each_value("pose", lambda state: state["pose"][1], [0, 10])
    task = from_gymnasium(Line, goals + each_value("moves", lambda s: s["info"]["moves"], [1]), get_state=get_state)
    state, obs, achieved = single.reset(task, KEY)
    assert achieved.tolist() == [True, False, False] and set(obs) == {"position", "rest", "obstacles"}
    assert single.step(task, state, np.int32(2), KEY)[2].tolist() == [False, True, True]
    assert task.goals.achieved(task.env.make_goal_state(task.env.get_goal_input(state))).tolist() == achieved.tolist()
    with pytest.raises(leo.UsageError, match=r"result\['mission'\] must be a number"):
        from_gymnasium(Line, NEVER, get_state=lambda *_: {"mission": "open the door"})


def make_constant_env(value, dtype=np.int64):
    env = wrappers.TimeLimit(Line(), 5)
    return wrappers.TransformObservation(env, lambda _: np.array(value), spaces.Box(0, 2**40, (2,), dtype))


class SameStepAutoreset(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, *_ = self.env.step(action)
        return self.env.reset()[0], reward, True, False, {"final_obs": obs}


@pytest.mark.parametrize(
    "make_env, get_state, message",
    [
        (partial(make_constant_env, [1, 3_000_000_000]), None, "value 3000000000, which its JAX dtype int32"),
        (partial(make_constant_env, [1]), None, r"observation has shape \[1\], but expected \[2\]"),
        (Line, lambda env, obs, info: {"x": info["moves"] and 0.5}, r"result\['x'\] has the value 0.5"),
        (lambda: SameStepAutoreset(Line()), None, "resets itself"),
    ],
)
def test_results_that_would_be_misread_are_rejected(make_env, get_state, message):
    task = from_gymnasium(make_env, NEVER, get_state=get_state)
    with pytest.raises(leo.UsageError, match=message):
        single.step(task, single.reset(task, KEY)[0], np.int32(2), KEY)


def test_next_step_autoreset_never_triggers():
    env = from_gymnasium(lambda: wrappers.Autoreset(Line(terminal_position=2)), GOALS).env
    stream, _ = collect_stream_and_targets(env, 3, ConstantActionAgent(2))
    assert (stream.next_obs["position"].index.ravel() - 20).tolist() == [1, 2, 1]


@pytest.mark.parametrize(
    "make_env, message",
    [
        (type("TextLine", (Line,), {"observation_space": spaces.Dict(a=spaces.Text(3))}), "has a Text"),
        (type("BinaryLine", (Line,), {"action_space": spaces.MultiBinary(2)}), "must be Discrete"),
        (type("HalfOpenLine", (Line,), {"action_space": spaces.Box(0, np.inf, (1,))}), "unbounded"),
        (lambda: wrappers.ClipAction(gymnasium.make("Pendulum-v1")), "Remove any ClipAction"),
        (lambda: wrappers.TimeLimit(wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1")), 5), "statistics"),
        (partial(wrappers.TimeLimit, Line(), 5), "the same Line twice"),
        (lambda: gymnasium.vector.SyncVectorEnv([Line]), "returns SyncVectorEnv"),
    ],
)
def test_unsupported_environments_are_rejected(make_env, message):
    with pytest.raises(leo.UsageError, match=message):
        from_gymnasium(make_env, NEVER)


def test_normalize_reward_is_rejected_only_where_the_reward_is_used():
    task = from_gymnasium(lambda: wrappers.NormalizeReward(Line()), GOALS)
    with pytest.raises(leo.UsageError, match="NormalizeReward"):
        leo.envs.with_task_reward(task)


def test_box_actions_are_scaled_to_the_bounds():
    actions = Actions(spaces.Box(np.array([0, 3, -1]), np.array([10, 3, 1]), dtype=float))
    assert actions.to_gymnasium(np.array([[-1.0] * 3, [0.5] * 3])).tolist() == [[0, 3, -1], [7.5, 3, 0.5]]
    assert actions.from_gymnasium(np.array([[7.5, 3, 0.5]])).tolist() == [[0.5, -1, 0.5]]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_every_action_is_in_its_space(dtype):
    low, high = np.sort(np.random.default_rng(0).normal(size=(2, 20, 5)), axis=0).astype(dtype)
    space = spaces.Box(low, high, dtype=dtype)
    values = np.array([-1, 1, 0.3, -7, 7, np.nan], np.float32)
    assert all(action in space for action in Actions(space).to_gymnasium(values[:, None].repeat(100, axis=1)))
    with pytest.raises(leo.UsageError, match="integers from 0 to 2"):
        Actions(Line.action_space).to_gymnasium(np.array([0, 3]))


def test_episode_steps_is_the_environments_time_limit():
    def make_door_key():
        return wrappers.FilterObservation(gymnasium.make("minigrid:MiniGrid-DoorKey-8x8-v0"), ["image"])

    factories = [make_door_key, partial(gymnasium.make, "CartPole-v1"), Line]
    assert [from_gymnasium(make_env, NEVER).env.episode_steps for make_env in factories] == [640, 500, None]


def test_painter_renders_the_live_environment():
    task = make_line_task(render_mode="rgb_array")
    state, render = single.reset(task, KEY)[0], task.env.painter()
    assert render(state)[0, 0, 0] == 100 and render(single.step(task, state, np.int32(2), KEY)[0])[0, 0, 0] == 101
    with pytest.raises(leo.UsageError, match='render_mode="rgb_array"'):
        make_line_task().env.painter()


def test_fingerprint_ignores_unseeded_randomness_but_detects_a_change():
    generator, config = np.random.default_rng(0), {"start_count": 2, "offset": 0}

    class RandomStartLine(Line):
        def reset(self, **options):
            super().reset(**options)
            self.position = config["offset"] + generator.integers(config["start_count"])
            return self.observe(), {}

    task = from_gymnasium(lambda: wrappers.TimeLimit(RandomStartLine(), 12), GOALS)
    unseeded = fingerprint.compute_fingerprint(task)
    assert not any(fingerprint.has_changed(unseeded, fingerprint.compute_fingerprint(task)) for _ in range(3))
    config["start_count"] = 1
    seeded = fingerprint.compute_fingerprint(task)
    config["offset"] = 1
    assert fingerprint.has_changed(seeded, fingerprint.compute_fingerprint(task))


@pytest.mark.slow
def test_worker_processes_survive_stop_signals_and_propagate_exceptions():
    class FailingLine(Line):
        def step(self, action):
            if self.position == 2:
                raise SimulatorError("contact solver failed")
            return super().step(action)

    task = from_gymnasium(FailingLine, NEVER, get_state=lambda *_: {"pid": os.getpid()}, processes=True)
    states = reset_batch(task, 2)
    pids = states.goal_input["pid"].tolist()
    assert len({os.getpid(), *pids}) == 3
    for pid, number in zip(pids, [signal.SIGINT, signal.SIGTERM], strict=True):
        os.kill(pid, number)
    for _ in range(2):
        states = step_batch(task, states, [2, 0])[0]
    assert states.obs["position"].tolist() == [2, -2]
    with pytest.raises(SimulatorError, match="contact solver") as caught, task.vector_env.propagate_errors():
        step_batch(task, states, [0, 0])
    assert "in step" in caught.value.__notes__[0]
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.slow
def test_run_is_repeatable_closes_its_environments_and_resumes_in_another_process(tmp_path):
    task, instances = make_tracked_task()
    first, second = (leo.train("leo_pqn", task, out=tmp_path / name, **SETTINGS) for name in "ab")
    assert all((a == b).all() for a, b in zip(list_arrays(first.agent), list_arrays(second.agent), strict=True))
    assert all(len(env.threads) == 1 and env.calls[-1] == "close" for env in instances)
    script = f"""
import json, leo, test_gymnasium
agent = leo.resume({str(tmp_path / "a")!r}, 8000, task=test_gymnasium.make_tracked_task()[0])
print(json.dumps([agent.step, agent.evaluate().mean_success, [moment.reached for moment in agent.pursue("at/2")]]))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == [8000, 1, [False, False, True]]


@pytest.mark.long
def test_ctrl_c_to_the_process_group_saves_a_run_with_worker_processes(tmp_path):
    script = f"""
import os, signal, gymnasium, leo
signal.signal(signal.SIGINT, signal.default_int_handler)
goals = leo.goals.each_value("cell", lambda obs: obs, range(16))
task = leo.envs.from_gymnasium(lambda: gymnasium.make("FrozenLake-v1"), goals, processes=True)
settings = dict(width=8, num_envs=2, rollout_length=4, steps=1e5, log_points=1000, eval_episodes=0)
leo.train("leo_pqn", task, out={str(tmp_path)!r}, loggers=[lambda _: os.killpg(0, signal.SIGINT)], **settings)
"""
    result = subprocess.run([sys.executable, "-c", script], start_new_session=True, capture_output=True, text=True)
    assert result.returncode != 0 and "leo-rl resume" in result.stderr, result.stderr
    assert len(list(tmp_path.glob("checkpoints/[0-9]*"))) == 1
