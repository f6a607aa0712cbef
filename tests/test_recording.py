"""Recording a run's transitions, and verifying a recording against a task."""

import errno
import json
import shutil
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, Chain, ConstantActionAgent

import leo
from leo import data
from leo.agents import Rollout
from leo.envs import Task
from leo.goals import GoalSet

AGENT = ConstantActionAgent()


class KeyedChain(Chain):
    """Stores a PRNG key in its state, as many environments do."""

    def reset(self, key):
        return super().reset(key) | {"key": key}


ENV = KeyedChain(6, limit=7, random_start=True)
TASK = Task(ENV, ENV.task().goals + GoalSet.from_predicates({"late": lambda state: state["time"] > 3}))


def record_streams(task, directory, count=6):
    source = data.Recording(Rollout(task, 8, 2), directory)
    step, states, streams = eqx.filter_jit(source.step), [source.init(AGENT)], []
    for key in jax.random.split(KEY, count):
        state, stream = jax.block_until_ready(step(AGENT, states[-1], 0.0, key))
        states.append(state)
        streams.append(stream)
    return source, step, states, streams


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return record_streams(TASK, tmp_path_factory.mktemp("recording"))


@pytest.fixture
def recording(original):
    """The recording of `original`, whose files are restored after the test."""
    directory = original[0].directory
    backup = shutil.copytree(directory, directory.with_name(directory.name + "-backup"))
    yield original
    shutil.rmtree(directory, ignore_errors=True)
    backup.rename(directory)


def convert_to_version_2(directory):
    index = json.loads((directory / "transitions.json").read_text())
    index = {name: index[name] for name in ("steps", "goals", "arrays")} | {"version": 2}
    (directory / "transitions.json").write_text(json.dumps(index))
    for path in directory.glob("state-*"):
        path.unlink()


@pytest.mark.parametrize("version", [2, 3])
def test_resumed_recording_overwrites_later_streams_and_serves_a_subset_of_its_goals(version, recording):
    source, step, states, streams = recording
    if version == 2:
        convert_to_version_2(source.directory)
    source.check_files(2, 16)
    state, stream = jax.block_until_ready(step(AGENT, states[2], 0.0, jax.random.key(1)))
    assert state["recorded"]["streams"] == 3
    task = Task(ENV, TASK.goals.select("cell/[23]"))
    transitions = data.checked(data.read(source.directory, task), task)
    expected = np.concatenate([x.obs["cell"].index.T.ravel() for x in (*streams[:2], stream)])
    assert transitions.obs["cell"].index.tolist() == expected.tolist()
    offline = data.Offline(task, transitions, 8, 2)
    stream = eqx.filter_jit(offline.step)(AGENT, offline.init(AGENT), 0.0, KEY)[1]
    assert (stream.outcome.achieved == (stream.next_obs["cell"].index[..., None] == np.array([2, 3]))).all()


class LongStride(KeyedChain):
    def step(self, state, action, key):
        return super().step(state, 2 * action, key)


class Mirrored(KeyedChain):
    def observe(self, state):
        return super().observe(state | {"cell": 5 - state["cell"]})


@pytest.mark.parametrize(
    "task, message",
    [
        (Task(ENV, GoalSet.from_predicates({"late": lambda state: state["time"] > 5})), "the goal late differ"),
        (Task(ENV, GoalSet.from_predicates({"early": lambda state: state["time"] < 5})), "no outcomes for the goal"),
        (Task(Mirrored(**vars(ENV)), TASK.goals), "observations of the same states differ"),
        (Task(LongStride(**vars(ENV)), TASK.goals), "same actions lead to different observations"),
    ],
)
def test_recording_of_another_task_is_rejected(task, message, original):
    data.checked(data.read(original[0].directory, TASK), TASK)
    with pytest.raises(leo.UsageError, match=message):
        data.checked(data.read(original[0].directory, task), task)


def test_version_2_recording_is_verified_on_its_observations(tmp_path):
    task = leo.envs.make("gridworld", size=4, density=0)
    record_streams(task, tmp_path, 2)
    convert_to_version_2(tmp_path)
    assert len(data.checked(data.read(tmp_path, task), task)) == 32
    shifted = GoalSet.of(task.goals.names, lambda state: state.cell == jnp.arange(16) + 1)
    for other in (replace(task, goals=shifted), leo.envs.make("gridworld", size=4, density=0.3, layout_seed=1)):
        with pytest.raises(leo.UsageError, match="recorded on another task"):
            data.read(tmp_path, other)


@pytest.mark.parametrize(
    "damage",
    [
        shutil.rmtree,
        lambda directory: (directory / "1.bin").unlink(),
        lambda directory: (directory / "0.bin").write_text("0"),
    ],
)
def test_resuming_without_the_recorded_files_is_rejected(damage, recording):
    source = recording[0]
    source.check_files(6, 16)
    with pytest.raises(leo.UsageError, match="lists only 96 steps"):
        source.check_files(7, 16)
    damage(source.directory)
    source.check_files(0, 16)
    with pytest.raises(leo.UsageError, match=r"recorded 96 steps .* missing or incomplete"):
        source.check_files(6, 16)


def test_deleted_file_is_not_refilled_with_zeros(recording, monkeypatch):
    source, step, states, _ = recording
    monkeypatch.setattr(source, "_write_error", None)  # so that it is restored afterwards
    (source.directory / "0.bin").unlink()
    jax.block_until_ready(step(AGENT, states[-1], 0.0, KEY))
    with pytest.raises(OSError, match="no longer holds the steps"):
        source.raise_if_failed()


def test_full_disk_is_raised_outside_the_compiled_call(recording, monkeypatch):
    def fail(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    source, step, states, _ = recording
    source.raise_if_failed()
    monkeypatch.setattr(source, "_write_error", None)  # so that it is restored afterwards
    monkeypatch.setattr(data.recording, "_append_arrays", fail)
    jax.block_until_ready(step(AGENT, states[-1], 0.0, KEY))
    with pytest.raises(OSError, match=r"Cannot write the recording in .*: No space left on device"):
        source.raise_if_failed()
    assert len(data.read(source.directory, TASK)) == 96
