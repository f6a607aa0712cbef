# %% [markdown]
# # A tour of leo-rl
#
# Five minutes on a CPU: train an agent, inspect its values, and add a goal of your own.
# First run `pip install .` in a clone of leo-rl.
#
# LEO updates the Q-values of every goal on each transition. This maze has a goal for each open cell.

# %%
import leo

maze = leo.envs.make("gridworld", size=8)
print(maze.goals)

# %% [markdown]
# ## Train
#
# The run is saved in the directory `out`. If you interrupt this cell, running it again resumes the run.

# %%
agent = leo.train("leo_pqn", maze, steps=2e5, evals=5, out="runs/tour")
evaluation = agent.evaluate()
success = evaluation.mean_success
print(f"Mean success: {success:.0%}")
leo.pictures.curves(["runs/tour"])

# %% [markdown]
# An evaluation keeps every episode, with its length and the reason it ended.

# %%
evaluation.to_dataframe().head()

# %% [markdown]
# ## Inspect the values
#
# A goal's optimal value is γ^(steps − 1). The maze can be solved exactly, so the plot shows both.

# %%
corner = maze.goals.names[-1]
leo.pictures.value_map(agent, corner)

# %% [markdown]
# Command a goal, or several in order. For a pattern, the agent pursues the match with the highest value.

# %%
for moment in agent.pursue(corner, "cell/0_*"):
    if moment.reached:
        print("reached", moment.goal)

# %% [markdown]
# ## A goal of your own
#
# A goal is a predicate on the environment's state. This one is true in the first and the last column.
# `init` starts from the trained parameters, so only the new goal has to be learned.

# %%
either_edge = maze.goals.predicate("cell/*_0") | maze.goals.predicate("cell/*_7")
task = leo.envs.Task(maze.env, maze.goals + leo.goals.GoalSet.from_predicates({"mine/edge": either_edge}))
extended_agent = leo.train("leo_pqn", task, init="runs/tour", steps=2e5, out="runs/tour-edge")
edge_success = extended_agent.evaluate(episodes=16, goals="mine/edge").mean_success
print(f"Success on mine/edge: {edge_success:.0%}")

# %% [markdown]
# ## Next
#
# - Craftax: `leo.train("leo_pqn", env="craftax-classic")` takes a few minutes.
#   [Getting started](../docs/getting-started.md) shows how to install Craftax.
# - [Failures and returns](../docs/guides/evaluating.md), and the [goal graph](../docs/guides/goal-graph.md).
# - Your own [environment](../docs/guides/environment.md), [Gymnasium task](../docs/guides/gymnasium.md),
#   [data](../docs/guides/data.md) or [network](../docs/guides/network.md).
