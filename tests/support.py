"""Tiny tasks and hand-made streams."""

import json
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from leo.agents import Agent, AllGoalsTD, Rollout, Stream
from leo.envs import Env, Task
from leo.goals import GoalSet, Outcome
from leo.nets import AllGoalsQ, MLPTrunk, OneHot

KEY = jax.random.key(0)
TINY = {"maze_size": 4, "width": 16, "num_envs": 8, "rollout_length": 4, "minibatch_size": 16, "steps": 640}
TINY |= {"eval_episodes": 0}


def make_flags(**settings):
    return [word for name, x in settings.items() for word in (f"--{name.replace('_', '-')}", str(x))]


@dataclass
class Chain(Env):
    """A line of cells from 0. Action 0 stays and action 1 advances."""

    cells: int = 3
    limit: int = 1000
    terminal_last_cell: bool = False
    random_start: bool = False
    num_actions = 2

    def reset(self, key):
        start = jax.random.randint(key, (), 0, self.cells - 1) if self.random_start else 0
        return {"cell": start, "time": 0, "initial_sample": jax.random.uniform(key)}

    def step(self, state, action, key):
        state = state | {"cell": jnp.minimum(state["cell"] + action, self.cells - 1), "time": state["time"] + 1}
        return state, (state["cell"] == self.cells - 1) & self.terminal_last_cell, state["time"] >= self.limit

    def observe(self, state):
        return {"cell": OneHot(state["cell"], self.cells)}

    def task(self):
        names = [f"cell/{i}" for i in range(self.cells)]
        return Task(self, GoalSet.of(names, lambda state: state["cell"] == jnp.arange(self.cells)))


class ConstantActionAgent(Agent):
    """Takes one action, and learns nothing."""

    action: int = 1

    def act(self, obs, goal, progress, key):
        return jnp.full(len(goal), self.action), None

    def learn(self, stream, progress, key):
        return self, {}

    def policies(self, progress):
        return {"always": lambda obs, goal, key: self.act(obs, goal, 0, key)[0]}


def make_stream(achieved, goal=None, terminated=None, truncated=None, obs=None, next_obs=None):
    """A stream from [time, env, goal] booleans."""
    achieved = jnp.asarray(achieved, bool)
    zeros = jnp.zeros(achieved.shape[:2], int)
    goal, terminated, truncated = (zeros if x is None else jnp.asarray(x) for x in (goal, terminated, truncated))
    obs, next_obs = (jnp.zeros((*zeros.shape, 1)) if x is None else jnp.asarray(x) for x in (obs, next_obs))
    outcome, ends = Outcome(achieved, achieved, ~achieved), (terminated.astype(bool), truncated.astype(bool))
    return Stream(obs, goal, zeros, next_obs, outcome, *ends, None, achieved.any(axis=(0, 1)))


def list_arrays(tree):
    return [np.asarray(x) for x in jax.tree.leaves(eqx.filter(tree, eqx.is_array))]


def assert_close(first, second, tolerance=1e-5):
    assert list_arrays(first)
    for a, b in zip(list_arrays(first), list_arrays(second), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def read_untimed_records(directory):
    """A run's log records, which must all be complete, without their timing fields."""
    text = (directory / "metrics.jsonl").read_text()
    assert text.endswith("\n")
    return [{k: x for k, x in json.loads(line).items() if "second" not in k} for line in text.splitlines()]


NEVER = GoalSet.from_predicates({"never": lambda state: False})


def collect_stream_and_targets(env, steps, agent):
    """With no reward, γ = 0.9 and every value 0.5."""
    task = Task(env, NEVER)
    rollout = Rollout(task, 1, steps)
    stream = jax.jit(lambda: rollout.collect(agent, *rollout.start(), 0.0, KEY)[2])()
    network = AllGoalsQ(MLPTrunk(task.example_obs, 4, 1, key=KEY), 1, 2, key=KEY)
    network = jax.tree.map(jnp.zeros_like, network)
    return stream, AllGoalsTD(0.9).rows(network, stream, jnp.full((steps, 1, 1), 0.5)).target.returns[:, 0]
