"""LEO for continuous actions: an actor and twin critics for every goal at once, trained from a replay buffer."""

from functools import partial

import jax
from jaxtyping import PRNGKeyArray

import leo
from leo import agents, nets, run


class Settings(run.ReplayOptions, run.TD3Options, leo.Settings):
    """LEO for continuous actions."""


def build(task: leo.envs.Task, config: Settings, key: PRNGKeyArray) -> agents.OffPolicy:
    key, *keys = jax.random.split(key, 4)
    trunks = [config.make_trunk(task.example_obs, trunk_key) for trunk_key in keys]
    control = nets.AllGoalsControl(
        trunks,
        *task.sizes,
        bounded=task.goals.bounded_mask,
        initial_value=config.initial_value,
        dense=config.dense,
        key=key,
    )
    return agents.OffPolicy(
        learner=config.make_learner(nets.WithTarget(control, config.target_rate), config.updates),
        objective=agents.TD3(config.gamma, config.smoothing, config.action_penalty, config.bc_weight),
        explore=agents.ActionNoise(config.noise),
    )


PRESETS = leo.load_presets("leo_td3")
recipe = leo.Recipe("leo_td3", Settings, build, PRESETS, continuous=True, source=partial(run.replayed, fresh=False))

if __name__ == "__main__":
    leo.main(recipe)
