"""Actors and twin critics for continuous actions in [-1, 1].

The outputs' goal axis covers all goals in `AllGoalsControl`. In `GoalControl` it has size 1, for the sample's goal.
"""

import abc
from collections.abc import Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from leo.checks import typed
from leo.losses import to_value
from leo.losses.bounded import BoundedMask
from leo.nets.bounded import INITIAL_VALUE, Bounded, add_real_offset, get_output_init, select_bounded, simplify_bounded
from leo.nets.head import AllGoalsHead
from leo.nets.layers import Linear
from leo.nets.network import Goals, Network, Trunk
from leo.nets.uvfa import GoalFeatures


class Control(Network):
    """An actor and two critics, each with a separate trunk."""

    bounded: eqx.AbstractVar[Bounded]

    @abc.abstractmethod
    def act(self, obs: PyTree, goal: Goals) -> Float[Array, "batch axes"]:
        """The action for each sample's `goal`."""

    @abc.abstractmethod
    def actor(self, obs: PyTree, goal: Goals) -> Float[Array, "batch goals axes"]:
        """Each goal's action, before the tanh."""

    @abc.abstractmethod
    def critics(self, obs: PyTree, goal: Goals, action: Float[Array, "batch #goals axes"]) -> list[Array]:
        """Each critic's [batch, goals] outputs before any sigmoid, at one `action` or at one for each goal."""

    def get_bounded(self, goal: Goals) -> BoundedMask:
        """Which of the outputs of `critics` pass through a sigmoid."""
        return self.bounded


class AllGoalsControl(Control):
    """An action and a value for every goal, from trunks that take only the observation.

    A critic's head gives each goal a quadratic function of the action. One forward pass therefore evaluates every goal
    at its own action. A critic with the action as an input would need one pass per goal.

    Args:
        trunks: The trunks of the actor and of the two critics.
        num_goals: The number of goals.
        num_actions: The number of action dimensions.
        bounded: As in `AllGoalsQ`.
        initial_value: As in `AllGoalsQ`.
        dense: As in `AllGoalsHead`.
        key: The PRNG key for initialisation.
    """

    trunks: list[Trunk]
    heads: list[AllGoalsHead]
    bounded: Bounded = eqx.field(static=True)

    @typed
    def __init__(
        self,
        trunks: Sequence[Trunk],
        num_goals: int,
        num_actions: int,
        *,
        bounded: bool | Sequence[bool] = True,
        initial_value: float | None = INITIAL_VALUE,
        dense: bool | None = None,
        key: PRNGKeyArray,
    ) -> None:
        self.trunks, self.bounded = list(trunks), simplify_bounded(bounded)
        gain, bias, offset = get_output_init(initial_value, self.bounded)
        constant_bias = add_real_offset(jnp.full(num_goals, bias), offset, self.bounded)
        term_count = (num_actions + 1) * (num_actions + 2) // 2
        keys, (actor, *critics) = jax.random.split(key, 3), trunks
        self.heads = [AllGoalsHead(actor.width, num_goals, num_actions, gain=0.01, dense=dense, key=keys[0])]
        for trunk, key in zip(critics, keys[1:], strict=True):
            head = AllGoalsHead(trunk.width, num_goals, term_count, gain=gain, dense=dense, key=key)
            self.heads.append(eqx.tree_at(lambda head: head.bias, head, head.bias.at[0].set(constant_bias)))

    @typed
    def act(self, obs: PyTree, goal: Goals) -> Float[Array, "batch axes"]:
        return jnp.tanh(self.heads[0].for_goal(self.trunks[0](obs), goal))

    @typed
    def actor(self, obs: PyTree, goal: Goals | None = None) -> Float[Array, "batch goals axes"]:
        return self.heads[0](self.trunks[0](obs))

    @typed
    def critics(self, obs: PyTree, goal: Goals | None, action: Float[Array, "batch #goals axes"]) -> list[Array]:
        factors = [1.0, *jnp.unstack(action, axis=-1)]
        terms = [factors[i] * factors[j] for i, j in zip(*np.triu_indices(len(factors)), strict=True)]

        def evaluate_critic(trunk: Trunk, head: AllGoalsHead) -> Array:
            coefficients = jnp.unstack(head.by_action(trunk(obs)), axis=1)
            constant, *others = (coefficient * term for coefficient, term in zip(coefficients, terms, strict=True))
            return sum(others, constant)

        return list(map(evaluate_critic, self.trunks[1:], self.heads[1:], strict=True))

    @typed
    def values(self, obs: PyTree) -> Float[Array, "batch goals"]:
        """Every goal's value at its own action."""
        return to_value(jnp.minimum(*self.critics(obs, None, jnp.tanh(self.actor(obs)))), self.bounded)


class GoalControl(Control):
    """A goal-conditioned actor and critics.

    The actor's trunk takes `goals.join(obs, goal)`, and a critic's takes the pair of that and the action. The other
    arguments are those of `AllGoalsControl`.
    """

    trunks: list[Trunk]
    heads: list[Linear]
    goals: GoalFeatures
    real_offset: Float[Array, ""] | None
    bounded: Bounded = eqx.field(static=True)

    @typed
    def __init__(
        self,
        trunks: Sequence[Trunk],
        goals: GoalFeatures,
        num_actions: int,
        *,
        bounded: bool | Sequence[bool] = True,
        initial_value: float | None = INITIAL_VALUE,
        key: PRNGKeyArray,
    ) -> None:
        self.trunks, self.goals, self.bounded = list(trunks), goals, simplify_bounded(bounded)
        gain, bias, self.real_offset = get_output_init(initial_value, self.bounded)
        keys, (actor, *critics) = jax.random.split(key, 3), trunks
        self.heads = [Linear.create(actor.width, num_actions, 0.01, keys[0])]
        self.heads += [Linear.create(t.width, 1, gain, k, bias) for t, k in zip(critics, keys[1:], strict=True)]

    @typed
    def act(self, obs: PyTree, goal: Goals) -> Float[Array, "batch axes"]:
        return jnp.tanh(self.actor(obs, goal)[:, 0])

    @typed
    def actor(self, obs: PyTree, goal: Goals) -> Float[Array, "batch 1 axes"]:
        return self.heads[0](self.trunks[0](self.goals.join(obs, goal)))[:, None]

    @typed
    def critics(self, obs: PyTree, goal: Goals, action: Float[Array, "batch 1 axes"]) -> list[Array]:
        inputs = self.goals.join(obs, goal), action[:, 0]
        outs = [head(trunk(inputs)) for trunk, head in zip(self.trunks[1:], self.heads[1:], strict=True)]
        return [add_real_offset(out, self.real_offset, self.get_bounded(goal)) for out in outs]

    def get_bounded(self, goal: Goals) -> BoundedMask:
        return select_bounded(self.bounded, goal)

    @typed
    def track(self, obs: PyTree, goal: Goals) -> Self:
        inputs = self.goals.join(obs, goal)
        trunks = [self.trunks[0].track(inputs), *(t.track((inputs, self.act(obs, goal))) for t in self.trunks[1:])]
        return eqx.tree_at(lambda control: control.trunks, self, trunks)
