"""Every recipe converges to values that are known exactly."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, Chain
from tasks import Corridor, corridor, key_door

import leo
from leo.agents import Learner, soap
from leo.envs import Env, Task
from leo.goals import GoalSet
from leo.nets import AllGoalsQ, OneHot, VectorTrunk
from leo.recipes import leo_pqn
from leo.run.program import Program

SMALL = {"width": 32, "gamma": 0.9, "learning_rate": 1e-2, "minibatch_size": 64}
RUN = {"num_envs": 32, "rollout_length": 4, "steps": 40_000}


def run_recipe(recipe, task, **settings):
    recipe = leo.run.find_recipe(recipe)
    settings = recipe.configure(task, **settings)
    program = Program(recipe, task, settings)
    state = program.advance(program.compile(program.start), 0, settings.updates, True)[0]
    return program.agent(state), state


def train_agent(*args, **settings):
    return run_recipe(*args, **settings)[0]


@dataclass
class Probe(Env):
    """Action 1 leads from 0 to 1 to 2, and action 0 stays. Episodes start in 0, 1, 3 or 4, and last one step.

    From 3 and 4 any action leads to 1: with termination from 3. Every other step ends with truncation.
    """

    continuous: bool = False

    @property
    def num_actions(self):
        return 1 if self.continuous else 2

    def reset(self, key):
        return jax.random.choice(key, jnp.array([0, 1, 3, 4]))

    def step(self, state, action, key):
        move = (action[0] > -0.5).astype(int) if self.continuous else action
        return jnp.where(state > 2, 1, state + move), state == 3, state != 3

    def observe(self, state):
        return jax.nn.one_hot(state, 5)

    def task(self):
        return Task(self, leo.goals.each_value("at", lambda state: state, [1, 2]))


OBS, GOAL = jnp.tile(jnp.eye(5)[np.array([0, 1, 3, 4])], (2, 1)), jnp.arange(2).repeat(4)
Q = np.array([[0.9, 1], [1, np.nan], [1, 1], [1, 1], [0.81, 0.9], [0.9, 1], [0, 0], [0.9, 0.9]])  # nan: 2 is never left


@pytest.mark.parametrize("recipe", leo.run.RECIPES[:7])
def test_each_method_finds_the_probes_values(recipe):
    q_options = SMALL | {"td_lambda": 0.5}
    leo_options = q_options | {"action_gap": 0}
    options = SMALL | {"entropy_weight": 0.0} if "ppo" in recipe else q_options | {"epsilon_start": 1, "epsilon_end": 1}
    extra = {"teacher": leo_options} if "dual" in recipe else {"action_gap": 0} if "leo" in recipe else {}
    agent = train_agent(recipe, Probe().task(), **RUN, **options, **extra)
    for learner in [getattr(agent, name) for name in ("learner", "teacher", "student") if hasattr(agent, name)]:
        out = getattr(learner.network, "for_goal", learner.network)(OBS, GOAL)
        value = out[1] if isinstance(out, tuple) else out.max(axis=1)
        np.testing.assert_allclose(value, np.nanmax(Q, axis=1), atol=0.04)
        if "ppo" not in recipe:
            np.testing.assert_allclose(np.where(np.isnan(Q), np.nan, out), Q, atol=0.04)


@pytest.mark.parametrize("recipe", ["leo_td3", "td3_her"])
def test_each_continuous_method_finds_the_probes_values_with_actions_in_bounds(recipe):
    agent, state = run_recipe(
        recipe, Probe(True).task(), **RUN, **SMALL, replay_size=4096, replay_sequences=32, noise_end=1
    )
    control, goal_1_samples = agent.learner.network.online, np.array([4, 5, 6, 7])
    action = control.act(OBS, GOAL)
    out = control.critics(OBS, GOAL, action[:, None])[0]
    value = jax.nn.sigmoid(out[np.arange(8), GOAL] if recipe == "leo_td3" else out[:, 0])
    np.testing.assert_allclose(value[goal_1_samples], Q[goal_1_samples].max(axis=1), atol=0.05)
    assert np.abs(state["replay"]["sequences.action"]).max() == 1 and (action[4:6] > -0.5).all()


@pytest.mark.parametrize("gap", [pytest.param(0, marks=pytest.mark.long), 0.5])
def test_leo_finds_the_exact_values_of_a_maze(gap, optimised):
    task = leo.envs.make("gridworld", size=6)
    agent = train_agent(
        "leo_pqn",
        task,
        env="gridworld",
        width=64,
        layers=2,
        action_gap=gap,
        learning_rate=5e-3,
        steps=400_000,
        epsilon_start=1,
        epsilon_end=1,
        td_lambda=0,
        gamma=0.9,
    )
    best = (exact := task.env.exact_q(0.9)).max(axis=-1, keepdims=True)
    error = np.abs(agent.learner.network(task.env.every_observation()) - (best + (exact - best) / (1 - gap)))
    assert error.mean() < 0.005 and error.max() < 0.05
    assert leo.evaluate(task, agent.policies(1.0)["leo"]).mean_success == 1


def test_non_terminating_goals_get_their_exact_unbounded_values(optimised):
    maze = leo.envs.Gridworld(size=5)
    rewards = np.stack([maze.cells[:, 0], -maze.cells[:, 1], maze.cells[:, 1] - 2.0], axis=1).astype("f") / 2
    continuation = np.stack([np.ones(len(rewards)), np.full(len(rewards), 0.5), maze.cells[:, 0] > 0], axis=1).astype(
        "f"
    )
    goals = GoalSet.from_rewards(
        "a b c".split(), lambda s: jnp.asarray(rewards)[s.cell], lambda s: jnp.asarray(continuation)[s.cell]
    )
    next_cell, exact = maze.exact_q(0.5).argmax(axis=1), np.zeros((len(rewards), 5, 3))
    for _ in range(200):
        exact = rewards[next_cell] + 0.8 * continuation[next_cell] * exact.max(axis=1)[next_cell]
    options = (
        RUN
        | SMALL
        | {"gamma": 0.8, "action_gap": 0, "td_lambda": 0, "epsilon_start": 1, "epsilon_end": 1, "steps": 200_000}
    )
    network = train_agent("leo_pqn", Task(maze, goals), **options).learner.network
    assert exact.max() > 5 and exact.min() < -1
    np.testing.assert_allclose(network(maze.every_observation()), exact.swapaxes(1, 2), atol=0.1)


@pytest.mark.long
def test_a_users_equinox_mlp_is_a_trunk(tmp_path):
    def build(task, settings, key):
        trunk = VectorTrunk(eqx.nn.MLP(4, 16, 16, 1, key=key), task.example_obs)
        return replace(leo_pqn.build(task, settings, key), learner=Learner(AllGoalsQ(trunk, 4, 2, key=KEY), soap()))

    recipe, task = replace(leo_pqn.recipe, name="mine", build=build), Chain(4, limit=6).task()
    leo.train(recipe, task, out=tmp_path, **RUN, **SMALL)
    assert leo.load(tmp_path, task=task, recipe=recipe).evaluate().mean_success == 1


def test_real_reward_goals_get_their_exact_values_under_defaults(optimised):
    """Staying rewards one goal and moving forward the other, so a trace along the other's actions would be biased."""
    reward = np.array([[0.1, 0], [0, 0], [0, 0], [0, 0.1]], "f")
    goals = GoalSet.from_rewards(["first", "last"], lambda state: jnp.asarray(reward)[state["cell"]])
    agent, exact = train_agent("leo_pqn", Task(Corridor(4), goals), width=64), np.zeros((4, 2))
    next_cell = np.clip(np.arange(4)[:, None] + [-1, 0, 1], 0, 3)
    for _ in range(2000):
        exact = (reward + agent.objective.gamma * exact)[next_cell].max(axis=1)
    np.testing.assert_allclose(agent.values(OneHot(jnp.arange(4), 4)), exact, rtol=0.01)


class RewardCorridor(Corridor):
    def compute_reward(self, state, action, next_state):
        return jnp.where(next_state["cell"] == 0, 2.0, 0.0)


@pytest.mark.slow
def test_task_reward_and_binary_goals_both_get_their_exact_values(optimised):
    task = leo.envs.with_task_reward(Task(RewardCorridor(6), corridor(6).goals))
    network = train_agent("leo_pqn", task, width=64, gamma=0.9).learner.network
    obs, cell = OneHot(jnp.arange(6), 6), np.arange(6)
    binary_values = 0.9 ** np.maximum(np.abs(cell[:, None] - cell) - 1, 0)
    is_other_cell = cell[:, None] != cell
    np.testing.assert_allclose(network.values(obs)[:, :-1][is_other_cell], binary_values[is_other_cell], atol=0.03)
    np.testing.assert_allclose(network.values(obs)[:, -1], 20 * binary_values[:, 0], rtol=0.05)
    assert (network(obs)[1:, -1].argmax(axis=-1) == 0).all()


class CustomRoom(leo.envs.Gridworld):
    kind = "custom"


@pytest.mark.parametrize(
    "env_type",
    [pytest.param(leo.envs.Gridworld, marks=pytest.mark.slow), pytest.param(CustomRoom, marks=pytest.mark.long)],
)
def test_values_give_distances_within_20_percent_and_one_step(env_type, optimised):
    env = env_type(size=9, density=0)
    agent = train_agent("leo_pqn", env.task())
    estimate = 1 + np.log(agent.values(env.every_observation())) / np.log(agent.objective.gamma)
    exact = np.abs(env.cells[:, None] - env.cells[None]).sum(axis=-1)
    for distance in (2, 4, 8, 16):
        assert abs(estimate[exact == distance].mean() - distance) < min(0.2 * distance, 1)


@pytest.mark.long
@pytest.mark.parametrize("make_task", [corridor, key_door])
def test_a_goal_150_steps_away_is_learned_under_defaults(make_task, optimised):
    agent = train_agent("leo_pqn", task := make_task())
    assert leo.evaluate(task, agent.policies(1.0)["leo"], episodes=1).mean_success > 0.99


@pytest.mark.long  # .ci/run checks the command itself
def test_the_readmes_command_learns(optimised, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    command = re.search(r"&& uv run leo-rl (train .*)", (Path(__file__).parent.parent / "README.md").read_text())[1]
    assert cli(*command.split())[0] == 0 and leo.load("runs/maze").evaluate().mean_success > 0.98


def test_an_own_task_takes_the_preset_of_its_environment_and_its_kind_of_goals(tmp_path):
    recipe, maze = leo.run.find_recipe("dual_leo_pqn"), leo.envs.Gridworld(3)
    assert recipe.configure(maze.task()).identity() == recipe.configure().identity() | {"env": "custom"}
    task = Task(maze, GoalSet.from_rewards(["a"], lambda state: jnp.ones(1)))
    assert recipe.configure(task).teacher.td_lambda == 0
    with pytest.raises(leo.UsageError, match=r"cross.entropy.*every goal has real rewards"):
        leo.train("leo_pqn", task, cross_entropy=True, out=tmp_path)


def test_a_preset_amends_the_one_that_it_is_based_on_and_its_replay_holds_a_rollout():
    presets = {"a": {"width": 1, "env": "craftax"}, "a/craftax": {"width": 2, "layers": 2, "epochs": 2}}
    presets |= {"b": {"based_on": "a", "layers": 3, "epochs": 3, "replay_size": 9}, "b/craftax": {"epochs": 4}}
    settings = replace(leo_pqn.recipe, presets=presets).configure(preset="b", num_envs=2, replay_sequences=1)
    assert (settings.env, settings.width, settings.layers, settings.epochs) == ("craftax", 2, 3, 4)
    assert settings.replay_size == 32


def test_matmul_mode_reaches_the_continuous_heads():
    recipe, task = leo.run.find_recipe("leo_td3"), Probe(True).task()
    agents = [
        eqx.filter_eval_shape(recipe.build, task, recipe.configure(matmul_mode=x), KEY) for x in ("sparse", "dense")
    ]
    assert [{head.dense for head in agent.learner.network.heads} for agent in agents] == [{False}, {True}]
