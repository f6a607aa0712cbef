"""Trained agents: loading, commanding, evaluating, comparing and exporting them."""

from leo.trained.agent import TrainedAgent
from leo.trained.commands import Command
from leo.trained.comparison import compare_runs
from leo.trained.episode import Episode
from leo.trained.evaluation import Evaluation, Moment, RandomPolicy, evaluate
from leo.trained.goal_graph import GoalGraph, compute_goal_graph
from leo.trained.saving import load

__all__ = [
    "Command",
    "Episode",
    "Evaluation",
    "GoalGraph",
    "Moment",
    "RandomPolicy",
    "TrainedAgent",
    "compare_runs",
    "compute_goal_graph",
    "evaluate",
    "load",
]
