"""What a run stores and prints, tested with an agent that only counts, so that each run compiles in a moment."""

import json
import re
import shlex
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Chain, make_flags, read_untimed_records

import leo
from leo.run import RunDirectory, loggers, sweeps
from leo.run.references import resolve_recipe
from leo.storage import checkpoints, snapshots

SOURCE = """
import jax.numpy as jnp
from support import Chain, ConstantActionAgent
import leo

class CountingAgent(ConstantActionAgent):
    progress_sum: float = 0.0

    def learn(self, stream, progress, key):
        return CountingAgent(self.action, self.progress_sum + progress), {"progress_sum": self.progress_sum}

def make_task(cells=3):
    return Chain(cells, limit=6).task()

recipe = leo.Recipe("counting", leo.Settings, lambda *_: CountingAgent(jnp.array(1), jnp.zeros(())))
"""
CODE = {}
exec(SOURCE, CODE)
RECIPE, TASK = CODE["recipe"], CODE["make_task"]()
SETTINGS = {"num_envs": 2, "rollout_length": 4, "steps": 32, "log_points": 4, "eval_episodes": 0}
GRIDWORLD = SETTINGS | {"maze_size": 3}


@pytest.fixture(autouse=True)
def temporary_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stop_at(step):
    return lambda record: record["step"] == step and signal.raise_signal(signal.SIGTERM)


def get_logged_steps(path):
    return [record["step"] for record in RunDirectory(Path(path)).read_records()]


def run_printed_command(cli, output, label):
    command = shlex.split(re.findall(rf"{label}: (leo-rl .*)", output)[-1])
    code, out, error = cli(*command[1:])
    assert code == 0, error
    return out + error


@pytest.mark.parametrize("name", ["lr[0]", "a**b?", "50% of #1|é:x"])
def test_checkpoints_restore_under_any_path(name, tmp_path):
    states = {0: {"x": jnp.arange(3.0), "key": jax.random.key(1), "empty": jnp.zeros(0)}}
    checkpoints.save_checkpoint(tmp_path / name, 8, states, {})
    restored = checkpoints.restore_checkpoint(checkpoints.find_latest_checkpoint(tmp_path / name, print), states)[0]
    assert restored["x"].tolist() == [0, 1, 2] and restored["key"] == states[0]["key"]


def test_checkpoint_that_orbax_left_unmerged_under_brackets_is_restored(tmp_path, monkeypatch):
    directory, states = tmp_path / "lr[0]", {0: {"x": jnp.arange(3.0)}}
    with monkeypatch.context() as patch:  # write it as release 0.3 did
        patch.setattr(checkpoints, "_link_for_orbax", checkpoints.contextlib.nullcontext)
        checkpoints.save_checkpoint(directory, 8, states, {})
    assert not (directory / "8/arrays/manifest.ocdbt").exists()
    checkpoint = checkpoints.find_latest_checkpoint(directory, print)
    assert checkpoints.restore_checkpoint(checkpoint, states)[0]["x"].tolist() == [0, 1, 2]


def test_run_is_saved_before_the_final_evaluation_which_resume_completes(monkeypatch, capsys):
    def interrupt_evaluation(*_, **options):
        assert options["max_steps"] == 1
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(leo.run.TrainedAgent, "evaluate", interrupt_evaluation)
        leo.train(RECIPE, TASK, out="run", **SETTINGS | {"eval_episodes": 1, "eval_max_steps": 1})
    assert leo.load("run", task=TASK, recipe=RECIPE).step == 32 and get_logged_steps("run") == [8, 16, 24]
    for status in ("Finished.", "already finished."):
        leo.resume("run", task=TASK, recipe=RECIPE)
        output = capsys.readouterr().err  # in one step the agent reaches only cell 1, of three
        assert f"{status}\nFinal evaluation: mean success 0.333" in output
        assert get_logged_steps("run") == [
            8,
            16,
            24,
            32,
        ]
        assert "leo.load('run', task=..., recipe=...).evaluate()" in output


def test_run_is_saved_when_a_logger_raises():
    with pytest.raises(ZeroDivisionError):
        leo.train(RECIPE, out="run", loggers=[lambda record: 1 / (record["step"] - 16)], **GRIDWORLD)
    assert leo.load("run", recipe=RECIPE).step == 16
    leo.resume("run", recipe=RECIPE)
    assert get_logged_steps("run") == [8, 16, 24, 32]


def test_run_is_saved_and_simulators_are_closed_when_one_raises(capsys):
    open_simulators, records, is_faulty = set(), [], True

    class Simulator(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Discrete(21), gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            open_simulators.add(self)
            self.time = 0
            return 0, {}

        def step(self, action):
            self.time += 1
            if is_faulty and len(records) == 2 and self.time == 11:
                raise ZeroDivisionError("the simulator failed")
            return self.time, 0.0, False, self.time == 20, {}

        def close(self):
            open_simulators.discard(self)

    task = leo.envs.from_gymnasium(Simulator, leo.goals.each_value("at", lambda obs: obs, range(2)))
    with pytest.raises(ZeroDivisionError, match="the simulator failed"):
        leo.train(RECIPE, task, out="run", record=True, loggers=[records.append], **SETTINGS)
    assert "saved at step 16" in capsys.readouterr().err and not open_simulators
    is_faulty = False
    assert leo.resume("run", task=task, recipe=RECIPE).agent.progress_sum == (0 + 1 + 2 + 3) / 4
    assert get_logged_steps("run") == [8, 16, 24, 32] and not open_simulators
    recording = leo.data.read("run", task)  # no transition joins a saved observation to a simulator's later state
    assert len(recording) == 32 and (recording.next_obs.index - recording.obs.index == 1).all()


def test_full_disk_while_recording_is_reported_and_the_run_is_saved(cli, monkeypatch, caplog):
    open_file = Path.open

    def open_on_full_disk(path, *args, **options):
        if path.suffix == ".bin" and len(get_logged_steps("run")) == 2:
            raise OSError(28, "No space left on device")
        return open_file(path, *args, **options)

    Path("mine.py").write_text(SOURCE)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_on_full_disk)
        code, _, error = cli("train", "mine.py", "--record", *make_flags(**GRIDWORLD, out="run"))
    assert code == 1 and "No space left" in error and "saved at step 16" in error
    assert "Traceback" not in error + caplog.text
    run_printed_command(cli, error, "To resume")
    assert len(leo.data.read("run", leo.envs.make("gridworld", size=3))) == 32


def test_mistyped_steps_are_undone_and_no_agent_is_lost(capsys):
    def resume(steps, **options):
        return leo.resume("run", steps, recipe=RECIPE, **options)

    leo.train(RECIPE, out="run", **GRIDWORLD | {"steps": 30})
    agent_bytes, records = Path("run/agent-seed0.safetensors").read_bytes(), read_untimed_records(Path("run"))
    with pytest.raises(leo.run.Stopped):
        resume(320, loggers=[stop_at(80)])
    assert "leo.resume('run', steps=32, recipe=...)" in capsys.readouterr().err
    assert leo.load("run/previous/steps-32", recipe=RECIPE).step == 32
    with pytest.raises(leo.UsageError, match=r"must exceed the 80 .* earlier lengths: 32"):
        resume(64)
    assert resume(32).settings.steps == 30 and read_untimed_records(Path("run")) == records
    assert Path("run/agent-seed0.safetensors").read_bytes() == agent_bytes
    assert leo.load("run/previous/steps-320", recipe=RECIPE).step == 80
    with pytest.raises(leo.run.Stopped):
        resume(320, loggers=[stop_at(160)])
    assert resume(192).step == 192 and get_logged_steps("run") == [8, 16, 24, 32, 80, 160, 192]
    assert len(leo.results("run")) == 7
    with pytest.raises(leo.UsageError, match="seeds cannot be given"):
        resume(None, seeds=2)

    # A process that was killed while it restored a snapshot leaves this state.
    snapshots.create_snapshot(RunDirectory(Path("run")), 192)
    shutil.rmtree("run/checkpoints")
    Path("run/agent-seed0.safetensors").unlink()
    assert resume(None).step == 192 and list(snapshots.find_snapshots(RunDirectory(Path("run")))) == [32, 320]


def test_printed_commands_run_for_a_custom_task_and_recipe(cli):
    Path("my code.py").write_text(SOURCE)
    with pytest.raises(leo.run.Stopped):
        leo.train("my code.py", env="my code.py", env_args={"cells": 4}, out="a [b]", loggers=[stop_at(16)], **SETTINGS)
    output = cli("train", "my code.py", *make_flags(env="my code.py", out="a [b]"))[2]
    output = run_printed_command(cli, output, "resume that run")
    assert "4 goals" in run_printed_command(cli, output, "To evaluate")


@pytest.mark.slow
def test_resume_keeps_shards_and_loggers_until_they_are_changed(cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def list_wandb_files():
        return [path.name for path in Path("run").glob("wandb/offline-*/*.wandb")]

    Path("mine.py").write_text(SOURCE)
    with pytest.raises(leo.run.Stopped):
        leo.train(RECIPE, out="run", shards=2, tensorboard=True, wandb="project", loggers=[stop_at(16)], **GRIDWORLD)
    settings = leo.resume("run", recipe=RECIPE).settings
    assert (settings.shards, settings.tensorboard, settings.wandb) == (2, True, "project")
    assert len(set(list_wandb_files())) == 1
    options = "--steps 64 --shards 1 --no-tensorboard --wandb none"
    assert cli("resume", "run", "--recipe", "mine.py", *options.split())[0] == 0
    runtime = RunDirectory(Path("run")).read_description()["runtime"]
    assert (runtime["shards"], runtime["tensorboard"], runtime["wandb"]) == (1, False, None)
    events = EventAccumulator("run/tensorboard/seed0").Reload().Scalars("progress_sum")
    assert [(event.step, event.value) for event in events] == [(8, 0), (16, 0), (24, 0.25), (32, 0.75)]


@pytest.mark.slow
@pytest.mark.parametrize("error, exit_code", [(leo.run.Diverged, 1), (leo.run.Stopped, 255)])
def test_wandb_gets_each_record_immediately_and_the_exit_code(error, exit_code, tmp_path, monkeypatch):
    import wandb

    runs, exit_codes, init, finish = [], [], wandb.init, wandb.Run.finish
    monkeypatch.setattr(wandb, "init", lambda **options: runs.append(init(**options)) or runs[-1])
    monkeypatch.setattr(wandb.Run, "finish", lambda run, exit_code: exit_codes.append(exit_code) or finish(run))
    with pytest.raises(error), loggers.open_wandb("project", tmp_path, range(1), "id", {}) as log_record:
        log_record({"step": 10, "seed": 0, "loss": 1.0})
        log_record({"step": 20, "seed": 0, "loss": 2.0})
        assert runs[0].summary["loss"] == 2
        raise error
    assert exit_codes == [exit_code]


@pytest.mark.parametrize("values", [[1, 2], (1, 2), range(1, 3), np.array([1, 2]), list(np.array([1.0, 2.0]))])
def test_any_sequence_is_swept(values):
    points = sweeps.expand_sweep(RECIPE, {"seed": values, "goals": ("a", "b"), "out": "s"})
    assert [(RECIPE.configure(**x).seed, str(x["out"])) for x in points] == [(1, "s/seed=1"), (2, "s/seed=2")]


def test_sweep_reads_its_data_once_and_resumes_from_any_directory(tmp_path, monkeypatch):
    obs, flag = {"cell": np.zeros(8, int)}, np.zeros(8, bool)
    reads, data = [], leo.Transitions(obs, np.zeros(8, int), obs, flag, flag)
    monkeypatch.setattr(leo.data, "read", lambda path, task: reads.append(Path(path).read_text()) or data)
    Path("data.npz").write_text("content")
    with pytest.raises(leo.run.Stopped):  # the signal arrives with the first run's last update
        leo.train(RECIPE, TASK, out="runs/sweep", data="data.npz", seed=range(2), loggers=[stop_at(32)], **SETTINGS)
    assert reads == ["content"] and not Path("runs/sweep/seed=1").exists()
    monkeypatch.chdir("runs")
    leo.resume("sweep", task=TASK, recipe=RECIPE)
    assert reads == ["content"] * 2 and get_logged_steps("sweep/seed=1") == [8, 16, 24, 32]

    shutil.copytree("sweep/seed=0", "single")
    assert leo.results(".").groupby("run").size().to_dict() == {"single": 4, "sweep/seed=0": 4, "sweep/seed=1": 4}

    (tmp_path / "data.npz").rename("moved.npz")
    with pytest.raises(leo.UsageError, match="Pass --data"):
        leo.resume("single", task=TASK, recipe=RECIPE)
    assert leo.resume("single", task=TASK, recipe=RECIPE, data="moved.npz").step == 32
    directory = RunDirectory(Path("single"))  # as format version 2 stored it
    stored = directory.read_description() | {"version": 2, "data": data.sampled_checksum()}
    directory.description_file.write_text(json.dumps(stored))
    assert leo.resume("single", task=TASK, recipe=RECIPE, data=data).step == 32
    with pytest.raises(leo.UsageError, match="data set has changed"):
        leo.resume("single", task=TASK, recipe=RECIPE, data=replace(data, action=np.ones(8, int)))


def test_auxiliary_goals_count_in_no_score():
    def train_task(out, auxiliary):
        task = leo.envs.Task(TASK.env, replace(TASK.goals, auxiliary=frozenset(auxiliary)))
        leo.train(RECIPE, task, out=out, **SETTINGS | {"eval_episodes": 1})
        return leo.results(out).iloc[-1]

    row = train_task("some", ["cell/0", "cell/1"])
    assert (row.goals_seen, row.eval_per_goal, row.live_per_goal) == (1, {"cell/2": 1}, {"cell/2": row.live_success})
    assert not [name for name in train_task("all", TASK.goals.names).index if "success" in name]


def test_out_of_range_index_that_random_actions_miss_stops_training():
    class LongChain(Chain):
        def step(self, state, action, key):  # only 300 consecutive moves reach the last cell
            return super().step(state | {"cell": state["cell"] * action}, action, key)

        def observe(self, state):
            return {"cell": leo.nets.OneHot(state["cell"], self.cells - 1)}

    with pytest.raises(leo.UsageError, match="cell"):
        leo.train(RECIPE, LongChain(301).task(), out="run", **SETTINGS | {"steps": 800})
    assert get_logged_steps("run") == [200, 400]


def test_edited_built_in_recipe_is_stored_under_another_name():
    built_in = leo.run.find_recipe("pqn")
    source = Path(built_in.build.__code__.co_filename).read_text()
    Path("copy.py").write_text(source)
    Path("edited.py").write_text(source + "\n# edited\n")
    recipes = ["pqn", "copy.py", "edited.py", replace(built_in, source=lambda source, settings: source)]
    resolved = [(recipe.name, reference) for recipe, reference in map(resolve_recipe, recipes)]
    assert resolved == [("pqn", None), ("pqn", None), ("pqn-custom", "edited.py"), ("pqn-custom", "...")]
    Path("run").mkdir()
    Path("run/run.json").write_text(json.dumps({"version": 3, "recipe": "pqn"}))
    with pytest.raises(leo.UsageError, match="trained with pqn, but recipe is pqn-custom"):
        leo.resume("run", recipe=recipes[-1])


def test_accelerator_run_mentions_the_large_preset(monkeypatch, capsys):
    recipe = replace(RECIPE, presets={"quick": {}, "large": {}, "large/gridworld": {}})
    for is_cpu in (True, False):
        monkeypatch.setattr(leo.backend, "is_cpu", lambda is_cpu=is_cpu: is_cpu)
        leo.train(recipe, out=str(is_cpu), **GRIDWORLD)
        assert ("--preset large" in capsys.readouterr().err) != is_cpu
