"""Input normalisation."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from leo.checks import typed
from leo.nets.network import Frozen


class _Moments(Frozen):
    mean: Float[Array, " channels"]
    variance: Float[Array, " channels"]
    share: Float[Array, ""]  # the weight of the next batch: 1, 1/2, 1/3, ... down to 1 - momentum


class InputNorm(eqx.Module):
    """Standardises each channel by its running moments, then applies a learned scale and shift.

    On inputs, this is what batch renormalisation computes while its corrections are within their bounds. The moments
    are a plain mean of the batches so far until `momentum` takes over, so they are unbiased from the first batch.
    """

    moments: _Moments
    scale: Float[Array, " channels"]
    shift: Float[Array, " channels"]
    momentum: float = eqx.field(static=True)
    eps: float = eqx.field(static=True)

    @typed
    def __init__(self, channels: int, momentum: float = 0.999, eps: float = 1e-3) -> None:
        self.moments = _Moments(jnp.zeros(channels), jnp.ones(channels), jnp.ones(()))
        self.scale, self.shift = jnp.ones(channels), jnp.zeros(channels)
        self.momentum, self.eps = momentum, eps

    @typed
    def standardiser(self) -> tuple[Float[Array, " channels"], Float[Array, " channels"]]:
        """The `mean` and `gain` that standardise `x` as `(x - mean) * gain`, before the learned scale and shift."""
        return self.moments.mean, jax.lax.rsqrt(self.moments.variance + self.eps)

    @typed
    def track(self, mean: Float[Array, " channels"], variance: Float[Array, " channels"]) -> Self:
        """Update the running moments with those of one batch."""
        old, share = self.moments, self.moments.share
        moments = _Moments(
            mean=old.mean + share * (mean - old.mean),
            variance=(1 - share) * (old.variance + share * (mean - old.mean) ** 2) + share * variance,
            share=jnp.maximum(share / (1 + share), 1 - self.momentum),
        )
        return eqx.tree_at(lambda norm: norm.moments, self, moments)
