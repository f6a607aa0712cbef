"""The interface of an agent."""

import abc
from collections.abc import Callable, Mapping
from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from leo.agents.stream import Stream
from leo.checks import UsageError, typed
from leo.nets.network import Goals

Progress = Float[ArrayLike, ""]  # the fraction of the run that is complete, from 0 to 1
Metrics = dict[str, Float[Array, ""]]
Policy = Callable[[PyTree, Goals, PRNGKeyArray], Array]  # from observations and goals to actions


class Agent(eqx.Module):
    """Selects actions, and learns from streams of transitions. The run loop calls every method under `jit`.

    If one of its networks has a `RecurrentTrunk`, each `obs` has the hidden state attached, as the networks expect.
    """

    @abc.abstractmethod
    def act(self, obs: PyTree, goal: Goals, progress: Progress, key: PRNGKeyArray) -> tuple[Array, PyTree]:
        """An exploratory action for each `obs` and `goal`, and a pytree that `learn` receives as `stream.notes`.

        It is also called on replayed observations, to recompute their notes.
        """

    @abc.abstractmethod
    def learn(self, stream: Stream, progress: Progress, key: PRNGKeyArray) -> tuple[Self, Metrics]:
        """The agent after one update on `stream`, and scalar metrics to log."""

    @abc.abstractmethod
    def policies(self, progress: Progress) -> Mapping[str, Policy]:
        """The evaluation policies, by name. The first is the default."""

    def values(self, obs: PyTree) -> Float[Array, "batch goals"]:
        """Optional: every goal's value. Commanding a set of goals, loop escape and value-based samplers need it."""
        raise UsageError(
            f"{type(self).__name__} has no all-goals network, so it cannot compute every goal's value. Commanding a "
            "set of goals, loop escape and value-based goal samplers need those values."
        )


class Ramp(eqx.Module):
    """A linear schedule from `start` to `end` over the first fraction `share` of the run, and then constant."""

    start: float
    end: float
    share: float = 1.0

    @typed
    def __call__(self, progress: Progress) -> Float[Array, ""]:
        fraction = jnp.minimum(jnp.asarray(progress) / self.share, 1) if self.share else jnp.ones(())
        return self.start + (self.end - self.start) * fraction
