"""Continuous control with factored critics, which compare a state-action embedding with a goal embedding."""

import abc
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer, PRNGKeyArray, PyTree

from leo.checks import require_positive, typed
from leo.nets.layers import Linear
from leo.nets.network import Goals, Network, Trunk
from leo.nets.uvfa import GoalFeatures

MakeTrunk = Callable[[PyTree, PRNGKeyArray], Trunk]  # builds a trunk from an example input
Action = Float[Array, "batch axes"]
Points = Float[Array, "batch rank"]
_DISTANCE_EPSILON = 1e-3  # added to squared distances; well above the rounding error of their expansion


class Encoder(Trunk):
    """A trunk with a linear output layer of size `width`."""

    trunk: Trunk
    out: Linear
    width: int = eqx.field(static=True)

    def __init__(self, make: MakeTrunk, example: PyTree, width: int, gain: float, key: PRNGKeyArray) -> None:
        trunk_key, key = jax.random.split(key)
        self.trunk, self.width = make(example, trunk_key), width
        self.out = Linear.create(self.trunk.width, width, gain, key)

    def __call__(self, inputs: PyTree) -> Float[Array, "batch width"]:
        return self.out(self.trunk(inputs))

    def track(self, inputs: PyTree) -> Self:
        return eqx.tree_at(lambda encoder: encoder.trunk, self, self.trunk.track(inputs))


def distance(x: Points, y: Points) -> Float[Array, " batch"]:
    """The Euclidean distance from `x[i]` to `y[i]`."""
    return jnp.sqrt(((x - y) ** 2).sum(axis=1) + _DISTANCE_EPSILON)


def pairwise_distances(x: Points, y: Float[Array, "goals rank"]) -> Float[Array, "batch goals"]:
    """The Euclidean distances from all `x[i]` to all `y[j]`, by one matrix product."""
    squares = (x**2).sum(axis=1)[:, None] + (y**2).sum(axis=1)[None] - 2 * jnp.matmul(x, y.T, precision="highest")
    return jnp.sqrt(jax.nn.relu(squares) + _DISTANCE_EPSILON)


class Factored(Network):
    """A goal-conditioned actor, a state-action encoder (`pair`) and a goal encoder (`target`).

    Args:
        make: Builds each trunk from an example input and a PRNG key.
        obs: One observation.
        goals: The goal features. Learning generalises between goals with similar features.
        num_actions: The number of action dimensions.
        rank: The embedding size.
        key: The PRNG key for initialisation.
    """

    actor: Encoder
    pair: Encoder
    target: Encoder
    goals: GoalFeatures

    def _build(
        self, make: MakeTrunk, obs: PyTree, goals: GoalFeatures, axes: int, outputs: int, rank: int, key: PRNGKeyArray
    ) -> None:
        require_positive(rank=rank)
        keys, self.goals = jax.random.split(key, 3), goals
        self.actor = Encoder(make, goals.join(obs), outputs, 0.01, keys[0])
        self.pair = Encoder(make, (obs, jnp.zeros(axes)), rank, 0.1, keys[1])
        self.target = Encoder(make, goals.join(obs).goal, rank, 0.3, keys[2])

    def embed_goals(self, goal: Integer[Array, " count"]) -> Float[Array, "count rank"]:
        """The embedding of each goal."""
        return self.target(self.goals.join(None, goal).goal)

    @abc.abstractmethod
    def act(self, obs: PyTree, goal: Goals) -> Action:
        """The action for each sample's `goal`."""

    @typed
    def track(self, obs: PyTree, goal: Goals) -> Self:
        inputs = self.goals.join(obs, goal)
        # Alternating actions of 1 and -1 have mean 0 and variance 1, so input normalisation leaves actions unchanged.
        bounds = jnp.zeros_like(self.act(obs, goal)).at[::2].set(2) - 1
        tracked = self.actor.track(inputs), self.pair.track((obs, bounds)), self.target.track(inputs.goal)
        return eqx.tree_at(lambda network: (network.actor, network.pair, network.target), self, tracked)


class FactoredValues(Factored):
    """Values for all goals: `log V = -|φ(s) - ψ(g)|`. The latent dynamics are `φ(s) + δ(s, a)`."""

    state: Encoder

    @typed
    def __init__(
        self, make: MakeTrunk, obs: PyTree, goals: GoalFeatures, num_actions: int, rank: int = 64, *, key: PRNGKeyArray
    ) -> None:
        key, state_key = jax.random.split(key)
        self._build(make, obs, goals, num_actions, num_actions, rank, key)
        self.state = Encoder(make, obs, rank, 0.3, state_key)

    @typed
    def act(self, obs: PyTree, goal: Goals) -> Action:
        return jnp.tanh(self.actor(self.goals.join(obs, goal)))

    @typed
    def values(self, obs: PyTree, goal: Integer[Array, " goals"] | None = None) -> Float[Array, "batch goals"]:
        """The values of the goal indices `goal`, or of all goals."""
        return jnp.exp(self.log_values(self.state(obs), goal))

    def log_values(self, embedded: Points, goal: Integer[Array, " goals"] | None = None) -> Float[Array, "batch goals"]:
        """The logarithm of `values`, from the state embeddings."""
        return -pairwise_distances(embedded, self.target(self.goals.table) if goal is None else self.embed_goals(goal))

    @typed
    def track(self, obs: PyTree, goal: Goals) -> Self:
        return eqx.tree_at(lambda network: network.state, super().track(obs, goal), self.state.track(obs))


class ContrastiveControl(Factored):
    """CRL's networks: a critic `-|φ(s, a) - ψ(g)|`, a squashed Gaussian actor, and its entropy temperature."""

    log_temperature: Float[Array, ""]

    @typed
    def __init__(
        self, make: MakeTrunk, obs: PyTree, goals: GoalFeatures, num_actions: int, rank: int = 64, *, key: PRNGKeyArray
    ) -> None:
        self._build(make, obs, goals, num_actions, 2 * num_actions, rank, key)
        self.log_temperature = jnp.zeros(())

    @typed
    def act(self, obs: PyTree, goal: Goals) -> Action:
        return jnp.tanh(self._compute_gaussian(obs, goal)[0])

    @typed
    def sample(self, obs: PyTree, goal: Goals, noise: Action) -> tuple[Action, Float[Array, " batch"]]:
        """Reparameterise standard normal `noise` into an action, and return it with its log-density."""
        mean, log_std = self._compute_gaussian(obs, goal)
        pre_tanh = mean + jnp.exp(log_std) * noise
        log_jacobian = 2 * (jnp.log(2) - jnp.logaddexp(pre_tanh, -pre_tanh))  # of the tanh
        return jnp.tanh(pre_tanh), (jax.scipy.stats.norm.logpdf(noise) - log_std - log_jacobian).sum(axis=1)

    def _compute_gaussian(self, obs: PyTree, goal: Goals) -> tuple[Action, Action]:
        mean, raw_log_std = jnp.split(self.actor(self.goals.join(obs, goal)), 2, axis=1)
        return mean, 3.5 * jnp.tanh(raw_log_std) - 1.5  # from -5 to 2
