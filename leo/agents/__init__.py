"""The parts of an agent: sources, streams, relabellers, objectives, learners and policies."""

from leo.agents.agent import Agent, Goals, Metrics, Policy, Progress, Ramp
from leo.agents.learner import Learner
from leo.agents.loop_escape import LoopEscape, LoopEscapeState
from leo.agents.objectives.contrastive import Contrastive
from leo.agents.objectives.distillation import Cloning, Distillation
from leo.agents.objectives.metric import AllGoalsMetric
from leo.agents.objectives.objective import Objective
from leo.agents.objectives.ppo import PPO, PolicyNotes
from leo.agents.objectives.q_learning import AllGoalsTD, GoalTD
from leo.agents.objectives.td3 import TD3
from leo.agents.off_policy import OffPolicy
from leo.agents.optimizers import clip_norm, make_optimizer, soap
from leo.agents.policies import (
    ActionNoise,
    Deterministic,
    EpsilonGreedy,
    Greedy,
    LinearMix,
    MaxMix,
    MinMix,
    Mix,
    MixedQ,
    Sampled,
)
from leo.agents.relabel import (
    AchievedGoals,
    Commanded,
    DiscountedGoals,
    EveryGoal,
    FinalGoals,
    FutureGoals,
    Labels,
    RandomGoals,
    Relabeller,
    Together,
    hindsight,
)
from leo.agents.sources.buffers import Buffer as Buffer
from leo.agents.sources.buffers import RareReplay, Replay
from leo.agents.sources.replay import Replayed
from leo.agents.sources.rollout import Rollout
from leo.agents.sources.scheduler import GoalScheduler, SequentialScheduler
from leo.agents.sources.source import Source, recompute_notes
from leo.agents.stream import Minibatch, Rows, Stream
from leo.losses import cross_entropy, natural_loss, squared_error

__all__ = [
    "PPO",
    "TD3",
    "AchievedGoals",
    "ActionNoise",
    "Agent",
    "AllGoalsMetric",
    "AllGoalsTD",
    "Cloning",
    "Commanded",
    "Contrastive",
    "Deterministic",
    "DiscountedGoals",
    "Distillation",
    "EpsilonGreedy",
    "EveryGoal",
    "FinalGoals",
    "FutureGoals",
    "GoalScheduler",
    "GoalTD",
    "Goals",
    "Greedy",
    "Labels",
    "Learner",
    "LinearMix",
    "LoopEscape",
    "LoopEscapeState",
    "MaxMix",
    "Metrics",
    "MinMix",
    "Minibatch",
    "Mix",
    "MixedQ",
    "Objective",
    "OffPolicy",
    "Policy",
    "PolicyNotes",
    "Progress",
    "Ramp",
    "RandomGoals",
    "RareReplay",
    "Relabeller",
    "Replay",
    "Replayed",
    "Rollout",
    "Rows",
    "Sampled",
    "SequentialScheduler",
    "Source",
    "Stream",
    "Together",
    "clip_norm",
    "cross_entropy",
    "hindsight",
    "make_optimizer",
    "natural_loss",
    "recompute_notes",
    "soap",
    "squared_error",
]
