"""Losses and returns as functions of arrays, for use in any JAX codebase."""

from leo.losses.bounded import to_value, value_scale
from leo.losses.policy import clipped_value_loss, entropy, log_prob, policy_cloning_loss, ppo_policy_loss
from leo.losses.regression import Regression, cross_entropy, natural_loss, squared_error
from leo.losses.returns import generalised_advantages, lambda_returns, td_error_trace
from leo.losses.td import advantage_learning_target, all_goals_td_loss, inverse_value_weight, real_reward_weight
from leo.losses.values import (
    all_goals_loss,
    chosen_action_cross_entropy,
    chosen_action_loss,
    cql_loss,
    value_cloning_loss,
)

__all__ = [
    "Regression",
    "advantage_learning_target",
    "all_goals_loss",
    "all_goals_td_loss",
    "chosen_action_cross_entropy",
    "chosen_action_loss",
    "clipped_value_loss",
    "cql_loss",
    "cross_entropy",
    "entropy",
    "generalised_advantages",
    "inverse_value_weight",
    "lambda_returns",
    "log_prob",
    "natural_loss",
    "policy_cloning_loss",
    "ppo_policy_loss",
    "real_reward_weight",
    "squared_error",
    "td_error_trace",
    "to_value",
    "value_cloning_loss",
    "value_scale",
]
