"""Concatenation of the features of two goal sets."""

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from leo.fields import Field, OneHot, is_sparse


def join_features(first: PyTree, second: PyTree, sizes: tuple[int, int]) -> PyTree:
    """Features for the goals of both sets. Each set's fields are padded for the other's goals.

    A set without features gets one-hot features, unless neither set has any. `sizes` are the goal counts.
    """
    if first is None and second is None:
        return None

    def pad_features(features: PyTree, size: int, padding: tuple[int, int]) -> PyTree:
        def pad_field(field: Field) -> Field:
            fill_value = -1 if is_sparse(field) else 0
            arrays = jax.tree.map(lambda x: jnp.asarray(x, int if fill_value else float), field)
            return jax.tree.map(
                lambda x: jnp.pad(x, [padding] + [(0, 0)] * (x.ndim - 1), constant_values=fill_value), arrays
            )

        return jax.tree.map(
            pad_field, OneHot(jnp.arange(size), size) if features is None else features, is_leaf=is_sparse
        )

    return pad_features(first, sizes[0], (0, sizes[1])), pad_features(second, sizes[1], (sizes[0], 0))
