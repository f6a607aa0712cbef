"""PQN + HER: the agent and network of `pqn.py`, which also learn each transition for a few goals in hindsight."""

from jaxtyping import PRNGKeyArray

import leo
import leo.recipes.pqn as pqn
from leo import agents, run


class Settings(run.HindsightOptions, pqn.Settings):
    """PQN with hindsight relabelling."""


def build(task: leo.envs.Task, config: Settings, key: PRNGKeyArray) -> pqn.PQN:
    relabeller = agents.hindsight(config.her, config.her_goals, config.her_random_share, config.her_per_trajectory)
    return pqn.build(task, config, key, relabeller)


PRESETS = leo.load_presets("pqn_her")
recipe = leo.Recipe("pqn_her", Settings, build, PRESETS, source=run.replayed)

if __name__ == "__main__":
    leo.main(recipe)
