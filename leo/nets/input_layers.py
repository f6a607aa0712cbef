"""First layers: linear maps of an observation's fields that do not expand sparse fields."""

import abc
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from leo import backend
from leo.fields import Field, get_sample_shape, is_sparse, to_dense
from leo.nets import convolution
from leo.nets.matmul import product
from leo.nets.normalisation import InputNorm
from leo.nets.sparse import embedding_bag, get_nonzero_indices

# Gathering a row of weights costs about as much as multiplying this many rows by zero.
_GATHER_COST = 12


class InputLayer(eqx.Module):
    """A linear map of some of an observation's fields, with optional input normalisation.

    Inputs that are multiplied are standardised first, since a product in TF32 or bfloat16 would lose a small deviation
    beside a large mean. Gathered rows are summed in float32, so their normalisation is folded into the weight.
    """

    weight: Float[Array, "... channels out"]
    norm: InputNorm | None
    positions: tuple[int, ...] = eqx.field(static=True)  # the indices of its fields in the observation

    @jax.jit  # two calls on one observation then share their constants, and so XLA computes them once
    def __call__(self, fields: Sequence[Field]) -> Array:
        inputs = [fields[i] for i in self.positions]
        if self.norm is None:
            return self._apply_weight(inputs, self.weight)
        mean, gain = self.norm.standardiser()
        sizes = [self.count_channels(field) for field in inputs]
        moments = zip(*(jnp.split(x, np.cumsum(sizes)[:-1]) for x in (mean, gain)), strict=True)
        folded = np.repeat([self._is_gathered(field) for field in inputs], sizes)
        inputs = [
            field if self._is_gathered(field) else self._standardise(field, *pair)
            for field, pair in zip(inputs, moments, strict=True)
        ]
        scale = self.norm.scale * jnp.where(folded, gain, 1)
        offset = self.norm.shift - jnp.where(folded, scale * mean, 0)
        weight = self.weight * scale.reshape((1,) * (self.weight.ndim - 2) + (-1, 1))
        return self._apply_weight(inputs, weight) + self._apply_to_constant(offset, inputs)

    def track(self, fields: Sequence[Field]) -> Self:
        """The layer with its input statistics updated by this batch."""
        if self.norm is None:
            return self
        moments = []
        for sparse, group in itertools.groupby((fields[i] for i in self.positions), is_sparse):
            group_fields = list(group)
            moments += (
                [self._compute_sparse_moments(group_fields)]
                if sparse
                else map(self._compute_dense_moments, group_fields)
            )
        norm = self.norm.track(*(jnp.concatenate(parts) for parts in zip(*moments, strict=True)))
        return eqx.tree_at(lambda layer: layer.norm, self, norm)

    @staticmethod
    def count_channels(field: Field) -> int:
        """The number of rows of the weight that belong to `field`."""
        return math.prod(get_sample_shape(field))

    def _compute_dense_moments(self, field: Field) -> tuple[Array, Array]:
        x = to_dense(field).reshape(-1, self.count_channels(field))
        return x.mean(axis=0), x.var(axis=0)

    def _compute_sparse_moments(self, fields: list[Any]) -> tuple[Array, Array]:
        if not backend.uses_cpu_kernels():  # counting would make many threads add to the same few addresses
            mean = jnp.concatenate(
                [to_dense(field).reshape(-1, self.count_channels(field)) for field in fields], axis=1
            ).mean(axis=0)
            return mean, mean * (1 - mean)
        index, starts = get_nonzero_indices(fields), np.cumsum([0, *map(self.count_channels, fields)])
        parts = [np.arange(math.prod(get_sample_shape(field))) % self.count_channels(field) for field in fields]
        channel = np.concatenate([start + part for start, part in zip(starts, parts, strict=False)])
        counts = jnp.bincount(index.ravel(), length=len(channel))  # padding falls beyond the end
        mean = jax.ops.segment_sum(counts, channel, int(starts[-1])).astype(float) / (
            len(index) * np.bincount(channel)
        ).astype("f")
        return mean, mean * (1 - mean)

    def _standardise(self, field: Field, mean: Array, gain: Array) -> Array:
        x = to_dense(field)
        return ((x.reshape(-1, len(mean)) - mean[None]) * gain[None]).reshape(x.shape)

    @abc.abstractmethod
    def _is_gathered(self, field: Field) -> bool:
        """Whether the rows for `field` are gathered by index rather than multiplied."""

    @abc.abstractmethod
    def _apply_weight(self, fields: list[Any], weight: Array) -> Array:
        """Apply `weight` to `fields`."""

    @abc.abstractmethod
    def _apply_to_constant(self, x: Float[Array, " channels"], fields: list[Field]) -> Array:
        """The output for one sample that has `x` in its channels, at full precision."""


class DenseInputLayer(InputLayer):
    """A dense layer over the flattened fields. With `gather`, it sums the rows of the weight that their ones select."""

    gather: bool = eqx.field(static=True)

    def _is_gathered(self, field: Field) -> bool:
        return self.gather

    def _apply_weight(self, fields: list[Any], weight: Array) -> Float[Array, "batch out"]:
        if self.gather:
            return embedding_bag(weight, get_nonzero_indices(fields).T)
        return product(
            jnp.concatenate([to_dense(x).reshape(-1, self.count_channels(x)) for x in fields], axis=1), weight
        )

    def _apply_to_constant(self, x: Array, fields: list[Field]) -> Array:
        return (x[:, None] * self.weight).sum(axis=0)[None]


class ConvInputLayer(InputLayer):
    """A 3×3 same-padded convolution over fields of shape [height, width, channels]."""

    dense: bool = eqx.field(static=True)

    @staticmethod
    def count_channels(field: Field) -> int:
        return get_sample_shape(field)[-1]

    def _is_gathered(self, field: Field) -> bool:
        return is_sparse(field) and not self.dense

    def _apply_weight(self, fields: list[Any], weight: Array) -> Float[Array, "batch height width out"]:
        if self.dense:
            return convolution.convolve_dense(jnp.concatenate([to_dense(field) for field in fields], axis=-1), weight)
        return convolution.convolve_sparse(fields, weight)

    def _apply_to_constant(self, x: Array, fields: list[Field]) -> Array:
        # The constant does not extend into the zero padding, so it is convolved too, once for the batch.
        return convolution.convolve_constant(x, get_sample_shape(fields[0])[:2], self.weight)


def is_worth_gathering(field: Field) -> bool:
    """Whether a batched field is sparse enough that gathering beats multiplying."""
    if not is_sparse(field):
        return False
    return math.prod(field.index.shape[1:]) * _GATHER_COST <= math.prod(get_sample_shape(field))
