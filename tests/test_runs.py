"""Stopping, resuming and extending runs, and the failures that must lose no work."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from support import TINY, Chain, ConstantActionAgent, make_flags, read_untimed_records

import leo
from leo.recipes import leo_pqn
from leo.run import RunDirectory
from leo.run.program import Program
from leo.settings import make_task
from leo.storage import checkpoints
from leo.storage.arrays import flatten_with_paths

pytestmark = pytest.mark.xdist_group("runs")
RUN = TINY | {"seeds": 2, "log_points": 7, "memory": 4, "replay_sequences": 2, "replay_size": 64}
RUN |= {"rare_replay_sequences": 2, "rare_replay_size": 64}
AGENT_FILES = ["agent-seed0.safetensors", "agent-seed1.safetensors"]


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    leo.train("leo_pqn", out=(directory := tmp_path_factory.mktemp("uninterrupted")), **RUN)
    return directory


def assert_same_run(directory, expected, agent_files=AGENT_FILES):
    assert read_untimed_records(directory) == read_untimed_records(expected)
    assert all((directory / name).read_bytes() == (expected / name).read_bytes() for name in agent_files)


def train_until_signal(directory, step, signal_number=signal.SIGTERM, recipe="leo_pqn", settings=RUN):
    def send_signal(record):
        if record["step"] >= step and record["seed"] == 0:
            signal.raise_signal(signal_number)

    with pytest.raises(leo.run.Stopped):
        leo.train(recipe, out=directory, loggers=[send_signal], **settings)


def launch_training(directory, **options):
    command = [sys.executable, "-m", "leo", "train", "leo_pqn", *make_flags(out=directory, checkpoint_seconds=0, **RUN)]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores SIGINT, as would this
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def test_metrics_have_a_record_per_seed_and_log_point(uninterrupted_run):
    records = RunDirectory(uninterrupted_run).read_records()
    expected = [(update, seed) for update in (2, 5, 8, 11, 14, 17, 20) for seed in (0, 1)]
    assert [(record["step"] // 32, record["seed"]) for record in records] == expected
    assert all(x["steps_per_second"] > 0 and x["seconds"] > x["training_seconds"] for x in records)


@pytest.mark.slow
def test_each_of_five_seeds_equals_its_own_run(uninterrupted_run, tmp_path):
    leo.train("leo_pqn", out=tmp_path, **RUN | {"seed": 1, "seeds": 5})
    records = read_untimed_records(tmp_path)
    assert len({tuple(x["loss"] for x in records if x["seed"] == seed) for seed in range(1, 6)}) == 5
    assert records[::5] == read_untimed_records(uninterrupted_run)[1::2]


def test_resume_after_signals_is_bit_identical(uninterrupted_run, tmp_path):
    train_until_signal(tmp_path, 100, signal.SIGINT)
    assert leo.load(tmp_path).step == 160
    train_until_signal(tmp_path, 400, signal.SIGTERM)
    leo.resume(tmp_path)
    assert_same_run(tmp_path, uninterrupted_run)


@pytest.mark.slow
def test_resume_restores_the_replay_buffer(tmp_path):
    settings = {"width": 8, "num_envs": 4, "rollout_length": 4, "minibatch_size": 16, "replay_sequences": 8}
    settings |= {"steps": 160, "eval_episodes": 0}
    leo.train("leo_td3", out=tmp_path / "a", **settings)
    train_until_signal(tmp_path / "b", 80, recipe="leo_td3", settings=settings)
    leo.train("leo_td3", out=tmp_path / "b", **settings)
    assert_same_run(tmp_path / "a", tmp_path / "b", AGENT_FILES[:1])


@pytest.mark.slow
def test_resume_continues_a_loop_escape(tmp_path):
    settings = TINY | {"loop_escape_steps": 30, "loop_escape_in_training": True, "initial_value": 0.3}
    expected = leo.train("leo_pqn", out=tmp_path / "a", **settings)
    train_until_signal(tmp_path / "b", 320, recipe="leo_pqn", settings=settings)
    shapes = flatten_with_paths(Program(leo_pqn.recipe, expected.task, expected.settings).shapes[0])
    checkpoint = checkpoints.find_latest_checkpoint(tmp_path / "b" / "checkpoints", print)
    arrays = checkpoints.restore_checkpoint(checkpoint, {0: shapes})[0]
    (step_count,) = (x for name, x in arrays.items() if name.endswith("escape_state.step_count"))
    assert (step_count < 0).any()  # an escape is in progress
    leo.train("leo_pqn", out=tmp_path / "b", **settings)
    assert_same_run(tmp_path / "a", tmp_path / "b", AGENT_FILES[:1])


@pytest.mark.slow
def test_resume_after_sigkill_and_lock_against_a_second_process(uninterrupted_run, tmp_path):
    partial, metrics = tmp_path / "checkpoints" / "partial", tmp_path / "metrics.jsonl"
    kill_conditions = [
        lambda: (tmp_path / "run.json").exists(),
        lambda: (partial / "arrays").exists(),
        lambda: len(checkpoints.list_checkpoints(partial.parent)) >= 1,
        lambda: metrics.read_text().count("\n") >= 6,
        lambda: metrics.read_text().count("\n") >= 10 and any(partial.glob("arrays*")),
    ]
    for should_kill in kill_conditions:
        with launch_training(tmp_path) as process:
            while not should_kill():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.001)
            process.send_signal(signal.SIGSTOP)
            try:
                with pytest.raises(leo.UsageError, match="Another process"):
                    leo.train("leo_pqn", out=tmp_path, **RUN)
            finally:
                process.kill()
    with metrics.open("a") as file:
        file.write('{"step": 9')  # a partially written line
    leo.train("leo_pqn", out=tmp_path, **RUN)
    assert_same_run(tmp_path, uninterrupted_run)


@pytest.mark.slow
def test_full_disk_exits_without_traceback_and_keeps_checkpoints(uninterrupted_run, tmp_path):
    train_until_signal(tmp_path, 100)
    before = read_files(tmp_path / "checkpoints")
    with launch_training(tmp_path, env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (6000, 6000))
        error = process.communicate()[1]
    assert process.returncode == 1 and "Error: Cannot write a checkpoint" in error and "Traceback" not in error
    assert read_files(tmp_path / "checkpoints") == before
    leo.train("leo_pqn", out=tmp_path, **RUN)
    assert_same_run(tmp_path, uninterrupted_run)


@pytest.mark.slow
def test_corrupt_checkpoint_falls_back_to_the_previous_one(uninterrupted_run, tmp_path, capsys):
    def corrupt_checkpoint(directory, step):
        largest = max(read_files(directory / "checkpoints" / step / "arrays"), key=lambda path: path.stat().st_size)
        largest.write_bytes(largest.read_bytes()[::-1])

    run, copy = tmp_path / "run", tmp_path / "copy"
    train_until_signal(run, 100)
    train_until_signal(run, 300)
    corrupt_checkpoint(run, "352")
    shutil.copytree(run, copy)
    leo.train("leo_pqn", out=run, **RUN)
    assert "352 is corrupt" in capsys.readouterr().err
    assert_same_run(run, uninterrupted_run)
    corrupt_checkpoint(copy, "160")
    before = read_files(copy)
    with pytest.raises(leo.UsageError, match="Every checkpoint"):
        leo.train("leo_pqn", out=copy, **RUN)
    assert read_files(copy) == before


def test_existing_run_or_directory_is_not_overwritten(uninterrupted_run, tmp_path, capsys):
    before = read_files(uninterrupted_run)
    assert leo.train("leo_pqn", out=uninterrupted_run, **RUN).step == 640
    assert "already finished" in capsys.readouterr().err
    with pytest.raises(leo.UsageError, match=r"steps was 640, now 900; .*width was 16, now 8"):
        leo.train("leo_pqn", out=uninterrupted_run, **RUN | {"width": 8, "steps": 900})
    with pytest.raises(leo.UsageError, match="recipe was leo_pqn, now pqn"):
        leo.train("pqn", out=uninterrupted_run, **RUN)
    assert read_files(uninterrupted_run) == before
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(leo.UsageError, match="not a run's"):
        leo.train("leo_pqn", out=tmp_path, **RUN)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.mark.slow
def test_divergence_stops_the_run_and_keeps_the_last_checkpoint(tmp_path):
    class DivergingAgent(ConstantActionAgent):
        def learn(self, stream, progress, key):
            return self, {"loss": jnp.where(progress >= 0.5, jnp.nan, 0)}

    recipe = leo.Recipe("diverging", leo.Settings, lambda *_: DivergingAgent(jnp.array(1)))
    settings = {name: x for name, x in TINY.items() if name in leo.Settings.model_fields}
    with pytest.raises(leo.run.Diverged, match=r"loss is not finite by step 480.*checkpoints/320"):
        leo.train(recipe, out=tmp_path, checkpoint_seconds=0, log_points=4, **settings)
    assert leo.load(tmp_path, recipe=recipe).step == 320 and "NaN" not in (tmp_path / "metrics.jsonl").read_text()


@pytest.mark.slow
def test_memory_is_independent_of_steps_and_is_checked():
    def get_temporary_bytes(**overrides):
        settings = leo_pqn.recipe.configure(**TINY | overrides)
        program = Program(leo_pqn.recipe, make_task(settings), settings)
        program.compile(program.start)
        return program.temporary_bytes

    assert get_temporary_bytes(steps=10**9) == get_temporary_bytes(steps=10**10) > 0
    with pytest.raises(leo.UsageError, match=r"does not fit.*GB for agents \(lower width"):
        get_temporary_bytes(width=10**6, layers=2)


@pytest.mark.slow
def test_dtype_changes_the_products_and_keeps_float32_parameters(uninterrupted_run, tmp_path, cli):
    assert cli("train", "leo_pqn", *make_flags(**RUN | {"seeds": 1}, dtype="bfloat16", out=tmp_path))[0] == 0
    loss, expected = (read_untimed_records(directory)[0]["loss"] for directory in (tmp_path, uninterrupted_run))
    assert loss != expected and loss == pytest.approx(expected, rel=0.1)
    assert jnp.bfloat16 not in {x.dtype for x in flatten_with_paths(leo.load(tmp_path).agent).values()}


def test_learn_must_keep_array_shapes(tmp_path):
    class GrowingAgent(ConstantActionAgent):
        def learn(self, stream, progress, key):
            return GrowingAgent(jnp.ones(2, int)), {}

    with pytest.raises(leo.UsageError, match=r"What learn returned.*action"):
        leo.train(leo.Recipe("growing", leo.Settings, lambda *_: GrowingAgent(jnp.array(1))), out=tmp_path)


@pytest.mark.parametrize("env, expected", [("custom", 2), ("mine:task", 2), ("named.py", 3), ("Reacher", 1)])
def test_custom_preset_entry_applies_to_custom_tasks(env, expected):
    presets = {"quick": {"num_envs": 1}, "quick/custom": {"num_envs": 2}, "quick/named.py": {"num_envs": 3}}
    assert leo.Recipe("mine", leo.Settings, None, presets).configure(env=env).num_envs == expected


@pytest.mark.slow
def test_resume_after_preset_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    custom = replace(leo_pqn.recipe, name="custom")
    for recipe in ("leo_pqn", custom):
        train_until_signal(None, 100, recipe=recipe, settings=TINY)
    gamma = leo_pqn.recipe.configure().gamma
    monkeypatch.setitem(leo_pqn.PRESETS["quick/gridworld"], "gamma", 0.5)
    assert leo.train("leo_pqn", **TINY).settings.gamma == gamma and len(os.listdir("runs")) == 2
    assert leo.train(custom, **TINY).settings.gamma == 0.5 and len(os.listdir("runs")) == 3
    assert leo.train("leo_pqn", **TINY | {"gamma": 0.5}).settings.gamma == 0.5 and len(os.listdir("runs")) == 4


def test_changed_task_is_refused_for_training_and_accepted_for_evaluation(tmp_path, monkeypatch):
    class RenamedFieldChain(Chain):
        def observe(self, state):
            return {"position": super().observe(state)["cell"]}

    settings, changed = {k: x for k, x in TINY.items() if k != "maze_size"}, Chain(4, limit=9).task()
    leo.train("leo_pqn", Chain(4, limit=6).task(), out=tmp_path, **settings)
    versions = RunDirectory(tmp_path).read_description()["versions"]
    assert versions["jax"] == jax.__version__ and "craftax" not in versions
    before = read_files(tmp_path)
    with pytest.raises(leo.UsageError, match="goals of Chain have changed"):
        leo.train("leo_pqn", changed, out=tmp_path, **settings)
    with pytest.raises(leo.UsageError, match="goals of Chain have changed"):
        leo.resume(tmp_path, 700, task=changed)
    with pytest.raises(leo.UsageError, match=r"observation.cell was OneHot of size 4.*now absent"):
        leo.load(tmp_path, task=RenamedFieldChain(4).task())
    assert read_files(tmp_path) == before and leo.load(tmp_path, task=changed).evaluate().mean_success > 0
    description = RunDirectory(tmp_path).read_description()
    description["task"]["fingerprint"]["draws"] = [0.0] * 5  # as if it came from a JAX with other random numbers
    RunDirectory(tmp_path).write_description(description)
    assert leo.resume(tmp_path, 700, task=changed).step == 704


@pytest.mark.slow
def test_ctrl_c_during_compilation_exits_immediately(tmp_path):
    with launch_training(tmp_path, env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}) as process:
        assert "Compiling" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read() and process.wait() == -signal.SIGINT
