"""Naive all-goals learning: the agent and network of `pqn.py`, with every transition relabelled for every goal.

It makes the updates that LEO makes, at the cost of one forward pass for each goal.
"""

from jaxtyping import PRNGKeyArray

import leo
import leo.recipes.pqn as pqn
from leo import agents, run


class Settings(pqn.Settings):
    """PQN, relabelled with every goal."""


def build(task: leo.envs.Task, config: Settings, key: PRNGKeyArray) -> pqn.PQN:
    return pqn.build(task, config, key, agents.EveryGoal())


PRESETS = leo.load_presets("pqn_all_goals")
recipe = leo.Recipe("pqn_all_goals", Settings, build, PRESETS, source=run.replayed)

if __name__ == "__main__":
    leo.main(recipe)
