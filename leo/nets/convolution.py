"""A 3×3 same-padded convolution, for dense and for sparse inputs.

Kernels are [tap, channel, out], with taps in row-major order. A CPU does not use `lax.conv`, whose gradient XLA runs
about 25 times slower inside a loop (JAX issue 12868).
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from leo.fields import Field, MultiHot, OneHot, get_sample_shape, is_sparse, to_dense

_TAPS = [(row, column) for row in range(3) for column in range(3)]
_MAX_JOINT_CATEGORIES = 1024

Kernel = Float[Array, "9 channels out"]
Maps = Float[Array, "batch height width out"]


def convolve_dense(x: Float[Array, "batch height width channels"], kernel: Kernel) -> Maps:
    """The convolution of a dense array."""
    return jax.lax.platform_dependent(x, kernel, cpu=convolve_patches, default=convolve_native)


def convolve_sparse(fields: Sequence[Field], kernel: Kernel) -> Maps:
    """The convolution of `fields`, as a sum of the kernel's rows for sparse fields and a product for the others."""
    ends = np.cumsum([get_sample_shape(field)[-1] for field in fields])
    parts = list(zip(fields, jnp.split(kernel, ends[:-1], axis=1), strict=True))
    terms = [_look_up(*joint) for joint in _merge_categories([(f, k) for f, k in parts if isinstance(f, OneHot)])]
    terms += [convolve_dense(to_dense(f), k) for f, k in parts if not is_sparse(f)]
    if not terms:
        terms = [jnp.zeros((len(jax.tree.leaves(fields)[0]), *get_sample_shape(fields[0])[:2], kernel.shape[-1]))]
    total = functools.reduce(operator.add, terms)
    for field, part in parts:
        if isinstance(field, MultiHot):
            total = _scatter_add(total, field, part)
    return total


def convolve_constant(x: Float[Array, " channels"], shape: tuple[int, ...], kernel: Kernel) -> Maps:
    """The convolution of one map of `shape` that has `x` in every cell."""
    inside = np.lib.stride_tricks.sliding_window_view(np.pad(np.ones(shape, "f"), 1), (3, 3))
    return jnp.matmul(inside.reshape(1, *shape, 9), (x[None, :, None] * kernel).sum(axis=1), precision="highest")


def _get_windows(x: Array) -> list[Array]:
    """The window of the zero-padded `x` that each tap reads."""
    height, width = x.shape[1:3]
    padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1)] + [(0, 0)] * (x.ndim - 3))
    return [padded[:, row : row + height, column : column + width] for row, column in _TAPS]


def convolve_patches(x: Array, kernel: Kernel) -> Maps:
    """`convolve_dense` on a CPU."""
    return jnp.concatenate(_get_windows(x), axis=-1) @ kernel.reshape(-1, kernel.shape[-1])


def convolve_native(x: Array, kernel: Kernel) -> Maps:
    """`convolve_dense` on an accelerator."""
    square = kernel.reshape(3, 3, *kernel.shape[1:])
    return jax.lax.conv_general_dilated(x, square, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _merge_categories(parts: list[tuple[OneHot, Kernel]]) -> list[tuple[Array, Kernel]]:
    """Merge maps of categories into maps of their combinations, so that one lookup serves several. 0 is none."""
    joints: list[tuple[Array, Kernel]] = []
    for field, kernel in parts:
        index = field.index.astype(int)
        index, table = (
            jnp.where((index >= 0) & (index < field.size), index + 1, 0),
            jnp.pad(kernel, [(0, 0), (1, 0), (0, 0)]),
        )
        if joints and joints[-1][1].shape[1] * table.shape[1] <= _MAX_JOINT_CATEGORIES:
            outer_index, outer = joints.pop()
            index = outer_index * table.shape[1] + index
            table = (outer[:, :, None] + table[:, None]).reshape(9, -1, table.shape[-1])
        joints.append((index, table))
    return joints


def _look_up(index: Array, table: Kernel) -> Maps:
    rows = [table[tap].at[window].get(mode="promise_in_bounds") for tap, window in enumerate(_get_windows(index))]
    return functools.reduce(operator.add, rows)


def _scatter_add(total: Maps, field: MultiHot, kernel: Kernel) -> Maps:
    """Add each flag's kernel rows to the nine cells whose windows contain it."""
    batch, height, width, out = total.shape
    index = field.index.astype(int)[..., None]
    cell, channel = jnp.divmod(jnp.maximum(index, 0), field.shape[-1])
    rows, columns = np.array(_TAPS).T[:, None, None]
    row, column = cell // width + 1 - rows, cell % width + 1 - columns
    inside = (index >= 0) & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    target = (jnp.arange(batch)[:, None, None] * height + row) * width + column
    values = kernel.swapaxes(0, 1)[channel[..., 0]]
    flat = total.reshape(-1, out).at[jnp.where(inside, target, batch * height * width)].add(values, mode="drop")
    return flat.reshape(total.shape)
