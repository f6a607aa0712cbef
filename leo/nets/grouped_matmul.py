"""The head's outputs for the action taken, without computing those of the other actions.

Samples are grouped by action. The first tile of every action goes through one batched product, which reads the weight
once and writes its gradient once. An action with more samples takes overflow tiles. A CPU loops over those in use. Such
a loop would stall a GPU, which has few, large tiles and multiplies them all in a second batched product.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Integer

from leo import backend
from leo.checks import typed
from leo.nets.matmul import product

_CPU_FIRST_TILE_SIZE, _CPU_TILE_SIZE = 16, 64
_GPU_TILES_PER_BATCH = 8


@typed
def chosen_action_values(
    hidden: Float[ArrayLike, "batch hidden"],
    weight: Float[ArrayLike, "actions goals hidden"],
    action: Integer[ArrayLike, " batch"],
) -> Float[Array, "batch goals"]:
    """`weight[action[i]] @ hidden[i]` for each sample `i`, at a fraction of the cost of the full head.

    It has a reverse-mode gradient for `hidden` and `weight`.
    """
    dtype = jnp.result_type(hidden, weight)
    hidden, weight = jnp.asarray(hidden, dtype), jnp.asarray(weight, dtype)
    gpu_size = -(-len(hidden) // _GPU_TILES_PER_BATCH)
    sizes = (_CPU_FIRST_TILE_SIZE, _CPU_TILE_SIZE) if backend.uses_cpu_kernels() else (gpu_size, gpu_size)
    return _multiply_groups(hidden, weight, _group_by_action(jnp.asarray(action, int), len(weight), *sizes))


class _Groups(NamedTuple):
    """The sample indices in each tile. An index equal to the batch size is padding."""

    first_tiles: Integer[Array, "actions first_tile_size"]
    overflow_tiles: Integer[Array, "tiles tile_size"]
    overflow_actions: Integer[Array, " tiles"]
    overflow_count: Integer[Array, ""]  # of the tiles in use


def _group_by_action(action: Array, num_actions: int, first_size: int, tile_size: int) -> _Groups:
    batch_size, is_taken = len(action), jax.nn.one_hot(action, num_actions, dtype=int)
    running_counts = jnp.cumsum(is_taken, axis=0)
    rank = (running_counts * is_taken).sum(axis=1) - 1
    tile_counts = -(-jnp.maximum(running_counts[-1] - first_size, 0) // tile_size)
    tile_ends, first_total = jnp.cumsum(tile_counts), num_actions * first_size
    # Each action that overflows fills its first tile, and leaves less than one overflow tile empty.
    max_tiles = max(1, (batch_size - 1) // tile_size + (num_actions if first_size < tile_size else 0))
    overflow_slot = first_total + (tile_ends - tile_counts)[action] * tile_size + rank - first_size
    slot = jnp.where(rank < first_size, action * first_size + rank, overflow_slot)
    samples = jnp.full(first_total + max_tiles * tile_size, batch_size).at[slot].set(jnp.arange(batch_size))
    return _Groups(
        first_tiles=samples[:first_total].reshape(num_actions, first_size),
        overflow_tiles=samples[first_total:].reshape(max_tiles, tile_size),
        overflow_actions=(tile_ends[None, :-1] <= jnp.arange(max_tiles)[:, None]).sum(axis=1),
        overflow_count=tile_ends[-1],
    )


def _gather(x: Array, samples: Array) -> Array:
    return x.at[samples].get(mode="fill", fill_value=0)


def _apply_by_action(multiply: Callable[[Array, Array], Array], x: Array, weight: Array, groups: _Groups) -> Array:
    """`multiply(samples, matrix)` for the samples of `x` that have each action, and that action's matrix."""
    first = jax.vmap(multiply)(_gather(x, groups.first_tiles), weight)
    result = jnp.zeros((len(x), first.shape[-1]), x.dtype).at[groups.first_tiles].set(first, mode="drop")
    if not backend.uses_cpu_kernels():
        overflow = jax.vmap(multiply)(_gather(x, groups.overflow_tiles), weight[groups.overflow_actions])
        return result.at[groups.overflow_tiles].set(overflow, mode="drop")

    def add_tile(index: Array, result: Array) -> Array:
        samples, action = groups.overflow_tiles[index], groups.overflow_actions[index]
        return result.at[samples].set(multiply(_gather(x, samples), weight[action]), mode="drop")

    return jax.lax.fori_loop(0, groups.overflow_count, add_tile, result)


def _compute_weight_gradient(hidden: Array, cotangent: Array, groups: _Groups) -> Array:
    def compute_tile(samples: Array) -> Array:
        return product(_gather(cotangent, samples).T, _gather(hidden, samples))

    def add_tile(index: Array, total: Array) -> Array:
        action = groups.overflow_actions[index]
        return jax.lax.dynamic_update_index_in_dim(
            total, total[action] + compute_tile(groups.overflow_tiles[index]), action, 0
        )

    first = jax.vmap(compute_tile)(groups.first_tiles)
    if backend.uses_cpu_kernels():
        return jax.lax.fori_loop(0, groups.overflow_count, add_tile, first)
    return first.at[groups.overflow_actions].add(jax.vmap(compute_tile)(groups.overflow_tiles))


@jax.custom_vjp
def _multiply_groups(hidden: Array, weight: Array, groups: _Groups) -> Array:
    def multiply(samples: Array, matrix: Array) -> Array:
        if backend.uses_cpu_kernels():  # XLA repacks a product's right operand, so the barrier keeps the large one left
            return jax.lax.optimization_barrier(product(matrix, samples.T)).T
        return product(samples, matrix.T)

    return _apply_by_action(multiply, hidden, weight, groups)


def _forward(hidden: Array, weight: Array, groups: _Groups) -> tuple[Array, tuple[Array, Array, _Groups]]:
    return _multiply_groups(hidden, weight, groups), (hidden, weight, groups)


def _backward(residuals: tuple[Array, Array, _Groups], cotangent: Array) -> tuple[Array, Array, None]:
    hidden, weight, groups = residuals
    return (
        _apply_by_action(product, cotangent, weight, groups),
        _compute_weight_gradient(hidden, cotangent, groups),
        None,
    )


_multiply_groups.defvjp(_forward, _backward)
