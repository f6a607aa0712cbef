"""Loop escape: an agent that is stuck in a loop pursues another goal for a few steps."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer, PRNGKeyArray, PyTree

from leo.agents.agent import Agent, Goals
from leo.checks import UsageError, typed
from leo.goals import GoalSet

_HISTORY_LENGTH = 32
_STALL_TIMEOUT = 20  # steps of the history in one state. Actions that succeed stochastically must be repeated
_MATCH_TOLERANCE = 0.05  # on the L1 distance of two states' log values, per goal with a value above _VALUE_EPSILON
_VALUE_EPSILON = 0.01  # added before the logarithm, so that noise in values near 0 does not distinguish states
_IMPROVEMENT_TOLERANCE = 1e-3  # on the commanded goal's log value
_ESCAPE_VALUE_RANGE = 0.05, 0.8  # preferred escape goals are reachable, but more than a few steps away


class LoopEscapeState(eqx.Module):
    """The recent states of a batch of episodes, each represented by its vector of goal values.

    Attributes:
        history: A ring buffer of every goal's log value.
        step_count: Steps written to `history` since it was cleared. It is negative during an escape.
        goal: The commanded goal.
        escape_goal: The goal of the latest escape.
        bounded_mask: Which goals are binary. The others are ignored.
    """

    history: Float[Array, "batch steps goals"]
    step_count: Integer[Array, " batch"]
    goal: Integer[Array, " batch"]
    escape_goal: Integer[Array, " batch"]
    bounded_mask: tuple[bool, ...] = eqx.field(static=True)

    @classmethod
    def create(cls, batch: int, goals: GoalSet) -> Self:
        """The state of `batch` episodes before their first step."""
        if not any(goals.bounded_mask):
            raise UsageError("Loop escape needs binary goals, with values in [0, 1], but all goals have real rewards.")
        history = jnp.zeros((batch, _HISTORY_LENGTH, len(goals)))
        return cls(history, *(jnp.zeros(batch, int) for _ in range(3)), bounded_mask=goals.bounded_mask)

    @typed
    def update(
        self,
        values: Float[Array, "batch goals"],
        goal: Goals,
        reset_mask: Bool[Array, " batch"],
        escape_steps: int,
        key: PRNGKeyArray,
    ) -> tuple[Self, Goals]:
        """Record the current `values`. Return the next state, and `goal` or the escape goal that replaces it."""
        batch_index, binary = jnp.arange(len(goal)), np.array(self.bounded_mask)
        values = jnp.where(binary[None], values, 0)
        log_values = jnp.log(values + _VALUE_EPSILON)
        step_count = jnp.where(reset_mask | (goal != self.goal), 0, self.step_count)

        tolerance = _MATCH_TOLERANCE * jnp.maximum((values > _VALUE_EPSILON).sum(axis=1, keepdims=True), 1)
        is_written = jnp.arange(_HISTORY_LENGTH) < step_count[:, None]
        matches = (jnp.abs(self.history - log_values[:, None]).sum(axis=2) < tolerance) & is_written
        not_improved = (
            log_values[batch_index, goal, None] <= self.history[batch_index, :, goal] + _IMPROVEMENT_TOLERANCE
        )
        revisited = (matches & not_improved).any(axis=1) & ~matches[batch_index, (step_count - 1) % _HISTORY_LENGTH]
        # Staying in one state may be optimal for a real-reward goal.
        stuck = (revisited | (matches.sum(axis=1) >= _STALL_TIMEOUT)) & jnp.asarray(binary)[goal]

        low, high = _ESCAPE_VALUE_RANGE
        priority = jnp.where(
            binary[None], jax.random.uniform(key, values.shape) + ((values > low) & (values < high)), -2
        )
        escape_goal = jnp.where(stuck, priority.at[batch_index, goal].set(-1).argmax(axis=1), self.escape_goal)
        step_count = jnp.where(stuck, -escape_steps, step_count)
        history = self.history.at[batch_index, step_count % _HISTORY_LENGTH].set(log_values)
        state = replace(
            self, history=history, step_count=step_count + 1, goal=goal.astype(int), escape_goal=escape_goal
        )
        return state, jnp.where(step_count < 0, escape_goal, goal)


class LoopEscape(eqx.Module):
    """Replaces the commanded goal with another for `steps` steps when the agent is stuck. Call it before the policy.

    The values of all binary goals identify the state. The agent is stuck when it revisits a state and the commanded
    goal's value has not increased, or when it stays in one state for too long.

    Args:
        agent: Provides the values.
        steps: The duration of an escape. 0 disables loop escape, and needs no agent.
    """

    values: Callable[[PyTree], Float[Array, "batch goals"]] | None
    steps: int = eqx.field(static=True)

    @typed
    def __init__(self, agent: Agent | None = None, steps: int = 0) -> None:
        if steps < 0:
            raise UsageError(f"loop_escape_steps must be 0 or more, but is {steps}.")
        if steps and agent is None:
            raise UsageError("Loop escape needs an agent, for its values.")
        self.values, self.steps = agent.values if agent and steps else None, steps

    @typed
    def init(self, batch: int, goals: GoalSet) -> LoopEscapeState | None:
        """The state of `batch` episodes before their first step, or None if loop escape is disabled."""
        return LoopEscapeState.create(batch, goals) if self.steps else None

    @typed
    def __call__(
        self,
        state: LoopEscapeState | None,
        obs: PyTree,
        goal: Goals,
        reset_mask: Bool[Array, " batch"],
        key: PRNGKeyArray,
    ) -> tuple[LoopEscapeState | None, Goals]:
        """The next state, and the goal to act for. A new `goal`, or `reset_mask`, clears the history."""
        if state is None or self.values is None:
            return state, goal
        return state.update(self.values(obs), goal, reset_mask, self.steps, key)
