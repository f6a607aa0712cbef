"""Goal-conditioned networks (UVFAs): the trunk takes both the observation and the goal."""

import abc
from collections.abc import Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer, PRNGKeyArray, PyTree

from leo.checks import typed
from leo.fields import OneHot
from leo.losses import to_value
from leo.nets.bounded import INITIAL_VALUE, Bounded, add_real_offset, get_output_init, select_bounded, simplify_bounded
from leo.nets.layers import HiddenLayers, Linear
from leo.nets.network import Frozen, Goals, Network, Trunk


class UVFAInput(NamedTuple):
    """A UVFA's input."""

    obs: PyTree
    goal: PyTree


class Outputs(NamedTuple):
    """The outputs of a goal-conditioned network."""

    logits: Float[Array, "batch actions"]
    value: Float[Array, " batch"]


class GoalFeatures(Frozen):
    """The input features of each goal.

    Args:
        num_goals: The number of goals.
        features: A pytree with a leading axis of goals. If None, goals are one-hot, so the trunk's first layer learns
            their embeddings.
    """

    table: PyTree

    @typed
    def __init__(self, num_goals: int, features: PyTree = None) -> None:
        self.table = (
            OneHot(jnp.arange(num_goals), num_goals) if features is None else jax.tree.map(jnp.asarray, features)
        )

    @typed
    def join(self, obs: PyTree, goal: Integer[Array, "*batch"] | int = 0) -> UVFAInput:
        """Build the trunk's input. With one observation and no `goal`, it is the example input for `make_trunk`."""
        return UVFAInput(obs, jax.tree.map(lambda features: features[goal], self.table))


class GoalNetwork(Network):
    """A network whose trunk takes `goals.join(obs, goal)`."""

    trunk: Trunk
    goals: GoalFeatures
    bounded: Bounded = eqx.field(static=True)

    @abc.abstractmethod
    def outputs(self, obs: PyTree, goal: Goals) -> Outputs:
        """The action logits, before any softmax or sigmoid, and the state value."""

    @typed
    def logits(self, obs: PyTree, goal: Goals) -> Float[Array, "batch actions"]:
        """The action logits."""
        return self.outputs(obs, goal).logits

    @typed
    def track(self, obs: PyTree, goal: Goals) -> Self:
        return eqx.tree_at(lambda network: network.trunk, self, self.trunk.track(self.goals.join(obs, goal)))


class GoalQ(GoalNetwork):
    """Q-values for each sample's goal. The keyword arguments are those of `AllGoalsQ`."""

    head: Linear
    shared: Linear | None
    real_offset: Float[Array, ""] | None

    @typed
    def __init__(
        self,
        trunk: Trunk,
        goals: GoalFeatures,
        num_actions: int,
        *,
        bounded: bool | Sequence[bool] = True,
        initial_value: float | None = INITIAL_VALUE,
        dueling: bool = False,
        key: PRNGKeyArray,
    ) -> None:
        self.trunk, self.goals, self.bounded = trunk, goals, simplify_bounded(bounded)
        gain, bias, self.real_offset = get_output_init(initial_value, self.bounded)
        self.head = Linear.create(trunk.width, num_actions, gain, key, bias)
        self.shared = Linear.create(trunk.width, 1, 0.0, key) if dueling else None

    @typed
    def outputs(self, obs: PyTree, goal: Goals) -> Outputs:
        hidden, bounded = self.trunk(self.goals.join(obs, goal)), select_bounded(self.bounded, goal)
        logits = self.head(hidden) if self.shared is None else self.head(hidden) + self.shared(hidden)
        logits = add_real_offset(logits, self.real_offset, bounded)
        return Outputs(logits, to_value(logits.max(axis=-1, keepdims=True), bounded)[:, 0])

    @typed
    def __call__(self, obs: PyTree, goal: Goals) -> Float[Array, "batch actions"]:
        """The Q-values of all actions."""
        return to_value(self.logits(obs, goal), select_bounded(self.bounded, goal))


class ActorCritic(GoalNetwork):
    """A policy and a value for each sample's goal, with separate hidden layers on a shared trunk.

    `bounded` and `initial_value` are as in `AllGoalsQ`, for the critic.
    """

    actor: HiddenLayers
    actor_head: Linear
    critic: HiddenLayers
    critic_head: Linear
    real_offset: Float[Array, ""] | None

    @typed
    def __init__(
        self,
        trunk: Trunk,
        goals: GoalFeatures,
        num_actions: int,
        *,
        actor_layers: int = 1,
        critic_layers: int = 1,
        layer_norm: bool = False,
        bounded: bool | Sequence[bool] = True,
        initial_value: float | None = INITIAL_VALUE,
        key: PRNGKeyArray,
    ) -> None:
        keys = jax.random.split(key, 4)
        self.trunk, self.goals, self.bounded = trunk, goals, simplify_bounded(bounded)
        gain, bias, self.real_offset = get_output_init(initial_value, self.bounded)
        self.actor = HiddenLayers(trunk.width, actor_layers, layer_norm, keys[0])
        self.actor_head = Linear.create(trunk.width, num_actions, 0.01, keys[1])
        self.critic = HiddenLayers(trunk.width, critic_layers, layer_norm, keys[2])
        self.critic_head = Linear.create(trunk.width, 1, gain, keys[3], bias)

    @typed
    def outputs(self, obs: PyTree, goal: Goals) -> Outputs:
        hidden, bounded = self.trunk(self.goals.join(obs, goal)), select_bounded(self.bounded, goal)
        out = add_real_offset(self.critic_head(self.critic(hidden)), self.real_offset, bounded)
        return Outputs(self.actor_head(self.actor(hidden)), to_value(out, bounded)[:, 0])

    def __call__(self, obs: PyTree, goal: Goals) -> Outputs:
        """The policy's logits and the value."""
        return self.outputs(obs, goal)
