"""Policies, exploration noise, and mixtures of two Q-functions."""

import abc
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer, PRNGKeyArray, PyTree

from leo.agents.agent import Goals, Progress, Ramp
from leo.checks import require_fraction, typed

PerAction = Float[Array, "batch actions"]
Scores = Callable[[PyTree, Goals], PerAction]


class EpsilonGreedy(eqx.Module):
    """Takes a uniformly random action with probability `epsilon`, and otherwise the greedy one."""

    epsilon: Ramp

    def __check_init__(self) -> None:
        require_fraction(epsilon_start=self.epsilon.start, epsilon_end=self.epsilon.end)

    @typed
    def __call__(self, q: PerAction, progress: Progress, key: PRNGKeyArray) -> Integer[Array, " batch"]:
        explore_key, action_key = jax.random.split(key)
        explore = jax.random.uniform(explore_key, q.shape[:1]) < self.epsilon(progress)
        return jnp.where(explore, jax.random.randint(action_key, q.shape[:1], 0, q.shape[1]), q.argmax(axis=1))


class ActionNoise(eqx.Module):
    """Adds Gaussian noise with standard deviation `scale` to continuous actions, and clips them to [-1, 1]."""

    scale: Ramp

    @typed
    def __call__(
        self, action: Float[Array, "batch axes"], progress: Progress, key: PRNGKeyArray
    ) -> Float[Array, "batch axes"]:
        return jnp.clip(action + self.scale(progress) * jax.random.normal(key, action.shape), -1, 1)


class Deterministic(eqx.Module):
    """The policy that takes the action `act(obs, goal)`."""

    act: Callable[[PyTree, Goals], Array]

    @typed
    def __call__(self, obs: PyTree, goal: Goals, key: PRNGKeyArray) -> Array:
        return self.act(obs, goal)


class Greedy(eqx.Module):
    """The policy that maximises `q(obs, goal)`."""

    q: Scores

    @typed
    def __call__(self, obs: PyTree, goal: Goals, key: PRNGKeyArray) -> Integer[Array, " batch"]:
        return self.q(obs, goal).argmax(axis=1)


class Sampled(eqx.Module):
    """The policy that samples from `softmax(logits(obs, goal))`."""

    logits: Scores

    @typed
    def __call__(self, obs: PyTree, goal: Goals, key: PRNGKeyArray) -> Integer[Array, " batch"]:
        return jax.random.categorical(key, self.logits(obs, goal))


class Mix(eqx.Module):
    """Combines the Q-values of a LEO network and of a UVFA."""

    @abc.abstractmethod
    def __call__(self, leo: PerAction, uvfa: PerAction, progress: Progress) -> PerAction:
        """The Q-values to act on."""


class LinearMix(Mix):
    """`alpha * leo + (1 - alpha) * uvfa`. The schedule `alpha` may be constant."""

    alpha: Ramp

    def __check_init__(self) -> None:
        require_fraction(alpha=self.alpha.start, alpha_end=self.alpha.end)

    @typed
    def __call__(self, leo: PerAction, uvfa: PerAction, progress: Progress) -> PerAction:
        alpha = self.alpha(progress)
        return alpha * leo + (1 - alpha) * uvfa


class MaxMix(Mix):
    """The elementwise maximum of the two Q-values."""

    @typed
    def __call__(self, leo: PerAction, uvfa: PerAction, progress: Progress) -> PerAction:
        return jnp.maximum(leo, uvfa)


class MinMix(Mix):
    """The elementwise minimum of the two Q-values."""

    @typed
    def __call__(self, leo: PerAction, uvfa: PerAction, progress: Progress) -> PerAction:
        return jnp.minimum(leo, uvfa)


class MixedQ(eqx.Module):
    """The Q-function that combines `leo` and `uvfa` by `mix`, with its schedule at `progress`."""

    leo: Scores
    uvfa: Scores
    mix: Mix
    progress: Progress

    @typed
    def __call__(self, obs: PyTree, goal: Goals) -> PerAction:
        return self.mix(self.leo(obs, goal), self.uvfa(obs, goal), self.progress)
