"""Goal sets, their constructors, and goal samplers."""

from leo.goals.families import each_value, grid, ranges
from leo.goals.goal_set import GoalSet, Outcome, Predicate
from leo.goals.samplers import GoalContext, GoalRecord, GoalSampler, RareGoals, SeenGoals
from leo.goals.space import GoalSpace

__all__ = [
    "GoalContext",
    "GoalRecord",
    "GoalSampler",
    "GoalSet",
    "GoalSpace",
    "Outcome",
    "Predicate",
    "RareGoals",
    "SeenGoals",
    "each_value",
    "grid",
    "ranges",
]
