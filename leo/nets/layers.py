"""Dense layers on batches."""

import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from leo.nets.matmul import product

RELU_GAIN = math.sqrt(2)


def orthogonal(key: PRNGKeyArray, shape: tuple[int, int], gain: float) -> Float[Array, "rows columns"]:
    """A random matrix with orthogonal rows or columns, whichever are fewer, of length `gain`."""
    if not gain:
        return jnp.zeros(shape)
    if shape[0] < 2 * shape[1]:
        return jax.nn.initializers.orthogonal(gain)(key, shape)
    # A tall Gaussian matrix is well conditioned, so Cholesky gives QR's result, several times sooner.
    with jax.default_matmul_precision("highest"):
        x = jax.random.normal(key, shape)
        return x @ (gain * jnp.linalg.inv(jnp.linalg.cholesky(x.T @ x))).T


class Linear(eqx.Module):
    """`x @ weight + bias`."""

    weight: Float[Array, "inputs out"]
    bias: Float[Array, " out"]

    @classmethod
    def create(cls, inputs: int, out: int, gain: float, key: PRNGKeyArray, bias: float = 0.0) -> Self:
        return cls(orthogonal(key, (inputs, out), gain), jnp.full(out, bias, float))

    def __call__(self, x: Float[Array, "batch inputs"]) -> Float[Array, "batch out"]:
        return product(x, self.weight) + self.bias[None]


class Activation(eqx.Module):
    """The operations after a matrix product: a bias, an optional LayerNorm over the last axis, and ReLU."""

    bias: Float[Array, " width"]
    scale: Float[Array, " width"] | None
    shift: Float[Array, " width"] | None

    def __init__(self, width: int, layer_norm: bool) -> None:
        self.bias = jnp.zeros(width)
        self.scale, self.shift = (jnp.ones(width), jnp.zeros(width)) if layer_norm else (None, None)

    def __call__(self, x: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        x = x + self.bias[None]
        if self.scale is not None and self.shift is not None:
            x = jax.nn.standardize(x, epsilon=1e-6) * self.scale[None] + self.shift[None]
        return jax.nn.relu(x)


class SineActivation(eqx.Module):
    """Sines of random phase, in place of a first layer's `Activation`, as in SIREN (Sitzmann et al., 2020).

    On inputs of unit variance, their angles have a standard deviation of `siren_frequency` at first.
    """

    bias: Float[Array, " width"]
    gain: float = eqx.field(static=True)

    def __init__(self, inputs: int, width: int, siren_frequency: float, key: PRNGKeyArray) -> None:
        self.gain = siren_frequency / RELU_GAIN * math.sqrt(width / min(inputs, width))
        self.bias = jax.random.uniform(key, (width,), minval=-math.pi, maxval=math.pi) / self.gain

    def __call__(self, x: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        return jnp.sin(self.gain * (x + self.bias[None]))


class HiddenLayers(eqx.Module):
    """Hidden layers of one width."""

    weights: list[Float[Array, "width width"]]
    activations: list[Activation]

    def __init__(self, width: int, layers: int, layer_norm: bool, key: PRNGKeyArray) -> None:
        self.weights = [orthogonal(k, (width, width), RELU_GAIN) for k in jax.random.split(key, layers)]
        self.activations = [Activation(width, layer_norm) for _ in range(layers)]

    def __call__(self, x: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
        for weight, activation in zip(self.weights, self.activations, strict=True):
            x = activation(product(x, weight))
        return x
