"""TD3 + HER: a goal-conditioned actor and twin critics, which also learn a few goals chosen in hindsight."""

from functools import partial

import jax
from jaxtyping import PRNGKeyArray

import leo
from leo import agents, nets, run


class Settings(run.HindsightOptions, run.ReplayOptions, run.TD3Options, leo.Settings):
    """TD3 with hindsight relabelling."""


def build(task: leo.envs.Task, config: Settings, key: PRNGKeyArray) -> agents.OffPolicy:
    (key, *keys), goals = jax.random.split(key, 4), nets.GoalFeatures(len(task.goals), task.goals.features)
    actor_input, action = goals.join(task.example_obs), task.env.random_action(key)
    inputs = zip([actor_input, (actor_input, action), (actor_input, action)], keys, strict=True)
    trunks = [config.make_trunk(example, trunk_key) for example, trunk_key in inputs]
    control = nets.GoalControl(
        trunks,
        goals,
        task.env.num_actions,
        bounded=task.goals.bounded_mask,
        initial_value=config.initial_value,
        key=key,
    )
    return agents.OffPolicy(
        learner=config.make_learner(nets.WithTarget(control, config.target_rate), config.updates),
        objective=agents.TD3(config.gamma, config.smoothing, config.action_penalty, config.bc_weight),
        explore=agents.ActionNoise(config.noise),
        relabeller=agents.hindsight(config.her, config.her_goals, config.her_random_share, config.her_per_trajectory),
    )


PRESETS = leo.load_presets("td3_her")
recipe = leo.Recipe("td3_her", Settings, build, PRESETS, continuous=True, source=partial(run.replayed, fresh=False))

if __name__ == "__main__":
    leo.main(recipe)
