"""Checks that run before training starts."""

from collections.abc import Collection

import equinox as eqx
import jax

from leo import envs
from leo.agents import LoopEscape
from leo.checks import UsageError
from leo.nets import Memory, validate_networks
from leo.settings import RECIPES, Recipe, Settings, find_recipe
from leo.settings.options import flatten_dict


def validate_run(recipe: Recipe, task: envs.Task, settings: Settings) -> None:
    """Raise `UsageError` if `task` is faulty, or if the recipe's agent or `settings` do not fit it."""
    if task.env.continuous != recipe.continuous:
        supported = [name for name in RECIPES if find_recipe(name).continuous == task.env.continuous]
        kind = "continuous" if task.env.continuous else "discrete"
        raise UsageError(f"{recipe.name} does not support {kind} actions. These recipes do: {', '.join(supported)}.")
    if (not task.vector_env.can_shard or settings.data) and (settings.shards > 1 or settings.distributed):
        raise UsageError("Gymnasium environments and data sets are read on one host, so they cannot be sharded.")
    envs.check(task, play=False)
    eqx.filter_eval_shape(_validate_agent, recipe, task, settings)


def _validate_agent(recipe: Recipe, task: envs.Task, settings: Settings) -> None:
    agent = recipe.build(task, settings, jax.random.key(0))
    memory = Memory(agent)
    obs = memory.attach(jax.tree.map(lambda x: x[None], task.example_obs), memory.init(1))
    validate_networks(agent, task.goals.bounded_mask, task.env.num_actions, obs)
    if settings.loop_escape_steps:  # otherwise it may first be traced in the final evaluation
        LoopEscape(agent, settings.loop_escape_steps).init(1, task.goals)
        agent.values(obs)


def validate_overrides(settings: Settings, defaults: Settings, task: envs.Task, names: Collection[str]) -> None:
    """Raise `UsageError` if one of the settings `names` differs from its default, but can have no effect."""
    values, default_values = flatten_dict(dict(settings)), flatten_dict(dict(defaults))
    for name, reason in settings.idle(task, settings):
        if name in names and values[name] != default_values.get(name):
            raise UsageError(f"{name} would have no effect, since {reason}.")
