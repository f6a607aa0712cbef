"""Settings, presets, and the recipes that build agents from them."""

from leo.settings.learners import (
    ActorOptions,
    FactoredOptions,
    LearnerOptions,
    LeoOptions,
    PPOOptions,
    QOptions,
    TD3Options,
)
from leo.settings.methods import (
    CloningOptions,
    DualOptions,
    EpsilonOptions,
    HindsightOptions,
    MemoryOptions,
    MixOptions,
    ReplayOptions,
)
from leo.settings.options import Count, Fraction, Options, Positive, Section, Weight, Whole, one_of
from leo.settings.presets import load_presets
from leo.settings.recipe import RECIPES, Recipe, find_recipe, load_user_task, make_rollout, make_task, replayed
from leo.settings.run import Settings

__all__ = [
    "RECIPES",
    "ActorOptions",
    "CloningOptions",
    "Count",
    "DualOptions",
    "EpsilonOptions",
    "FactoredOptions",
    "Fraction",
    "HindsightOptions",
    "LearnerOptions",
    "LeoOptions",
    "MemoryOptions",
    "MixOptions",
    "Options",
    "PPOOptions",
    "Positive",
    "QOptions",
    "Recipe",
    "ReplayOptions",
    "Section",
    "Settings",
    "TD3Options",
    "Weight",
    "Whole",
    "find_recipe",
    "load_presets",
    "load_user_task",
    "make_rollout",
    "make_task",
    "one_of",
    "replayed",
]
