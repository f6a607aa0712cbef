"""LEO's network: Q-values for every goal and action, from one pass over an observation."""

import abc
from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer, PRNGKeyArray, PyTree

from leo.checks import typed
from leo.losses import to_value
from leo.nets.bounded import INITIAL_VALUE, Bounded, add_real_offset, get_output_init, select_bounded, simplify_bounded
from leo.nets.head import AllGoalsHead
from leo.nets.network import Goals, Network, Trunk


class AllGoalsNetwork(Network):
    """The base class of all-goals networks. Implement `logits`; the other methods index it unless overridden.

    Values are the sigmoid of the logits where `bounded`, and the logits elsewhere. For goals with real rewards set
    `bounded = False`, or for a mixed set `task.goals.bounded_mask`.
    """

    bounded = True

    @abc.abstractmethod
    def logits(self, obs: PyTree) -> Float[Array, "batch goals actions"]:
        """The outputs for all goals and actions, before any sigmoid."""

    def __call__(self, obs: PyTree) -> Float[Array, "batch goals actions"]:
        """The Q-values of all goals and actions."""
        bounded = self.bounded if isinstance(self.bounded, bool) else jnp.asarray(self.bounded)[:, None]
        return to_value(self.logits(obs), bounded)

    def for_goal(self, obs: PyTree, goal: Goals) -> Float[Array, "batch actions"]:
        """The Q-values of all actions, for each sample's `goal`."""
        return self.for_goal_and_values(obs, goal)[0]

    def logits_for_action(self, obs: PyTree, action: Integer[Array, " batch"]) -> Float[Array, "batch goals"]:
        """The outputs of all goals for each sample's `action`, before any sigmoid."""
        return jnp.take_along_axis(self.logits(obs), action[:, None, None], axis=2)[..., 0]

    def values(self, obs: PyTree) -> Float[Array, "batch goals"]:
        """The state values of all goals: `max_a Q(s, g, a)`."""
        return self(obs).max(axis=-1)

    def for_goal_and_values(
        self, obs: PyTree, goal: Goals
    ) -> tuple[Float[Array, "batch actions"], Float[Array, "batch goals"]]:
        """`for_goal`, to act on, and `values`, to bootstrap from, in one forward pass."""
        q = self(obs)
        return q[jnp.arange(len(goal)), goal], q.max(axis=-1)


class AllGoalsQ(AllGoalsNetwork):
    """A goal-independent trunk and an `AllGoalsHead`.

    Args:
        trunk: Maps observations to features.
        num_goals: The number of goals.
        num_actions: The number of actions.
        bounded: Which outputs pass through a sigmoid: a bool for all goals, or `task.goals.bounded_mask`.
        initial_value: The initial value of all goals and actions. If None, the head is orthogonal with gain 1.
        dueling: See `AllGoalsHead`.
        action_term: See `AllGoalsHead`.
        rank: See `AllGoalsHead`.
        dense: See `AllGoalsHead`.
        key: The PRNG key for initialisation.
    """

    trunk: Trunk
    head: AllGoalsHead
    bounded: Bounded = eqx.field(static=True)

    @typed
    def __init__(
        self,
        trunk: Trunk,
        num_goals: int,
        num_actions: int,
        *,
        bounded: bool | Sequence[bool] = True,
        initial_value: float | None = INITIAL_VALUE,
        dueling: bool = False,
        action_term: bool = False,
        rank: int = 0,
        dense: bool | None = None,
        key: PRNGKeyArray,
    ) -> None:
        self.trunk, self.bounded = trunk, simplify_bounded(bounded)
        gain, bias, offset = get_output_init(initial_value, self.bounded)
        head = AllGoalsHead(
            trunk.width,
            num_goals,
            num_actions,
            gain=gain,
            bias=bias,
            dueling=dueling,
            action_term=action_term,
            rank=rank,
            dense=dense,
            key=key,
        )
        self.head = eqx.tree_at(lambda head: head.bias, head, add_real_offset(head.bias, offset, self.bounded))

    @typed
    def logits(self, obs: PyTree) -> Float[Array, "batch {self.head.num_goals} {self.head.num_actions}"]:
        return self.head(self.trunk(obs))

    @typed
    def for_goal(self, obs: PyTree, goal: Goals) -> Float[Array, "batch actions"]:
        return to_value(self.head.for_goal(self.trunk(obs), goal), select_bounded(self.bounded, goal))

    @typed
    def logits_for_action(self, obs: PyTree, action: Integer[Array, " batch"]) -> Float[Array, "batch goals"]:
        return self.head.for_action(self.trunk(obs), action)

    @typed
    def values(self, obs: PyTree) -> Float[Array, "batch goals"]:
        return to_value(self.head.best(self.trunk(obs)), self.bounded)

    @typed
    def for_goal_and_values(
        self, obs: PyTree, goal: Goals
    ) -> tuple[Float[Array, "batch actions"], Float[Array, "batch goals"]]:
        hidden = self.trunk(obs)
        q = to_value(self.head.for_goal(hidden, goal), select_bounded(self.bounded, goal))
        return q, to_value(self.head.best(hidden), self.bounded)
