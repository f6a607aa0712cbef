"""Selects actions for commands, and carries the agent's state through an episode."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer, PRNGKeyArray, PyTree

from leo.agents import Greedy, LoopEscape, LoopEscapeState, Policy
from leo.checks import UsageError
from leo.goals import GoalSet
from leo.nets import AllGoalsNetwork, Memory
from leo.nets.memory import HiddenState
from leo.trained.commands import ResolvedCommand
from leo.trained.deduplicated import DeduplicatedPyTree

ValueFunction = Callable[[PyTree], Float[Array, "batch goals"]]


class ActorState(NamedTuple):
    """The agent's state in each of a batch of episodes."""

    hidden_state: HiddenState
    escape_state: LoopEscapeState | None


class Actor(eqx.Module):
    """A policy together with the memory, loop escape and value function of its agent.

    Args:
        policy: Maps a batch of observations and goal indices to actions.
        memory: The recurrent cells to step. By default, those in `policy`.
        loop_escape: Replaces the goal temporarily when the agent is in a loop. By default, disabled.
        value_fn: Gives every goal's value. Only commands with several goals need it.
    """

    modules: DeduplicatedPyTree[Policy, Memory, LoopEscape, ValueFunction | None]

    def __init__(
        self,
        policy: Policy,
        memory: Memory | None = None,
        loop_escape: LoopEscape | None = None,
        value_fn: ValueFunction | None = None,
    ) -> None:
        self.modules = DeduplicatedPyTree(policy, memory or Memory(policy), loop_escape or LoopEscape(), value_fn)

    def init(self, batch_size: int, goals: GoalSet) -> ActorState:
        """Return the state at the start of `batch_size` episodes."""
        _, memory, loop_escape, _ = self.modules.parts
        return ActorState(memory.init(batch_size), loop_escape.init(batch_size, goals))

    def compute_values(self, hidden_state: HiddenState, obs: PyTree) -> Float[Array, "batch goals"]:
        """Return every goal's value for a batch of observations."""
        value_fn = self.modules.parts[3]
        assert value_fn is not None
        return value_fn(Memory.attach(obs, hidden_state))

    def __call__(
        self,
        state: ActorState,
        obs: PyTree,
        command: ResolvedCommand,
        reset_mask: Bool[Array, " batch"],
        key: PRNGKeyArray,
    ) -> tuple[ActorState, Array, Integer[Array, " batch"]]:
        """Return the next state, the actions, and the goal of `command` that each episode pursues.

        `reset_mask` is true where `obs` is the first observation of an episode.
        """
        policy, memory, loop_escape, _ = self.modules.parts
        hidden_state, rows = memory.clear(state.hidden_state, reset_mask), jnp.arange(len(reset_mask))
        recurrent_obs, escape_key = memory.attach(obs, hidden_state), jax.random.fold_in(key, 1)
        candidates = jnp.broadcast_to(command.goals, (len(rows), command.goals.shape[-1]))
        goal, weighted_action = candidates[:, 0], None
        if command.weights is not None:
            if (network := get_all_goals_network(policy)) is None:
                raise UsageError("A weighted command needs a policy that is Greedy on an all-goals network's for_goal.")
            weighted_q = network(recurrent_obs)[:, command.goals] * command.weights[None, :, None]
            goal, weighted_action = candidates[rows, weighted_q.max(2).argmax(1)], weighted_q.sum(1).argmax(1)
        elif candidates.shape[1] > 1:
            goal = candidates[rows, self.compute_values(hidden_state, obs)[rows[:, None], candidates].argmax(1)]
        escape_state, pursued_goal = loop_escape(state.escape_state, recurrent_obs, goal, reset_mask, escape_key)
        action = policy(recurrent_obs, pursued_goal, key)
        if weighted_action is not None:
            action = (
                weighted_action if escape_state is None else jnp.where(pursued_goal == goal, weighted_action, action)
            )
        return ActorState(memory.step(recurrent_obs), escape_state), action, goal


def get_all_goals_network(policy: Policy) -> AllGoalsNetwork | None:
    """Return the all-goals network on whose Q-values `policy` is greedy, if there is one."""
    network = getattr(policy.q, "__self__", None) if isinstance(policy, Greedy) else None
    return network if isinstance(network, AllGoalsNetwork) else None
