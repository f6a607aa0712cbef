"""Saved agents and runs. Earlier releases wrote those in fixtures/, and every later release must open them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from support import KEY

import leo
from leo.nets import OneHot
from leo.run import identity
from leo.run.warm_start import WarmStart, inherit_network_settings
from leo.settings import LeoOptions
from leo.storage import agent_file, migrations
from leo.storage.arrays import flatten_with_paths, unflatten_from_paths
from leo.trained.saving import save_agent

FIXTURES = Path(__file__).parent / "fixtures"
AGENT = FIXTURES / "agent-v1.safetensors"
MIXED_AGENT = FIXTURES / "mixed-v2.safetensors"


@pytest.fixture(scope="module")
def agent():
    return leo.load(AGENT)


def make_mixed_task():
    maze = leo.envs.Gridworld(2, 0).task()
    return leo.envs.Task(
        maze.env, maze.goals + leo.goals.GoalSet.from_rewards(["paid"], lambda state: state.cell[None])
    )


def rewrite_metadata(path, **changes):
    metadata = agent_file.read_metadata(AGENT)
    metadata |= changes | {"settings": metadata["settings"] | changes.get("settings", {})}
    safetensors.numpy.save_file(safetensors.numpy.load_file(AGENT), path, {"leo-rl": json.dumps(metadata)})
    return path


def test_the_stored_agent_still_reaches_its_goals_by_each_policy(agent):
    assert [agent.evaluate(policy=name).mean_success for name in ("both", "leo", "UVFA")] == [1, 1, 1]


def test_the_stored_run_still_resumes(tmp_path):
    run = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    description, before = leo.run.RunDirectory(run).read_description(), leo.run.RunDirectory(run).read_records()
    agent, rows = (
        leo.train(description["recipe"], out=run, **description["settings"]),
        leo.run.RunDirectory(run).read_records(),
    )
    assert rows[:2] == before and len(rows) == 3 and agent.evaluate().mean_success == 1


def test_the_command_that_began_a_stored_run_finds_it_under_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(FIXTURES / "replay-v1", Path("runs/td3_her-point-maze-0123abcd"))
    overrides = {"width": 4, "layers": 1, "num_envs": 2, "rollout_length": 4, "minibatch_size": 8, "steps": 128}
    overrides |= {"replay_sequences": 2, "replay_size": 32, "goals": "point/0_*", "log_points": 2}
    recipe = leo.run.find_recipe("td3_her")
    for omitted in ("layers", "replay_size"):
        others = {name: value for name, value in overrides.items() if name != omitted}
        assert identity.find_run_directory(recipe, recipe.configure(**others), others).path != run
    monkeypatch.setitem(recipe.presets["quick"], "gamma", 0.5)
    assert leo.train("td3_her", **overrides).settings.gamma == 0.95 and list(Path("runs").iterdir()) == [run]
    assert [row["step"] for row in leo.run.RunDirectory(run).read_records()] == [64, 128]


def test_a_stored_run_with_soap_on_joined_goals_with_real_rewards_opens_and_resumes(tmp_path):
    run, task = shutil.copytree(FIXTURES / "joined-v1", tmp_path / "run"), make_mixed_task()
    assert leo.load(run, task=task).step == 256
    assert leo.resume(run, task=task).step == leo.load(run, task=task).step == 512


def test_a_stored_run_with_memory_and_replay_opens_and_is_extended(tmp_path):
    run = shutil.copytree(FIXTURES / "run-v2", tmp_path / "run")
    assert leo.load(run).evaluate().mean_success == 1
    agent = leo.resume(run, steps=8192 + 64)  # too few steps to learn the maze from scratch
    assert agent.step == 8192 + 64 and agent.evaluate().mean_success == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["escape-v2", "escape-v3"])
def test_a_recorded_run_with_loop_escape_rare_replay_and_soap_is_extended(name, tmp_path):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    stored = leo.load(run)
    recorded = leo.data.read(run, stored.task)
    actions, config = np.array(recorded.action), stored.settings
    assert (config.loop_escape_steps, config.loop_escape_in_training, config.rare_replay_sequences) == (3, True, 1)
    assert config.width == len(stored.task.goals)  # version 2 then has a preconditioner for the head's bias
    assert leo.resume(run, steps=1024).step == 1024
    extended = leo.data.read(run, stored.task)
    assert (actions.size, extended.action.size) == (512, 1024)
    np.testing.assert_array_equal(extended.action[:512], actions)


def test_a_stored_agent_with_mixed_goals_keeps_its_values_when_saved_again(tmp_path):
    task, recipe = make_mixed_task(), leo.run.find_recipe("leo_pqn")
    expected = [0.1782392, 0.1825443, 0.1773615, 0.2001257, 0.2114138]  # computed by the release that wrote the file
    save_agent(leo.load(MIXED_AGENT, task=task), tmp_path / "agent")
    for path in (MIXED_AGENT, tmp_path / "agent"):
        values = leo.load(path, task=task).agent.values(task.env.every_observation())
        np.testing.assert_allclose(values[0], expected, rtol=1e-5)
    config = recipe.configure(task, **inherit_network_settings(recipe, {"init": MIXED_AGENT}))
    with pytest.raises(leo.UsageError, match="Pass --no-bound-binary-goals"):
        WarmStart(recipe, task, config)


def test_stored_settings_get_the_current_names_and_the_former_defaults():
    class OwnSettings(leo.Settings):
        teacher: LeoOptions = LeoOptions()
        frequency: int = 1

    recipe = replace(leo.run.find_recipe("leo_pqn"), settings=OwnSettings, presets={"quick": {}})
    stored = {"patience": 7, "detour": 2, "train_straight": True, "frequency": 3, "teacher": {"caution": 0.5}}
    metadata = migrations.migrate_metadata({"version": 2, "settings": stored, "asked": ["teacher.caution"]})
    config = migrations.restore_settings(recipe, metadata["settings"])
    assert (config.goal_timeout, config.loop_escape_in_training, config.frequency) == (7, False, 3)
    assert (config.teacher.cql_weight, config.teacher.action_gap, config.teacher.optimizer) == (0.5, 0, "adam")
    assert metadata["asked"] == ["teacher.cql_weight"]
    changed = migrations.find_changed_defaults(config, recipe.configure(teacher={"optimizer": "soap"}))
    assert "teacher.action_gap" in changed and not {"teacher.optimizer", "goal_timeout"} & changed


def test_stored_arrays_are_renamed_added_and_dropped():
    stored = ["actors.goal", "agent.0.frames.0.basis", "agent.0.frames.1.basis", "agent.unknown"]
    expected = ["actors.scheduler_state.goal", "agent.0.preconditioners.0.basis", "actors.state.reward", "agent.new"]
    assert migrations.match_arrays(stored, expected) == (
        {expected[0]: stored[0], expected[1]: stored[1], "agent.new": "agent.new"},
        {"actors.state.reward"},
        {"agent.0.frames.1.basis"},
    )


def test_commands_one_goal_a_sequence_or_any_of_several(agent):
    names, env = agent.task.goals.names, agent.task.env
    state = env.reset(jax.random.split(KEY)[0])
    exact = env.exact_q(0.9)[state.cell]
    order = [names[i] for i in np.argsort(-exact.max(axis=1))]
    near, far, obs = order[0], order[-1], env.observe(state)
    assert exact[names.index(far), agent.act(obs, far.upper())] == exact[names.index(far)].max()
    assert [m.goal for m in agent.pursue(far, near, far) if m.reached] == [far, near, far]
    for several in ([far, near], f"{far}|{near}"):
        assert [(m.goal, m.reached) for m in agent.pursue(several)] == [(near, False), (near, True)]
    assert all(exact[names.index(name)].max() == 1 for name in agent.reachable(obs, 2))


def test_invalid_commands_name_their_cause(agent):
    obs = agent.task.example_obs
    with pytest.raises(leo.UsageError, match="Nearest: cell/"):
        agent.act(obs, "cel/1_1")
    with pytest.raises(leo.UsageError, match="Expected one observation"):
        agent.act(agent.task.env.every_observation(), agent.task.goals.names[0])
    faults = {
        r"observation.cell is missing": {"place": obs["cell"], "position": obs["position"]},
        r"observation.position is not always finite": obs | {"position": np.array([0, np.nan])},
        r"OneHot of size 9, has indices from 15": obs | {"cell": OneHot(15, 9)},
        r"is OneHot of size 10": obs | {"cell": OneHot(1, 10)},
    }
    for message, fault in faults.items():
        with pytest.raises(leo.UsageError, match=message):
            agent.act(fault, agent.task.goals.names[0])
    with pytest.raises(leo.UsageError, match="by name"):
        agent.act(obs, [0.5, 0.5])


@pytest.mark.parametrize(
    "change", [{"recipe": "planted:recipe"}, {"recipe": "planted.py"}, {"settings": {"env": "planted:task"}}]
)
def test_loading_imports_nothing_that_the_file_names(change, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("planted.py").write_text("open('imported', 'w')")
    with pytest.raises(leo.UsageError, match="custom"):
        leo.load(rewrite_metadata(tmp_path / "agent", **change))
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"version": 4}, "format version 4"),
        ({"goals": ["cell/0_0", "cell/0_2", "cell/0_1"]}, "has 3 goals.*goal 1 was cell/0_2, now cell/0_1"),
        ({"settings": {"width": 9}}, "does not fit"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(change, message, tmp_path):
    with pytest.raises(leo.UsageError, match=message):
        leo.load(rewrite_metadata(tmp_path / "agent", **change))


def test_a_truncated_file_is_refused(tmp_path):
    (tmp_path / "agent").write_bytes(AGENT.read_bytes()[:-9])
    with pytest.raises(leo.UsageError, match="corrupt"):
        leo.load(tmp_path / "agent")


def test_a_warm_start_keeps_each_old_goals_values_by_name_and_new_goals_start_fresh(agent):
    recipe, old = leo.run.find_recipe("dual_leo_pqn"), agent.task.goals
    settings = agent.settings.model_copy(update={"init": AGENT})
    goals = old.select("cell/2_*") + old.select("cell/0_1") + old.select("cell/1_1")
    features = jax.tree.map(lambda x: x[np.array([6, 7, 8, 1, 4])], old.features)
    task = leo.envs.Task(agent.task.env, replace(goals, names=(*goals.names[:4], "new"), features=features))
    fresh, obs = recipe.build(task, settings, KEY), task.env.every_observation()
    warm = unflatten_from_paths(fresh, WarmStart(recipe, task, settings)(flatten_with_paths(fresh)))
    values = warm.teacher.network(obs)
    np.testing.assert_allclose(values[:, :4], agent.agent.teacher.network(obs)[:, np.array([6, 7, 8, 1])], rtol=1e-6)
    np.testing.assert_allclose(values[:, 4], settings.teacher.initial_value, atol=0.005)
    np.testing.assert_array_equal(
        warm.student.network(obs, 3 + 0 * obs["cell"].index),
        agent.agent.student.network(obs, 1 + 0 * obs["cell"].index),
    )
    with pytest.raises(leo.UsageError, match="does not fit this agent"):
        WarmStart(recipe, task, settings.model_copy(update={"width": 5}))


def test_a_warm_start_takes_the_network_settings_of_the_stored_agent(agent):
    recipe, stored = leo.run.find_recipe("dual_leo_pqn"), agent.settings
    overrides = inherit_network_settings(recipe, {"init": str(AGENT), "gamma": 0.5, "width": stored.width})
    config = recipe.configure(**overrides)
    assert (config.teacher.width, config.layers, config.gamma) == (stored.teacher.width, stored.layers, 0.5)
    assert config.teacher.width != recipe.configure().teacher.width and "learning_rate" not in overrides
    assert WarmStart(recipe, agent.task, config).arrays
    with pytest.raises(leo.UsageError, match=r"teacher.layer_norm is False, but the agent in .* = True"):
        inherit_network_settings(recipe, {"init": AGENT, "teacher": {"layer_norm": False}})


def test_a_warm_start_refuses_to_leave_a_stored_array_unused(agent):
    teacher = agent.settings.teacher.model_copy(update={"dueling": False})
    config = agent.settings.model_copy(update={"init": AGENT, "teacher": teacher})
    with pytest.raises(leo.UsageError, match="would not use its teacher"):
        WarmStart(leo.run.find_recipe("dual_leo_pqn"), agent.task, config)
