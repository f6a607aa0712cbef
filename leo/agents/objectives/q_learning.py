"""Q-learning objectives: for all goals at once, and for one goal per sample."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from leo import losses
from leo.agents.agent import Metrics
from leo.agents.objectives.objective import Objective
from leo.agents.relabel import Commanded, Relabeller
from leo.agents.stream import Minibatch, Rows, Stream
from leo.checks import UsageError, require_fraction, typed
from leo.losses.bounded import is_mixed, where_bounded
from leo.losses.reduce import scale_gradient
from leo.losses.td import ACTION_GAP, INVERSE_VALUE_EXPONENT
from leo.nets import AllGoalsNetwork, GoalQ, Outputs, WithTarget
from leo.nets.bounded import select_bounded

LAMBDA_ANNEAL_INTERVAL = (0.75, 0.9)  # λ falls linearly to 0 between these fractions of the run


class AllGoalsTarget(NamedTuple):
    """The `target` and `value` arguments of `losses.all_goals_td_loss`."""

    returns: Float[Array, "rows goals"]
    value: Float[Array, "rows goals"]


# A λ-return, or at `lambda_=0` the reward and discount.
GoalTarget = Float[Array, " rows"] | tuple[Float[Array, " rows"], Float[Array, " rows"]]


def compute_all_goals_returns(
    stream: Stream,
    values: Float[Array, "time envs goals"],
    compute_values: Callable[[PyTree], Array],
    gamma: float,
    lambda_: Float[ArrayLike, "*goals"],
    cut_traces: bool = False,
) -> Float[Array, "time envs goals"]:
    """Compute every goal's λ-return.

    Args:
        stream: The transitions.
        values: The state values of `stream.obs`.
        compute_values: Computes the state values of the next observations that are not in `stream.obs`.
        gamma: The discount factor.
        lambda_: A scalar, or a value for each goal.
        cut_traces: Whether to multiply `lambda_` by `losses.td_error_trace`.
    """
    continues = stream.continues()
    needs_value = ~continues[..., 0] & ~stream.terminated
    next_values = stream.next_values(values, needs_value, lambda obs, _: compute_values(obs))
    trace = jnp.where(continues, jnp.reshape(lambda_, (1, 1, -1)), 0.0)
    reward, discount = stream.reward_and_discount(gamma)
    if cut_traces:
        trace = jnp.where(trace > 0, trace * losses.td_error_trace(values, reward + discount * next_values, gamma), 0)
    return losses.lambda_returns(reward, discount, next_values, trace)


class _TD[Target](Objective[Target]):
    gamma: float
    lambda_: float = 0.0
    regression: losses.Regression = eqx.field(default=losses.natural_loss, static=True)
    cql_weight: float = eqx.field(default=0.0, kw_only=True)

    def __check_init__(self) -> None:
        require_fraction(lambda_=self.lambda_)
        if not callable(self.regression):
            raise UsageError(f"regression must be a function, such as cross_entropy, but is {self.regression!r}.")


class AllGoalsTD(_TD[AllGoalsTarget]):
    """LEO's objective: each transition is a Q-learning update for every goal, by `losses.all_goals_td_loss`.

    Targets are computed once per stream.

    Attributes:
        gamma: The discount factor.
        lambda_: The λ of the returns; 0 gives the paper's one-step targets. λ-returns propagate reward faster, but
            underestimate goals for which the actions were not greedy. The real-reward goals of a mixed set always have
            one-step targets.
        correct_lambda_bias: Whether λ falls linearly to 0 while `stream.progress` goes from 0.75 to 0.9, so that the
            final values are unbiased. In a stream without replay, `losses.td_error_trace` then also cuts each binary
            goal's trace.
        regression: The regression loss, such as `squared_error` or `cross_entropy`.
        action_gap: See `losses.advantage_learning_target`.
        inverse_value_exponent: See `losses.inverse_value_weight`.
        cql_weight: The weight of `losses.cql_loss`, for offline data.
    """

    action_gap: float = ACTION_GAP
    inverse_value_exponent: float = INVERSE_VALUE_EXPONENT
    correct_lambda_bias: bool = eqx.field(default=True, kw_only=True)

    def __check_init__(self) -> None:
        if not 0 <= self.action_gap < 1:
            raise UsageError(f"action_gap must lie in [0, 1), or values diverge, but is {self.action_gap}.")

    @typed
    def rows(
        self,
        network: AllGoalsNetwork | WithTarget,
        stream: Stream,
        values: Float[Array, "time envs goals"] | None = None,
    ) -> Rows[AllGoalsTarget]:
        """One sample per transition, with a target for every goal.

        Pass the `values` of `stream.obs` from `for_goal_and_values` to save a forward pass.
        """
        target_network = network.for_bootstrap()
        if values is None or target_network is not network:
            values = jnp.asarray(jax.lax.map(target_network.values, stream.obs))
        lambda_, corrects_bias = self.lambda_, self.correct_lambda_bias and self.lambda_ > 0
        if corrects_bias and stream.progress is not None:
            start, end = LAMBDA_ANNEAL_INTERVAL
            lambda_ *= jnp.clip((end - stream.progress) / (end - start), 0, 1)
        if is_mixed(network.bounded):
            lambda_ = where_bounded(network.bounded, lambda_, 0.0)
        # With replay, cutting lowers success on hard-exploration tasks.
        cut_traces = corrects_bias and network.bounded is not False and not stream.replayed
        returns = compute_all_goals_returns(stream, values, target_network.values, self.gamma, lambda_, cut_traces)
        return stream.rows(AllGoalsTarget(returns, values))

    @typed
    def loss(
        self, network: AllGoalsNetwork | WithTarget, batch: Minibatch[AllGoalsTarget]
    ) -> tuple[Float[Array, ""], Metrics]:
        """The all-goals loss. Without CQL, only the outputs for the action taken are computed."""
        logit = network.logits_for_action(batch.obs, batch.action)
        loss = losses.all_goals_td_loss(
            logit,
            *batch.target,
            batch.weight,
            bounded=network.bounded,
            action_gap=self.action_gap,
            inverse_value_exponent=self.inverse_value_exponent,
            regression=self.regression,
        )
        if self.cql_weight:
            loss += self.cql_weight * losses.cql_loss(network.logits(batch.obs), batch.action, batch.weight)
        return loss, {"q": losses.to_value(logit, network.bounded).mean()}


class GoalTD(_TD[GoalTarget]):
    """PQN's objective (Gallici et al., 2025), for a UVFA.

    Attributes:
        gamma: The discount factor.
        lambda_: At 0, one-step targets are recomputed in each minibatch. Above 0, Q(λ) targets are computed once per
            stream, and a trace ends with its episode or where the goal changes. The real-reward goals of a mixed set
            always have one-step targets.
        regression: The regression loss, such as `squared_error` or `cross_entropy`.
        relabeller: Selects the goals that each transition is trained on.
        cql_weight: The weight of `losses.cql_loss`, for offline data.
    """

    relabeller: Relabeller = eqx.field(default_factory=Commanded)

    @typed
    def rows(self, network: GoalQ | WithTarget, stream: Stream, key: PRNGKeyArray) -> Rows[GoalTarget]:
        """One sample for each transition and each goal that `relabeller` selects for it."""
        labels = self.relabeller(stream, key)
        reward, discount = stream.reward_and_discount(self.gamma, labels.goal)
        if self.lambda_ == 0:
            return labels.rows((reward, discount))

        # Chunks of one sample per environment keep the memory independent of the number of labels.
        chunks = jax.tree.map(lambda x: x.reshape(-1, stream.goal.shape[1]), labels.rows(None))
        next_value = jax.lax.map(lambda rows: _compute_next_value(network, stream.take(rows)), chunks)
        lambda_ = self.lambda_
        if is_mixed(network.bounded):
            lambda_ *= jnp.asarray(network.bounded)[labels.goal]
        trace = jnp.where(stream.continues(labels.goal), lambda_, 0.0)
        return labels.rows(losses.lambda_returns(reward, discount, next_value.reshape(reward.shape), trace))

    @typed
    def loss(
        self, network: GoalQ | WithTarget, batch: Minibatch[GoalTarget], outputs: Outputs | None = None
    ) -> tuple[Float[Array, ""], Metrics]:
        """The TD loss of the action taken. Pass the network's `outputs` for `batch` to save a forward pass."""
        target, bounded = batch.target, select_bounded(network.bounded, batch.goal)
        if isinstance(target, tuple):
            reward, discount = target
            target = reward + discount * jax.lax.stop_gradient(_compute_next_value(network, batch))
        logits, value = outputs or network.outputs(batch.obs, batch.goal)
        logit = jnp.take_along_axis(logits, batch.action[:, None], axis=1)
        logit = scale_gradient(logit, losses.real_reward_weight(value[:, None], bounded))
        loss = self.regression(logit, target[:, None], batch.weight, bounded)
        if self.cql_weight:
            loss += self.cql_weight * losses.cql_loss(logits[:, None], batch.action, batch.weight)
        return loss, {"q": losses.to_value(logit, bounded).mean()}


def _compute_next_value(network: GoalQ | WithTarget, batch: Minibatch) -> Float[Array, " rows"]:
    return network.for_bootstrap()(batch.next_obs, batch.goal).max(axis=-1)
