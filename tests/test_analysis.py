"""Evaluation, returns, commands, export, comparison and the goal graph, on agents with hand-made Q-values."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from PIL import Image
from support import KEY, Chain, ConstantActionAgent

import leo
from leo import backend
from leo.agents import Agent, Greedy
from leo.envs import Env, Task
from leo.fields import OneHot
from leo.goals import GoalSet
from leo.nets import AllGoalsNetwork
from leo.trained import GoalGraph, TrainedAgent, compute_goal_graph
from leo.trained.goal_graph import _score_edges, _select_parents, group_variants

SAVED_AGENT = Path(__file__).parent / "fixtures" / "agent-v1.safetensors"
ITEMS, ITEM_CELLS, WATER_CELL, GAMMA = ["wood", "table", "pickaxe", "stone"], np.array([0, 5, 2, 6, -1]), 4, 0.9


class Workshop(Env):
    """A corridor of 7 cells, from cell 3. Visiting cells 0, 5, 2 and 6 in order gives an item and reward 1 each."""

    num_actions, episode_steps = 2, 30

    def reset(self, key):
        return {"cell": 3, "stage": 0, "time": 0}

    def step(self, state, action, key):
        cell = jnp.clip(state["cell"] + 2 * action - 1, 0, 6)
        stage = state["stage"] + (cell == jnp.asarray(ITEM_CELLS)[state["stage"]])
        return {"cell": cell, "stage": stage, "time": state["time"] + 1}, False, state["time"] + 1 >= 30

    def observe(self, state):
        return OneHot(7 * state["stage"] + state["cell"], 35)

    def compute_reward(self, state, action, next_state):
        return next_state["stage"] - state["stage"]


class TableNetwork(AllGoalsNetwork):
    table: jax.Array
    bounded = False

    def logits(self, obs):
        return self.table[obs.index]


class TableAgent(Agent):
    network: TableNetwork

    def act(self, obs, goal, progress, key):
        return self.policies(progress)["leo"](obs, goal, key), None

    def learn(self, stream, progress, key):
        return self, {}

    def policies(self, progress):
        return {"leo": Greedy(self.network.for_goal)}

    def values(self, obs):
        return self.network.values(obs)


def wrap_agent(agent, task):
    settings = leo.run.find_recipe("leo_pqn").configure(loop_escape_steps=0)
    return TrainedAgent(agent, task, "test", settings, 0, 1)


def solve_workshop():
    """Return the optimal Q-values of the four items, water and the task reward, by value iteration."""
    q = np.zeros((35, 6, 2), np.float32)
    for _, stage, cell, action in np.ndindex(25, 5, 7, 2):
        next_cell = np.clip(cell + 2 * action - 1, 0, 6)
        next_stage = stage + (next_cell == ITEM_CELLS[stage])
        achieved, bootstrap = (
            [*(next_stage > np.arange(4)), next_cell == WATER_CELL],
            GAMMA * q[7 * next_stage + next_cell].max(1),
        )
        q[7 * stage + cell, :, action] = [*np.where(achieved, 1, bootstrap[:5]), next_stage - stage + bootstrap[5]]
    return q


@pytest.fixture(scope="module")
def workshop():
    goals = GoalSet.of([*ITEMS, "water"], lambda s: jnp.append(s["stage"] > jnp.arange(4), s["cell"] == WATER_CELL))
    task = leo.envs.with_task_reward(Task(Workshop(), goals))
    return wrap_agent(TableAgent(TableNetwork(jnp.asarray(solve_workshop()))), task)


def test_evaluation_has_a_row_for_each_episode_and_none_for_auxiliary_goals(workshop):
    evaluation = workshop.evaluate(episodes=2, max_steps=11)
    table = evaluation.to_dataframe()
    assert list(table.columns) == ["goal", "episode", "success", "step_count", "end_reason"]
    expected = {"wood": 3, "table": 8, "pickaxe": 11, "stone": 11, "water": 1}
    assert table.values.tolist() == [
        [goal, episode, goal != "stone", steps, "timeout" if goal == "stone" else "success"]
        for goal, steps in expected.items()
        for episode in range(2)
    ]
    assert (evaluation.mean_success, evaluation.find_failure()) == (0.8, ("stone", 0))
    with pytest.raises(leo.UsageError, match="evaluate_return"):
        workshop.evaluate(goals="task_reward")


@pytest.mark.parametrize(
    "env, end_reason, step_count",
    [
        (Chain(3, terminal_last_cell=True), "terminated", 2),
        (Chain(3, limit=4), "truncated", 4),
        (Chain(3), "timeout", 512),
    ],
)
def test_end_reason_of_a_failure(env, end_reason, step_count):
    evaluation = wrap_agent(ConstantActionAgent(), env.task()).evaluate(episodes=1, goals=["cell/0", "cell/2"])
    rows = evaluation.to_dataframe()[["end_reason", "step_count"]].values.tolist()
    assert rows == [[end_reason, step_count], ["success", 2]]


def test_default_step_limit_covers_a_longer_episode():
    env = Chain(600, limit=640)
    env.episode_steps = 640
    agent = wrap_agent(ConstantActionAgent(), env.task())
    assert agent.evaluate(1, goals="cell/599").mean_success == 1
    agent = replace(agent, settings=agent.settings.model_copy(update={"eval_max_steps": 598}))
    assert agent.evaluate(1, goals="cell/599").get_end_reason("cell/599", 0) == "timeout"


def test_impossible_goal_fails_without_an_episode():
    task = Chain(3).task()
    agent = wrap_agent(
        ConstantActionAgent(), replace(task, goals=replace(task.goals, impossible=frozenset({"cell/0"})))
    )
    evaluation = agent.evaluate(episodes=1)
    assert evaluation.per_goal == {"cell/0": 0, "cell/1": 1, "cell/2": 1} and evaluation.find_failure() is None
    table = evaluation.to_dataframe()
    assert table.step_count.tolist() == [0, 1, 2] and table.end_reason.isna().tolist() == [True, False, False]
    assert agent.evaluate(goals="cell/0").mean_success == 0


def test_episodes_do_not_depend_on_the_selected_goals_or_the_backend(monkeypatch):
    agent = wrap_agent(ConstantActionAgent(), Chain(6, limit=20, random_start=True).task())
    full = agent.evaluate(episodes=15)  # more episodes than environments
    assert len(np.unique(full.step_counts[4])) > 3
    np.testing.assert_array_equal(agent.evaluate(episodes=9, goals="cell/4").step_counts[0], full.step_counts[4, :9])
    monkeypatch.setattr(leo.trained.batched_episodes, "_ACCELERATOR_BATCH_SIZE", 32)
    with backend.kernel_target("gpu"):
        np.testing.assert_equal(agent.evaluate(episodes=15).to_dataframe().values, full.to_dataframe().values)


def test_replay_repeats_the_episodes_of_a_stochastic_policy():
    agent = wrap_agent(ConstantActionAgent(), Chain(6, limit=5, random_start=True).task())
    evaluation = agent.evaluate(episodes=6, policy="random", goals="cell/4", record_actions=True)
    assert 0 < evaluation.mean_success < 1
    for row in evaluation.to_dataframe().itertuples():
        cells = [int(moment.state["cell"]) for moment in evaluation.replay(row.goal, row.episode)]
        assert (len(cells) - 1, 4 in cells[1:]) == (row.step_count, row.success)
    with pytest.raises(leo.UsageError, match="diverged"):
        list(replace(evaluation, end_reasons=np.zeros((1, 6), int)).replay(*evaluation.find_failure()))
    with pytest.raises(leo.UsageError, match="record_actions=True"):
        list(replace(evaluation, _recording=None).replay("cell/4", 0))


def test_pursue_starts_from_a_given_state(workshop):
    at_table = list(workshop.pursue("table"))[-1].state
    moments = list(workshop.pursue("pickaxe", start_state=at_table))
    assert [int(moment.state.state["cell"]) for moment in moments] == [5, 4, 3, 2] and moments[-1].reached
    assert len(list(workshop.pursue("wood", start_state={"cell": 1, "stage": 0, "time": 0}))) == 2
    with pytest.raises(leo.UsageError, match="start_state must be one state"):
        list(workshop.pursue("wood", start_state={"cell": 1}))


def test_return_sums_the_reward_of_whole_episodes(workshop):
    assert workshop.evaluate_return(3).tolist() == [4, 4, 4]
    assert workshop.evaluate_return(3, max_steps=10).tolist() == [2, 2, 2]
    assert workshop.evaluate_return(3, "water").tolist() == [0, 0, 0]
    assert workshop.evaluate_return(3, policy="random").mean() < 3
    assert len(list(workshop.pursue("task_reward"))) == 31


def test_return_of_a_goal_stops_when_the_goal_terminates():
    goals = GoalSet.from_rewards(
        ["forever", "until_2"], lambda s: jnp.full(2, s["cell"]), lambda s: jnp.array([True, s["cell"] != 2])
    )
    agent = wrap_agent(ConstantActionAgent(), Task(Chain(4, limit=5), goals))
    assert [agent.evaluate_return(1, reward_goal=name)[0] for name in goals.names] == [1 + 2 + 3 + 3 + 3, 1 + 2]
    with pytest.raises(leo.UsageError, match="task_reward=True"):
        agent.evaluate_return()
    with pytest.raises(leo.UsageError, match="compute_reward"):
        agent.evaluate_return(command="forever")


def test_return_of_an_endless_episode_needs_max_steps(workshop, monkeypatch):
    monkeypatch.setattr(leo.trained.returns, "_EPISODE_STEP_LIMIT", 5)
    monkeypatch.setattr(workshop.task.env, "episode_steps", None)
    with pytest.raises(leo.UsageError, match="Pass max_steps"):
        workshop.evaluate_return(3)


def test_values_and_weighted_commands_match_the_table(workshop):
    q, command = solve_workshop(), {"w*": 1, "water": 0.4, "stone": -2.5}
    for index in range(14):
        obs = OneHot(jnp.asarray(index), 35)
        np.testing.assert_array_equal(workshop.compute_values(obs), q[index].max(axis=1))
        assert workshop.act(obs, command) == (np.array([1, 0, 0, -2.5, 0.4, 0]) @ q[index]).argmax()
    assert list(workshop.pursue({"wood": 9, "water": 1}))[-1][2:] == ("wood", True)
    assert workshop.evaluate_return(3, {"stone": 1, "water": 0.001}).tolist() == [4, 4, 4]


@pytest.mark.parametrize(
    "command, message",
    [
        ({}, "nonzero"),
        ({"wood": 0}, "nonzero"),
        ({"wood": np.nan}, "finite"),
        ({"wood": "1"}, "finite"),
        ({"x": 1}, "No goal"),
    ],
)
def test_invalid_weights_raise(workshop, command, message):
    with pytest.raises(leo.UsageError, match=message):
        workshop.act(workshop.task.example_obs, command)


def test_weights_use_the_all_goals_network_of_a_dual_agent():
    agent = leo.load(SAVED_AGENT)
    obs, names = agent.task.env.observe(agent.task.env.reset(KEY)), agent.task.goals.names
    assert agent.act(obs, {names[0]: 2}) == agent.act(obs, names[0], policy="leo")
    with pytest.raises(leo.UsageError, match="all-goals network"):
        agent.act(obs, {names[0]: 2}, policy="uvfa")


def test_goal_graph_finds_the_order_of_the_items(workshop):
    graph = compute_goal_graph(workshop, episodes=2)
    # The agent passes the water on its way to the table, but going there first brings the table no closer.
    assert graph.parents == {"wood": None, "table": "wood", "pickaxe": "table", "stone": "pickaxe", "water": None}
    assert graph.get_path("stone") == ITEMS and graph.step_counts["stone"] == 15
    assert compute_goal_graph(workshop, episodes=2, max_steps=8).unreached == ("pickaxe", "stone")


def test_goal_graph_accepts_any_variant_of_a_prerequisite():
    """Each episode for the tool passes one of three tables. Noise raises its value slightly in the first step."""
    names = ["table_left", "table_right", "table_up", "noise", "tool"]
    initial = np.broadcast_to([-1, -1, -1, 0, -2], (5, 3, 5))
    final, achieved_before = initial.astype(float), np.zeros((5, 3, 5), bool)
    final[:4, :, 4] += np.array([[0.8], [0.9], [0.7], [0.05]])
    achieved_before[4] = np.c_[np.eye(3), np.ones(3), np.zeros(3)]
    arrays = initial, final, achieved_before, np.ones((5, 3), bool)
    np.testing.assert_allclose(_score_edges(*arrays, group_variants(names))[:, 4], [0.8, 0.9, 0.7, 0, 0])
    assert not _score_edges(*arrays, names).any()


def test_goal_graph_prefers_direct_prerequisites_and_has_no_cycle():
    assert _select_parents(np.array([[0, 1, 3], [0, 0, 2], [0, 0, 0]])) == {1: 0, 2: 1}
    assert _select_parents(np.array([[0, 1], [2, 0]])) == {0: 1}


def test_labels_of_a_large_goal_graph_do_not_overlap():
    rng, names = np.random.default_rng(0), [f"family/GOAL{i // 3}_{i % 3}" for i in range(150)]
    parents = {name: names[rng.integers(i)] if i > 5 else None for i, name in enumerate(names)}
    figure = leo.pictures.plot_goal_graph(GoalGraph(parents, dict.fromkeys(names, 9), dict.fromkeys(names, 1), ()))
    figure.draw_without_rendering()
    boxes = [text.get_bbox_patch().get_window_extent() for text in figure.axes[0].texts]
    assert len(boxes) > 100 and all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


class Lamp(gymnasium.Env):
    """Each step gives reward 0.5, and brightens the rendered image. The seed selects the initial level."""

    action_space, observation_space, render_mode = (
        gymnasium.spaces.Discrete(2),
        gymnasium.spaces.Discrete(9),
        "rgb_array",
    )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.level = int(self.np_random.integers(3))
        return self.level, {}

    def step(self, action):
        self.level += 1
        return self.level, 0.5, self.level == 4, False, {}

    def render(self):
        return np.full((40, 200, 3), 60 * self.level, np.uint8)


def read_levels(path):
    with Image.open(path) as image:
        return [image.seek(i) or round(image.convert("L").getpixel((0, 0)) / 60) for i in range(image.n_frames)]


def test_gymnasium_gifs_and_return(tmp_path):
    task = leo.envs.from_gymnasium(Lamp, leo.goals.each_value("level", lambda obs: obs, [3, 8]))
    agent = wrap_agent(ConstantActionAgent(), task)
    assert leo.pictures.gif(agent, tmp_path / "a.gif", "level/3") == 1
    levels = read_levels(tmp_path / "a.gif")
    assert levels == list(range(levels[0], 4))
    evaluation = agent.evaluate(episodes=3, goals="level/8", record_actions=True)
    for episode, step_count in enumerate(evaluation.step_counts[0]):
        leo.pictures.write_episode_gif(evaluation, tmp_path / "b.gif", "level/8", episode)
        assert read_levels(tmp_path / "b.gif") == list(range(4 - step_count, 5))
    assert set(agent.evaluate_return(32, "level/3")) == {1, 1.5, 2}
    with pytest.raises(leo.UsageError, match="JAX environment"):
        list(agent.pursue("level/3", start_state=0))


def test_eval_command_reports_end_reasons_and_writes_a_failure(cli, tmp_path):
    arguments = "eval", SAVED_AGENT, "--goals", "cell/0_*", "--max-steps", 1
    code, output, error = cli(*arguments, "--json", "--failure-gif", tmp_path / "a.gif")
    report = json.loads(output)
    assert code == 0 and "timeout" in error and Image.open(tmp_path / "a.gif").n_frames == 2
    success, shares = report["mean_success"], report["end_reasons_per_family"]["cell"]
    assert all(name.startswith("cell/0_") for name in report["per_goal"]) and 0 < success < 1
    assert shares == pytest.approx(dict.fromkeys(shares, 0) | {"success": success, "timeout": 1 - success})
    row = cli(*arguments)[1].splitlines()[1].split()
    assert row == ["cell", f"{success:.3f}", "0.000", "0.000", f"{1 - success:.3f}", "1"]


def test_eval_command_reports_returns(workshop, cli, monkeypatch):
    monkeypatch.setattr(leo.trained, "load", lambda *args, **kwargs: workshop)
    arguments = "eval", SAVED_AGENT, "--return-episodes", 3, "--goals", "task_reward"
    assert cli(*arguments)[1].startswith("Mean return for task_reward: 4 (standard deviation 0, 3 episodes")
    assert json.loads(cli(*arguments, "--return-command", "water", "--json")[1])["returns"] == {"water": [0, 0, 0]}


def write_run(directory, success, step=10):
    """Write a run whose seeds have the given [seeds, goals] success on the goals a, b and c."""
    directory.mkdir()
    description = {"version": 3, "goals": [*"abc", "x"], "auxiliary_goals": ["x"], "recipe": "r"}
    (directory / "run.json").write_text(json.dumps(description | {"settings": {"eval_episodes": 100}}))
    records = [{"step": step, "seed": seed, "eval_per_goal": list(row)} for seed, row in enumerate(success)]
    (directory / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return directory


def test_comparison_matches_scipy_bootstrap(tmp_path, cli):
    rng = np.random.default_rng(1)
    first, second = rng.uniform(0.3, 0.6, (12, 3)), rng.uniform(0.3, 0.6, (10, 3)) + np.array([0, 0.4, -0.2])
    runs = write_run(tmp_path / "first", first), write_run(tmp_path / "second", second)
    table = leo.trained.compare_runs(*runs)
    assert table.goal.tolist()[::2] == ["(mean)", "b", "c", "a"] and not table.attrs["notes"]
    row, scores = table.iloc[1], (second.mean(axis=1), first.mean(axis=1))
    assert (row["mean"], row.difference) == pytest.approx((second.mean(), second.mean() - first.mean()))
    mean = scipy.stats.bootstrap(scores[:1], np.mean, method="percentile", rng=0)
    difference = scipy.stats.bootstrap(scores, lambda x, y: x.mean() - y.mean(), method="percentile", rng=0)
    assert (row.low, row.high) == pytest.approx(mean.confidence_interval, abs=0.004)
    assert (row.difference_low, row.difference_high) == pytest.approx(difference.confidence_interval, abs=0.004)
    lines = cli("compare", *runs, "--top", 1)[1].strip().splitlines()
    assert f"{row.difference:+.3f} [" in lines[2] and lines[-1].startswith("b ")


def test_comparison_of_single_seeds_states_its_limits(tmp_path, cli):
    runs = write_run(tmp_path / "first", [[0.5, 1, 0]]), write_run(tmp_path / "second", [[0.5, 1, 0]], step=20)
    table = leo.trained.compare_runs(*runs, goals="a")
    assert set(table.interval_covers) == {"episodes, not seeds"}
    assert (table.low[0], table.high[0]) == pytest.approx(scipy.stats.binomtest(50, 100).proportion_ci(), abs=0.01)
    assert leo.trained.compare_runs(*runs, goals="b").low[0] < 1
    output = cli("compare", *runs)[1]
    assert "not the variation between training seeds" in output and "different steps: 10, 20" in output
    assert json.loads(cli("compare", *runs, "--json")[1])["rows"][0]["difference"] is None
    assert "at least two runs" in cli("compare", runs[0])[2]


RUN_EXPORTED = """
import json, sys
import jax, numpy as np

policy = jax.export.deserialize(bytearray(open("policy", "rb").read()))
metadata, inputs, outputs = json.load(open("policy.json")), np.load("inputs.npz"), {}
for size in (1, len(inputs["goal"])):
    state = {name: np.zeros((size, *x["shape"]), x["dtype"]) for name, x in metadata["hidden_state"].items()}
    for _ in range(2):
        obs = {name: inputs[name][:size] for name in metadata["obs"]}
        outputs[f"action{size}"], state = policy.call(obs, inputs["goal"][:size], state, np.uint32(0))
np.savez("outputs.npz", **outputs, **state)
assert policy.platforms == ("cpu", "cuda") and not {"leo", "equinox"} & set(sys.modules)
"""


@pytest.mark.slow
def test_exported_recurrent_policy_runs_without_leo(tmp_path):
    task, recipe = leo.envs.make("gridworld", size=4), leo.run.find_recipe("leo_pqn")
    settings = recipe.configure(task, width=16, memory=8)
    agent = TrainedAgent(eqx.filter_jit(lambda: recipe.build(task, settings, KEY))(), task, "leo_pqn", settings, 0, 1)
    agent.export(tmp_path / "policy")
    obs, goal = task.env.every_observation(), jnp.arange(len(task.goals))
    inputs = {"observation.cell": obs["cell"].index, "observation.position": obs["position"]}
    np.savez(tmp_path / "inputs.npz", goal=goal, **inputs)
    subprocess.run([sys.executable, "-I", "-c", RUN_EXPORTED], cwd=tmp_path, check=True)
    recurrent_obs = agent.memory.attach(obs, agent.memory.step(agent.memory.attach(obs, agent.memory.init(len(goal)))))
    outputs, expected = np.load(tmp_path / "outputs.npz"), agent.policy()(recurrent_obs, goal, KEY)
    assert outputs[f"action{len(goal)}"].tolist() == expected.tolist() and len(set(expected.tolist())) > 1
    assert outputs["action1"] == expected[0]
    np.testing.assert_allclose(outputs["memory"], agent.memory.step(recurrent_obs)["memory"], atol=1e-5)


def test_export_command_writes_a_stochastic_policy(cli, tmp_path):
    assert cli("export", SAVED_AGENT, "--policy", "random", "--out", tmp_path / "new" / "policy.bin")[0] == 0
    policy = jax.export.deserialize(bytearray((tmp_path / "new" / "policy.bin").read_bytes()))
    metadata = json.loads((tmp_path / "new" / "policy.bin.json").read_text())
    obs = {name: np.zeros((64, *x["shape"]), x["dtype"]) for name, x in metadata["obs"].items()}
    first, second = (policy.call(obs, np.zeros(64, np.int32), {}, np.uint32(seed))[0].tolist() for seed in range(2))
    assert set(first) == set(range(5)) and first != second
    assert tuple(metadata["goals"]) == leo.load(SAVED_AGENT).task.goals.names
