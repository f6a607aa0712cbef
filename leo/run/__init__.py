"""Runs: settings, recipes, the run loop, checkpoints, evaluation and saved agents."""

from leo.run import presets
from leo.run.agent_file import load
from leo.run.directory import RunFolder
from leo.run.evaluation import Evaluation, RandomPolicy, evaluate
from leo.run.learner_options import LearnerOptions, LeoOptions, PPOOptions, QOptions, TD3Options
from leo.run.loggers import Logger
from leo.run.loop import Diverged, Stopped
from leo.run.options import CloningOptions, EpsilonOptions, HindsightOptions, MixOptions
from leo.run.recipe import RECIPES, Recipe, find_recipe
from leo.run.settings import Count, Fraction, Options, Positive, Settings, Weight, one_of
from leo.run.trained import Command, Moment, TrainedAgent
from leo.run.training import train

__all__ = [
    "RECIPES",
    "CloningOptions",
    "Command",
    "Count",
    "Diverged",
    "EpsilonOptions",
    "Evaluation",
    "Fraction",
    "HindsightOptions",
    "LearnerOptions",
    "LeoOptions",
    "Logger",
    "MixOptions",
    "Moment",
    "Options",
    "PPOOptions",
    "Positive",
    "QOptions",
    "RandomPolicy",
    "Recipe",
    "RunFolder",
    "Settings",
    "Stopped",
    "TD3Options",
    "TrainedAgent",
    "Weight",
    "evaluate",
    "find_recipe",
    "load",
    "one_of",
    "presets",
    "train",
]
