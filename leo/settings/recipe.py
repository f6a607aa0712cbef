"""Recipes, and the tasks and sources that their settings specify."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxtyping import PRNGKeyArray

from leo import envs
from leo.agents import Agent, Replayed, Rollout, Source
from leo.checks import UsageError, resolve_name, typed
from leo.envs.env import CUSTOM
from leo.envs.registry import is_user_code, load_reference
from leo.goals import RareGoals, SeenGoals
from leo.settings.methods import ReplayOptions
from leo.settings.options import flatten_dict, merge, unflatten_dict
from leo.settings.presets import PresetResolver, Presets
from leo.settings.run import EnvironmentOptions, Settings

RECIPES = (
    *("leo_pqn", "dual_leo_pqn", "dual_leo_ppo", "ppo", "pqn", "pqn_her", "pqn_all_goals", "q_map"),
    *("leo_metric", "leo_td3", "td3_her", "crl"),
)
TASK_FIELDS = frozenset(EnvironmentOptions.model_fields)  # the settings that `make_task` reads
_STATISTICS_WINDOWS = 30  # the goal statistics average over about steps / this many steps


@dataclass(frozen=True)
class Recipe:
    """An agent's constructor, with its settings and presets.

    Attributes:
        name: Identifies the recipe in runs and saved agents.
        settings: A subclass of `Settings`.
        build: Builds the agent from the task, the settings and a key. It runs under `jit`.
        presets: Tables of settings, from `load_presets` or as dicts. The first is the default. A table `PRESET/ENV`
            amends `PRESET` for that environment, and `PRESET/custom` for any other task that is not built in. Then
            `PRESET/rewards` applies if any goal has real rewards, `PRESET/only-rewards` if all do, and `PRESET/data`
            if the run learns from a data set.
            `based_on` in a table starts it from another: `"quick"`, `"quick/craftax"` or `"leo_pqn:quick"`.
        continuous: Whether the agent's actions are real vectors.
        source: Builds the source of the agent's streams from the run's rollout and the settings.
    """

    name: str
    settings: type[Settings]
    build: Callable[[envs.Task, Any, PRNGKeyArray], Agent]
    presets: Presets = field(default_factory=lambda: {"quick": {}})
    continuous: bool = False
    source: Callable[[Source, Any], Source] = lambda rollout, settings: rollout

    @property
    def preset_names(self) -> list[str]:
        """The values that the setting `preset` accepts."""
        return [name for name in self.presets if "/" not in name]

    def configure(self, task: envs.Task | None = None, /, **overrides: Any) -> Settings:
        """The settings of a run: the defaults, then the preset, then `overrides`.

        Args:
            task: The task, if it is not built in. It selects the preset's tables by its kind and its goals.
            overrides: Values of settings. A group such as `teacher` takes a dict.
        """
        overrides = unflatten_dict(overrides)
        self.settings.check_names(flatten_dict(overrides))
        values = self.resolve_preset(task, overrides)
        settings = self.settings(**merge(values, overrides, {name: values[name] for name in ("preset", "env")}))
        if not isinstance(settings, ReplayOptions):
            return settings
        grown = settings.find_undersized_buffers(settings.steps_per_update) - overrides.keys()
        return settings.model_copy(update=dict.fromkeys(grown, settings.steps_per_update))

    def resolve_preset(self, task: envs.Task | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """The values of the preset that `overrides` selects, with `preset` and `env`. See `configure`."""
        names = self.preset_names
        preset = resolve_name(f"preset of {self.name}", str(overrides.get("preset", names[0])), names)
        default_env = CUSTOM if task else PresetResolver(self.presets, self.settings).resolve(preset).get("env")
        env = envs.resolve_env_name(str(overrides.get("env", default_env or self.settings.model_fields["env"].default)))
        environments = [env, env.removesuffix("-pixels")] if env != CUSTOM else []
        if env not in envs.NAMES:
            environments += [task.env.kind, CUSTOM] if task else [CUSTOM]
        selection = Settings(**{name: overrides[name] for name in ("goals", "task_reward") if name in overrides})
        is_binary = _select_goals(task, selection).goals.bounded_mask if task else (True,)
        conditions = {
            "rewards": selection.task_reward or not all(is_binary),
            "only-rewards": not any(is_binary),
            "data": self.settings.convert_value("data", overrides.get("data")),
        }
        cases = [name for name, applies in conditions.items() if applies]
        values = PresetResolver(self.presets, self.settings, environments, cases).resolve(preset)
        return values | {"preset": preset, "env": env}


@typed
def find_recipe(recipe: str | Recipe) -> Recipe:
    """The recipe with a name in `RECIPES`, or your own as `file.py`, `file.py:name` or `module:name`."""
    if isinstance(recipe, Recipe):
        return recipe
    if not is_user_code(recipe):
        return importlib.import_module(f"leo.recipes.{resolve_name('recipe', recipe, RECIPES)}").recipe
    loaded = load_reference(recipe, default="recipe")
    if not isinstance(loaded, Recipe):
        raise UsageError(f"{recipe} must be a leo.Recipe, but is {type(loaded).__name__}.")
    return loaded


def load_user_task(overrides: Mapping[str, Any]) -> envs.Task | None:
    """The task that `env` and `env_args` in `overrides` specify, or None unless `env` refers to your own code."""
    if not is_user_code(env := str(overrides.get("env", ""))):
        return None
    return envs.make(env, **Settings(env_args=unflatten_dict(overrides).get("env_args", {})).env_args)


@typed
def make_task(settings: Settings, task: envs.Task | None = None) -> envs.Task:
    """The task of a run: `task`, or else the one that `settings.env` names, with the goals that `settings` select."""
    task = _select_goals(task or envs.make(settings.env, **settings.env_options), settings)
    if settings.task_reward:
        task = envs.with_task_reward(task)
    if not settings.bound_binary_goals and task.goals.bounded_subset:
        task = envs.Task(task.env, replace(task.goals, bounded_subset=frozenset()))
    return task


def _select_goals(task: envs.Task, settings: Settings) -> envs.Task:
    return envs.Task(task.env, task.goals.select(*settings.goals)) if settings.goals else task


@typed
def make_rollout(task: envs.Task, settings: Settings) -> Rollout:
    """The rollout of `task` that `settings` specify."""
    sampler = RareGoals(settings.rare_goals) if settings.rare_goals else SeenGoals()
    span = max(settings.steps / _STATISTICS_WINDOWS, settings.steps_per_update)
    shape, goal_timeout = (settings.num_envs, settings.rollout_length), settings.goal_timeout or None
    loop_escape_steps = settings.loop_escape_steps if settings.loop_escape_in_training else 0
    return Rollout(task, *shape, sampler, goal_timeout, span, settings.post_goal_random_steps, loop_escape_steps)


@typed
def replayed(source: Source, settings: ReplayOptions, fresh: bool = True) -> Source:
    """A recipe's `source` for an off-policy agent: `source` with the replay buffers that `settings` specify.

    With `fresh=False` the agent learns from replayed sequences only.
    """
    sizes = settings.replay_sequences, settings.replay_size, settings.rare_replay_sequences, settings.rare_replay_size
    return Replayed(source, *sizes, fresh=fresh)
