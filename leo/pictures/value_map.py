"""Plots the learned values and policy of one Gridworld goal next to the exact ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leo.agents import AllGoalsTD, Greedy, Policy
from leo.checks import UsageError, typed
from leo.envs import Gridworld
from leo.envs.gridworld import MOVES
from leo.nets import ActorCritic, GoalNetwork
from leo.nets.network import find_modules
from leo.pictures.style import create_figure
from leo.trained import TrainedAgent


@typed
def value_map(agent: TrainedAgent, goal: str, policy: str | None = None) -> Any:
    """Plot the value and action of `policy` for `goal` in each cell, and the exact ones. Suboptimal actions are red."""
    from matplotlib import colormaps

    maze, goal_index = agent.task.env.unwrapped, agent.task.goals.index(goal)
    if not isinstance(maze, Gridworld):
        raise UsageError("value_map supports only Gridworld, whose exact values are known.")
    name, obs = agent.task.goals.names[goal_index], maze.every_observation()
    goals, cell = jnp.full(len(maze.cells), goal_index), maze.task().goals.index(name)
    obs, policy_fn = agent.memory.attach(obs, agent.memory.init(len(goals))), agent.policy(policy)
    values, gamma = _compute_policy_values(policy_fn, obs, goals), _find_discount(agent, policy_fn)
    exact = maze.exact_q(gamma)[:, cell]
    actions = np.asarray(policy_fn(obs, goals, jax.random.key(0)))
    panels = {"Learned": (values, actions), "Exact": (exact.max(1), exact.argmax(1))}
    (rows, columns), colours = maze.cells.T, colormaps["YlGnBu"].with_extremes(bad="#343A46")
    with create_figure(9, 4.4) as fig:
        for axes, (title, (values, actions)) in zip(fig.subplots(1, 2), panels.items(), strict=True):
            grid = np.full(maze.walls.shape, np.nan)
            grid[rows, columns] = values
            axes.imshow(grid, cmap=colours, vmin=0, vmax=1)
            optimal = exact[np.arange(len(actions)), actions] >= exact.max(axis=1)
            arrow_colours, (down, right) = (
                np.where(optimal, np.where(values > 0.55, "white", "black"), "#D62728"),
                MOVES[actions].T,
            )
            axes.quiver(
                columns, rows, right, -down, color=arrow_colours, pivot="middle", units="xy", scale=1.7, width=0.07
            )
            axes.plot(columns[cell], rows[cell], "*", color="#F0AA1E", markersize=12)
            axes.set_title(f"{title}: {optimal.mean():.0%} of actions optimal" if title == "Learned" else title)
            axes.axis("off")
        fig.colorbar(fig.axes[0].images[0], ax=fig.axes, label=f"Value of {name}", shrink=0.8)
    return fig


def _compute_policy_values(policy: Policy, obs: Any, goals: jax.Array) -> np.ndarray:
    if isinstance(policy, Greedy):
        return np.asarray(policy.q(obs, goals).max(axis=1))
    if critics := find_modules(policy, ActorCritic):
        return np.asarray(critics[0](obs, goals).value)
    raise UsageError("A value map needs a policy that is Greedy, or that samples from an ActorCritic.")


def _find_discount(agent: TrainedAgent, policy: Policy) -> float:
    """Return the `gamma` of the objective that trains the network of `policy`: the student's, if it uses one."""
    objectives = [x for x in jax.tree.leaves(agent.agent, is_leaf=lambda x: hasattr(x, "gamma")) if hasattr(x, "gamma")]
    if not objectives:
        raise UsageError("A value map needs an agent with one of leo.agents' objectives.")
    has_student = bool(find_modules(policy, GoalNetwork))
    return min(objectives, key=lambda objective: isinstance(objective, AllGoalsTD) == has_student).gamma
