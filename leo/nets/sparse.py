"""Sparse fields as a binary matrix, and its product with a table."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from leo.fields import MultiHot, OneHot, get_sample_shape


def get_nonzero_indices(fields: Sequence[OneHot | MultiHot]) -> Integer[Array, "batch ones"]:
    """The indices of each sample's ones in the flattened, concatenated `fields`. Padding is the total length."""
    # The indices are concatenated first, since arithmetic on each field would be compiled for each.
    indices = [field.index.reshape(len(field.index), -1) for field in fields]
    offsets, limits, length = [], [], 0
    for field, index in zip(fields, indices, strict=True):
        size = math.prod(get_sample_shape(field))
        stride = field.size if isinstance(field, OneHot) else 0
        offsets += [length + stride * i for i in range(index.shape[1])]
        limits += [stride or size] * index.shape[1]
        length += size
    index = jnp.concatenate([index.astype(int) for index in indices], axis=1)
    return jnp.where(
        (index >= 0) & (index < np.array([limits], np.int32)), index + np.array([offsets], np.int32), length
    )


@jax.custom_vjp
def embedding_bag(table: Float[Array, "size out"], indices: Integer[Array, "terms batch"]) -> Float[Array, "batch out"]:
    """`table[indices].sum(axis=0)`, where an index past the table's end selects zeros.

    It adds a term at a time, in place. JAX's own gradient of that would allocate a whole table for each term.
    """
    zeros = jnp.zeros((indices.shape[1], table.shape[1]), table.dtype)
    return jax.lax.scan(
        lambda total, term: (total + table.at[term].get(mode="fill", fill_value=0), None), zeros, indices
    )[0]


def _forward(table: Array, indices: Array) -> tuple[Array, tuple[Array, Array]]:
    return embedding_bag(table, indices), (table, indices)


def _backward(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, None]:
    table, indices = residuals
    total, _ = jax.lax.scan(
        lambda total, term: (total.at[term].add(cotangent, mode="drop"), None), jnp.zeros_like(table), indices
    )
    return total, None


embedding_bag.defvjp(_forward, _backward)
