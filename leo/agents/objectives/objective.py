"""The interface of an objective."""

import abc
from typing import Any, Self

import equinox as eqx
from jaxtyping import Array, Float

from leo.agents.agent import Metrics
from leo.agents.stream import Minibatch, Rows
from leo.checks import UsageError, require_fraction


class Objective[Target](eqx.Module):
    """Computes training samples with targets from a stream, and the loss of a minibatch of them.

    An agent's `learn` calls `rows` once per stream, and passes the result and `loss` to `Learner.fit`. `Target` is the
    type of `Rows.target` and `Minibatch.target`: a pytree whose arrays have a leading axis of samples.

    Attributes:
        gamma: The discount factor. A subclass declares it as a field.
    """

    gamma: eqx.AbstractVar[float]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if missing := sorted(cls.__abstractmethods__ | cls.__abstractvars__):  # pyright: ignore[reportAttributeAccessIssue]
            raise UsageError(f"{cls.__name__} has no attribute {missing[0]!r}. Objectives need gamma, rows and loss.")
        return super().__new__(cls)

    def __check_init__(self) -> None:
        require_fraction(gamma=self.gamma)

    @abc.abstractmethod
    def rows(self, *args: Any, **kwargs: Any) -> Rows[Target]:
        """Compute the samples of a stream and their targets. Each objective defines its own arguments."""

    @abc.abstractmethod
    def loss(
        self, network: Any, batch: Minibatch[Target], *args: Any, **kwargs: Any
    ) -> tuple[Float[Array, ""], Metrics]:
        """Compute the loss of `network` on `batch`, and scalar metrics to log."""
