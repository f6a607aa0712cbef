"""Data sets: validation, file layouts, and offline learning."""

import gzip
from dataclasses import replace

import equinox as eqx
import gymnasium
import h5py
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, TINY, Chain, ConstantActionAgent, assert_close
from tasks import Corridor

import leo
from leo import Transitions, data
from leo.envs import Task
from leo.envs.gridworld import MOVES
from leo.goals import GoalSet, each_value
from leo.run.program import Program

CHAIN = Chain(4).task()
CELLS = np.array([0, 1, 2, 0, 1])  # two episodes, with no flag between them
WALK = Transitions({"cell": CELLS}, np.ones(5), {"cell": CELLS + 1}, CELLS == 9, np.zeros(5, int))
WALK_ARRAYS = {"obs.cell": CELLS, "next_obs.cell": CELLS + 1} | {
    name: getattr(WALK, name) for name in ("action", "terminated", "truncated")
}


def make_gymnasium_env(observation_space, action_space=None):
    class SampledEnv(gymnasium.Env):
        """Emits random observations, in episodes of three steps."""

        def reset(self, *, seed=None, options=None):
            self.step_count = 0
            return observation_space.sample(), {}

        def step(self, action):
            self.step_count += 1
            return observation_space.sample(), 0.5 * self.step_count, self.step_count == 3, False, {}

    SampledEnv.observation_space, SampledEnv.action_space = (
        observation_space,
        action_space or gymnasium.spaces.Discrete(2),
    )
    observation_space.seed(0)
    return SampledEnv()


def make_gymnasium_task(observation_space, predicate=lambda obs: False, **options):
    goals = GoalSet.from_predicates({"goal": predicate})
    return leo.envs.from_gymnasium(lambda: make_gymnasium_env(observation_space), goals, **options)


def sample_stream(task, transitions, sequences=20, length=3):
    source, agent = data.Offline(task, data.checked(transitions, task), sequences, length), ConstantActionAgent()
    return eqx.filter_jit(source.step)(agent, source.init(agent), 0.0, KEY)[1]


def test_stream_has_rewards_from_the_predicates_and_is_truncated_at_discontinuities():
    stream = sample_stream(CHAIN, WALK)
    cell, next_cell = stream.obs["cell"].index, stream.next_obs["cell"].index
    assert {tuple(x) for x in cell.T.tolist()} == {(0, 1, 2), (1, 2, 0), (2, 0, 1), (0, 1, 0), (1, 0, 1)}
    assert (stream.outcome.reward.argmax(axis=-1) == next_cell).all() and (next_cell == cell + 1).all()
    assert (stream.truncated[:-1] == (cell[1:] == 0)).all() and stream.seen.tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"terminated": np.zeros(4)}, r"terminated has shape \[4\], but there are 5 actions"),
        ({"action": np.array(list("abcde"))}, "action must be numeric"),
        ({"action": [1, 1, 1, 2, 1]}, "Row 3 of the data's action has 2, but must be an integer from 0 to 1"),
        ({"action": [1, 0.5, 1, 1, 1]}, "Row 1 of the data's action"),
        ({"action": [[1], [1, 1], [1], [1], [1]]}, "rows of the data's action differ in shape"),
        ({"action": np.ones((5, 2))}, "An action of the data has 2 elements"),
        ({"truncated": [0, 0, 7, 0, 0]}, "Row 2 of the data's truncated has 7, but must be 0 or 1"),
        ({"obs": {"cell": [0, 1, 2, 0, np.nan]}}, "Row 4 of the data's obs.cell has nan, but must be finite"),
        ({"obs": {"cell": [0, 1, 2, 2**32, 1]}}, "Row 3 of the data's obs.cell has 4294967296.*int32"),
        ({"next_obs": {"cell": CELLS + 2}}, "Row 2 of the data's next_obs.cell has 4"),
        ({"obs": {"position": CELLS}}, "needs obs.cell, but the data have only obs.position"),
        ({"next_state": {"time": CELLS}}, "needs next_state.cell"),
        ({"next_state": {"cell": CELLS / 2}}, "Row 1 of the data's next_state.cell has 0.5"),
    ],
)
def test_invalid_data_error_names_the_field_and_row(change, message, monkeypatch):
    monkeypatch.setattr(data.transitions, "_BLOCK_BYTES", 80)
    with pytest.raises(leo.UsageError, match=message):
        data.checked(replace(WALK, **change), CHAIN)


@pytest.mark.parametrize(
    "dtype, value",
    [(np.uint8, 0.5), (np.uint8, 256), (np.uint8, -1), (np.float32, 1e300), (np.float32, 2**24 + 1), (np.int32, 2**31)],
)
def test_cast_that_changes_a_value_is_rejected(dtype, value):
    task = make_gymnasium_task(gymnasium.spaces.Box(0, 255, (2,), dtype))
    obs = np.array([[0, 0]] * 4 + [[0, value]])
    with pytest.raises(leo.UsageError, match=f"Row 4 of the data's obs .* {np.dtype(dtype)}"):
        data.checked(replace(WALK, obs=obs, next_obs=0 * obs), task)


def test_goals_are_evaluated_in_the_dtype_of_the_task():
    task = make_gymnasium_task(gymnasium.spaces.Discrete(4), lambda obs: jnp.abs(obs - 3) <= 1)
    stream = sample_stream(task, replace(WALK, obs=CELLS.astype(np.uint8), next_obs=CELLS.astype(np.uint8) + 1))
    assert (stream.outcome.achieved[..., 0] == (stream.next_obs.index >= 2)).all()


def test_goals_read_next_state_when_the_task_has_get_state():
    space, get_state = gymnasium.spaces.Discrete(4), lambda env, obs, info: {"x": 0.0, "unread": 0}
    task = make_gymnasium_task(space, lambda state: state["x"] > 25, get_state=get_state)
    transitions = replace(WALK, obs=CELLS, next_obs=CELLS + 1)
    with pytest.raises(leo.UsageError, match=r"Add next_state\.x to the data"):
        data.checked(transitions, task)
    stream = sample_stream(task, replace(transitions, next_state={"x": 10 * (CELLS + 1)}))
    assert (stream.outcome.achieved[..., 0] == (stream.next_obs.index == 3)).all()


def test_transformed_observation_does_not_replace_the_state_field_of_the_same_name():
    class Mirrored(Chain):
        def observe(self, state):
            return {"cell": 3 - state["cell"]}

    with pytest.raises(leo.UsageError, match=r"Add next_state\.cell"):
        data.checked(WALK, Mirrored(4).task())


def test_task_reward_reads_the_logged_rewards():
    task = leo.envs.with_task_reward(make_gymnasium_task(gymnasium.spaces.Discrete(4)))
    transitions = replace(WALK, obs=CELLS, next_obs=CELLS + 1)
    with pytest.raises(leo.UsageError, match="the data have no reward"):
        data.checked(transitions, task)
    stream = sample_stream(task, replace(transitions, reward=-0.5 * CELLS))
    assert (stream.outcome.reward[..., -1] == -0.5 * stream.obs.index).all()


def test_checksum_covers_every_row():
    cells = np.zeros(5000, int)
    original = Transitions(cells, cells, cells, cells, cells)
    changed = replace(original, next_obs=np.arange(5000) // 2 * (np.arange(5000) == 2))
    assert original.checksum() == replace(original, obs=cells.copy()).checksum() != changed.checksum()
    assert original.sampled_checksum() == changed.sampled_checksum()
    assert replace(WALK, reward=CELLS).sampled_checksum() == 3668309495  # as release 0.3.0 computed it


def test_native_layout_reads_from_npz_and_from_memory_mapped_npy(tmp_path):
    np.savez(tmp_path / "walk.npz", **WALK_ARRAYS, **{"infos.note": np.array([{}])})
    for name, x in WALK_ARRAYS.items():
        np.save(tmp_path / f"{name}.npy", x)
    for path in (tmp_path / "walk.npz", tmp_path):
        assert_close(data.read(path, CHAIN).arrays, WALK.arrays)
    assert isinstance(data.checked(data.read(tmp_path, CHAIN), CHAIN).action, np.memmap)


# Two episodes: 0 1 2 3, and 10 11 12. A step is (obs, next_obs, end), and None is a next state that was not logged.
TRUNCATED = [(0, 1, ""), (1, 2, ""), (2, 3, "truncated"), (10, 11, ""), (11, 12, "truncated")]
TERMINATED = [(0, 1, ""), (1, 2, ""), (2, 3, "terminated"), (10, 11, ""), (11, 12, "truncated")]
UNLOGGED = [(0, 1, ""), (1, 2, ""), (2, None, "terminated"), (10, 11, "truncated")]
STATES, STEPS = {"observations": [0, 1, 2, 3, 10, 11, 12]}, {"observations": [0, 1, 2, 10, 11]}
PAIRS, REWARDS = STEPS | {"next_observations": [1, 2, 3, 11, 12]}, {"rewards": [0.0] * 5}
D4RL_FLAGS = {"terminals": [0, 0, 1, 0, 0], "timeouts": [0, 0, 0, 0, 1]}
LAYOUTS = {
    "ogbench_raw": (STATES | {"terminals": [0, 0, 0, 1, 0, 0, 1], "qpos": [0] * 7}, TRUNCATED),
    "ogbench_compact": (STATES | {"terminals": [0, 0, 1, 1, 0, 1, 1], "valids": [1, 1, 1, 0, 1, 1, 0]}, TRUNCATED),
    "ogbench_regular": (PAIRS | {"terminals": [0, 0, 1, 0, 1]}, TRUNCATED),
    "ogbench_single_task": (PAIRS | REWARDS | {"terminals": [0, 0, 1, 0, 1], "masks": [1, 1, 0, 1, 1]}, TERMINATED),
    "d4rl": (PAIRS | D4RL_FLAGS | {"infos/qvel": [0] * 5, "metadata/iteration": 3}, TERMINATED),
    "d4rl_without_next_observations": (STEPS | REWARDS | D4RL_FLAGS, UNLOGGED),
    "d4rl_without_timeouts": (
        {"observations": [0, 1, 2, 3, 10, 11], "rewards": [[0.0]] * 6, "terminals": [[0]] * 5 + [[1]]},
        [(0, 1, ""), (1, 2, ""), (2, 3, "truncated"), (10, 11, ""), (11, None, "terminated")],
    ),
    "d4rl_qlearning_dataset": (
        STEPS | REWARDS | {"next_observations": [1, 2, 10, 11, 12], "terminals": [0, 0, 1, 0, 0]},
        [*UNLOGGED[:3], (10, 11, ""), (11, 12, "")],
    ),
}


@pytest.mark.parametrize("suffix", ["npz", "hdf5"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_benchmark_layout_gives_exactly_the_logged_steps(layout, suffix, tmp_path):
    (arrays, expected), path, env = LAYOUTS[layout], tmp_path / f"data.{suffix}", Chain(13)
    arrays, env.episode_steps = arrays | {"actions": arrays["observations"]}, 4
    if suffix == "npz":
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    actual = data.read(path, env.task())
    next_obs = np.where(False if actual.next_obs_missing is None else actual.next_obs_missing, None, actual.next_obs)
    ends = np.select([actual.terminated, actual.truncated], ["terminated", "truncated"], "")
    assert list(zip(actual.obs, next_obs, ends, strict=True)) == expected and (actual.action == actual.obs).all()


def test_terminal_step_without_a_logged_next_state_achieves_no_goal():
    stream = sample_stream(CHAIN, replace(WALK, terminated=CELLS == 2, next_obs_missing=CELLS == 2))
    assert (stream.outcome.reward.sum(axis=-1) == ~stream.terminated).all() and stream.terminated.any()


def write_truncated_npz(path):
    np.savez(path, **WALK_ARRAYS)
    path.write_bytes(path.read_bytes()[:-99])


@pytest.mark.parametrize(
    "write, message",
    [
        (lambda path: np.savez(path, **WALK_ARRAYS | {"action": np.array([{}])}), "action.npy holds Python objects"),
        (lambda path: np.savez(path, **WALK_ARRAYS, valids=CELLS), "its key valids is unknown"),
        (lambda path: np.savez(path, **PAIRS, **D4RL_FLAGS, actions=CELLS, dones=CELLS), "its key dones is unknown"),
        (lambda path: np.savez(path, **STEPS, actions=CELLS, terminals=CELLS), "Row 2 of the data's terminals has 2"),
        (lambda path: np.savez(path, **STEPS, actions=CELLS, terminals=[0]), r"terminals has shape \[1\]"),
        (lambda path: np.savez(path, **STEPS, **REWARDS, actions=CELLS, terminals=0 * CELLS), "Add timeouts"),
        (lambda path: np.savez(path, obs=CELLS), "it lacks action"),
        (write_truncated_npz, "corrupt or incomplete"),
        (lambda path: path.write_bytes(b"\x89HDF\r\n\x1a\n"), "corrupt or incomplete"),
        (lambda path: path.write_bytes(b""), "it is empty"),
        (lambda path: path.write_text("obs,action\n0,1\n"), "neither a .npz nor an HDF5 file"),
        (lambda path: path.write_bytes(b"\x80\x04}\x94."), "serialized Python objects"),
        (lambda path: path.write_bytes(gzip.compress(b"data")), "gzip"),
        (lambda path: (path.mkdir(), (path / "obs.npy").write_text("0 1 2")), "obs.npy is not a NumPy array"),
        (lambda path: path.mkdir(), "the directory has no .npy files"),
    ],
)
def test_invalid_file_error_names_the_cause(write, message, tmp_path):
    write(tmp_path / "data.npz")
    with pytest.raises(leo.UsageError, match=message) as error:
        data.read(tmp_path / "data.npz", CHAIN)
    assert "pickle" not in str(error.value)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_minari_data_set_equals_what_minari_loads(data_format, tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    spaces = gymnasium.spaces
    fields = {
        "image": spaces.Box(0, 255, (32, 40, 3), np.uint8),  # stored as JPEG
        "pair": spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(-1, 1, (2, 3))]),
    }
    action_space = spaces.Box(-2, 2, (1,))
    env = make_gymnasium_env(spaces.Dict(fields | {"mission": spaces.Text(5)}), action_space)
    collector = minari.DataCollector(env, data_format=data_format)
    for seed in range(2):
        collector.reset(seed=seed)
        for action in (2, 0, -1):
            collector.step(np.array([action], np.float32))
    episodes = list(collector.create_dataset("sampled-v0"))

    goals = GoalSet.from_predicates({"five": lambda obs: obs["pair"][0] == 5})
    task = leo.envs.from_gymnasium(lambda: make_gymnasium_env(spaces.Dict(fields), action_space), goals)
    paths = [tmp_path / "sampled-v0", *tmp_path.glob("sampled-v0/data/*.hdf5")]
    assert len(paths) == 1 + (data_format == "hdf5")
    for path in paths:
        actual = data.checked(data.read(path, task), task)
        for index, episode in enumerate(episodes):
            steps, expected = actual.rows(slice(3 * index, 3 * index + 3)), episode.observations
            assert_close(steps.obs, (expected["image"][:-1], *(x[:-1] for x in expected["pair"])))
            assert_close(steps.next_obs, (expected["image"][1:], *(x[1:] for x in expected["pair"])))
        assert actual.terminated.tolist() == [0, 0, 1] * 2 and actual.reward.tolist() == [0.5, 1, 1.5] * 2
    assert set(sample_stream(task, actual).action.ravel().tolist()) == {1, 0, -0.5}


@pytest.mark.parametrize("overrides", [{}, {"cql_weight": 0}])
def test_cql_prevents_overestimating_actions_absent_from_the_data(overrides, optimised):
    """The data always move right. Values start high, so an absent action is greedy unless the regulariser lowers it."""
    task = Task(Corridor(8), each_value("cell", lambda state: state["cell"], [7]))
    cell, never = np.arange(7), np.zeros(7, bool)
    logged = data.checked(Transitions(cell, 2 + 0 * cell, cell + 1, cell == 6, never, {"cell": cell + 1}), task)
    recipe = leo.run.find_recipe("leo_pqn")
    network = {"width": 32, "gamma": 0.8, "initial_value": 0.9, "dueling": False, "action_term": False}
    settings = recipe.configure(task, data="custom", steps=2e5, **network, **overrides)
    program = Program(recipe, task, settings, data.Offline(task, logged, settings.num_envs, settings.rollout_length))
    agent = program.agent(program.advance(program.compile(program.start), 0, settings.updates, True)[0])
    error = np.abs(agent.values(leo.nets.OneHot(cell, 8))[:, 0] - 0.8 ** (6 - cell)).max()
    assert error > 0.1 if overrides else error < 0.03


@pytest.mark.slow
def test_gridworld_learns_from_an_npz_of_observations(tmp_path, optimised):
    env, rng = leo.envs.make("gridworld", size=3, density=0).env, np.random.default_rng(0)
    cell, action, never = rng.integers(9, size=2000), rng.integers(5, size=2000), np.zeros(2000, bool)
    next_cell = np.clip(env.cells[cell] + MOVES[action], 0, 2) @ [3, 1]
    arrays = {"action": action, "terminated": never, "truncated": never}
    for name, x in {"obs": cell, "next_obs": next_cell}.items():
        arrays |= {f"{name}.cell": x, f"{name}.position": (2 * env.cells[x] + 1) / 3 - 1}
    np.savez(tmp_path / "data.npz", **arrays)
    settings = {"maze_size": 3, "maze_density": 0, "width": 32, "steps": 1e5, "eval_episodes": 0}
    agent = leo.train("leo_pqn", data=tmp_path / "data.npz", out=tmp_path / "run", **settings)
    assert agent.evaluate(8, max_steps=4).mean_success == 1


@pytest.mark.slow
def test_offline_run_resumes_only_on_the_same_data_and_ppo_rejects_data(tmp_path):
    settings = {name: x for name, x in TINY.items() if name != "maze_size"}
    leo.train("pqn", CHAIN, data=WALK, out=tmp_path / "run", **settings)
    with pytest.raises(leo.UsageError, match="data set has changed"):
        leo.resume(tmp_path / "run", 700, task=CHAIN, data=replace(WALK, action=np.zeros(5)))
    assert leo.resume(tmp_path / "run", 700, task=CHAIN, data=WALK).step == 704
    with pytest.raises(leo.UsageError, match="PPO"):
        leo.train("ppo", CHAIN, data=WALK, out=tmp_path / "ppo", **settings)
