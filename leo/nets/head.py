"""The linear head for every goal and action, with forward paths that compute only the outputs that are needed."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer, PRNGKeyArray

from leo import backend
from leo.checks import UsageError, require_positive, typed
from leo.nets.grouped_matmul import chosen_action_values
from leo.nets.layers import Linear, orthogonal
from leo.nets.matmul import product


def get_head_init(initial_value: float | None, bounded: bool) -> tuple[float, float]:
    """The gain and bias of an output layer whose values start at `initial_value`, or at random if that is None."""
    if initial_value is None:
        return 1.0, 0.0
    if bounded and not 0 < initial_value < 1:
        raise UsageError(f"initial_value must lie strictly between 0 and 1, but is {initial_value}.")
    return 0.01, math.log(initial_value / (1 - initial_value)) if bounded else initial_value


class AllGoalsHead(eqx.Module):
    """A linear map to `goals × actions` outputs, with one weight of shape [actions, goals, width].

    Args:
        width: The number of input features.
        num_goals: The number of goals.
        num_actions: The number of actions.
        gain: The scale of the initial orthogonal weight.
        bias: The initial output.
        dueling: Add one learned term per goal to all of its actions, so that every sample trains it.
        action_term: Add one learned term per action to all goals, so that every goal trains it.
        rank: Project the features to this many first, which makes a large head cheaper. The terms per goal and per
            action still read all features. 0 disables the projection.
        dense: Compute every output, also when only one goal or action is needed. This is the reference implementation.
        key: For the initial weight.
    """

    weight: Float[Array, "actions goals width"]
    bias: Float[Array, "actions goals"]
    shared: Linear | None
    action_term: Linear | None
    narrow: Linear | None
    num_goals: int = eqx.field(static=True)
    num_actions: int = eqx.field(static=True)
    dense: bool = eqx.field(static=True)

    @typed
    def __init__(
        self,
        width: int,
        num_goals: int,
        num_actions: int,
        *,
        gain: float = 1.0,
        bias: float = 0.0,
        dueling: bool = False,
        action_term: bool = False,
        rank: int = 0,
        dense: bool | None = None,
        key: PRNGKeyArray,
    ) -> None:
        require_positive(width=width, num_goals=num_goals, num_actions=num_actions)
        self.narrow = Linear.create(width, rank, 1.0, jax.random.fold_in(key, 1)) if rank else None
        shape = num_actions, num_goals, rank or width
        self.weight = orthogonal(key, (num_actions * num_goals, shape[2]), gain).reshape(shape)
        self.bias = jnp.full((num_actions, num_goals), bias, float)
        self.shared = Linear.create(width, num_goals, 0.0, key) if dueling else None
        self.action_term = Linear.create(width, num_actions, 0.0, key) if action_term else None
        self.num_goals, self.num_actions = num_goals, num_actions
        self.dense = bool(dense)

    @typed
    def __call__(
        self, hidden: Float[Array, "batch width"]
    ) -> Float[Array, "batch {self.num_goals} {self.num_actions}"]:
        """Every output."""
        return self.by_action(hidden).swapaxes(1, 2)

    @typed
    def by_action(self, hidden: Float[Array, "batch width"]) -> Float[Array, "batch actions goals"]:
        """Every output, in the layout with the fastest gradient."""
        self._check_shapes()
        out = product(self._project(hidden), jax.lax.collapse(self.weight, 0, 2).T)
        if not backend.uses_cpu_kernels():  # XLA would otherwise write the broadcast terms to memory, for cuBLAS to add
            out = jax.lax.optimization_barrier(out)
        out = out.reshape(-1, *self.bias.shape) + self.bias[None]
        return out + self._compute_goal_term(hidden)[:, None] + self._compute_action_term(hidden)[..., None]

    @typed
    def best(self, hidden: Float[Array, "batch width"]) -> Float[Array, "batch {self.num_goals}"]:
        """Every goal's largest output, for bootstrapping."""
        if not backend.uses_cpu_kernels():  # for a reduction, XLA would first transpose all outputs
            return functools.reduce(jnp.maximum, jnp.unstack(self.by_action(hidden), axis=1))
        self._check_shapes()
        # On a CPU, XLA repacks a product's right operand, so the large one is on the left.
        table = product(jax.lax.collapse(self.weight, 0, 2), self._project(hidden).T).reshape(*self.bias.shape, -1)
        out = table + self.bias[..., None] + self._compute_action_term(hidden).T[:, None]
        return out.max(axis=0).T + self._compute_goal_term(hidden)

    @typed
    def for_goal(
        self, hidden: Float[Array, "batch width"], goal: Integer[Array, " batch"]
    ) -> Float[Array, "batch {self.num_actions}"]:
        """Every action's output for one goal per sample, for acting."""
        if self.dense or not backend.uses_cpu_kernels():  # on a GPU, XLA shares this product with `best`
            indices = goal.astype(int)[:, None] + self.num_goals * jnp.arange(self.num_actions)[None]
            return jnp.take_along_axis(jax.lax.collapse(self.by_action(hidden), 1), indices, axis=1)
        self._check_shapes()
        features = self._project(hidden)
        # One action at a time, so that the gathered weights stay in the cache.
        out = jax.lax.map(lambda a: (self.weight[a, goal] * features).sum(axis=-1), jnp.arange(self.num_actions))
        out += self.bias[:, goal]
        return (
            out.T
            + jnp.take_along_axis(self._compute_goal_term(hidden), goal[:, None], axis=1)
            + self._compute_action_term(hidden)
        )

    @typed
    def for_action(
        self, hidden: Float[Array, "batch width"], action: Integer[Array, " batch"]
    ) -> Float[Array, "batch {self.num_goals}"]:
        """Every goal's output for one action per sample, for the loss."""
        self._check_shapes()
        if self.dense:
            taken = jax.nn.one_hot(action, self.num_actions, dtype=bool)[..., None]
            return jnp.where(taken, self.by_action(hidden), 0).sum(axis=1)
        out = chosen_action_values(self._project(hidden), self.weight, action) + self.bias[action]
        return (
            out
            + self._compute_goal_term(hidden)
            + jnp.take_along_axis(self._compute_action_term(hidden), action[:, None], axis=1)
        )

    def _project(self, hidden: Array) -> Array:
        return hidden if self.narrow is None else self.narrow(hidden)

    def _compute_action_term(self, hidden: Array) -> Float[Array, "batch actions"]:
        return jnp.zeros((len(hidden), self.num_actions)) if self.action_term is None else self.action_term(hidden)

    def _compute_goal_term(self, hidden: Array) -> Float[Array, "batch goals"]:
        return jnp.zeros((len(hidden), self.num_goals)) if self.shared is None else self.shared(hidden)

    def _check_shapes(self) -> None:
        expected = (self.num_actions, self.num_goals)
        if self.weight.shape[:2] != expected or self.bias.shape != expected:
            raise UsageError(
                f"A head for {self.num_actions} actions and {self.num_goals} goals needs a weight of shape [actions, "
                f"goals, width] and a bias of shape [actions, goals], but has {self.weight.shape} and "
                f"{self.bias.shape}. Is it transposed?"
            )
