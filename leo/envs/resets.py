"""Resets of batched JAX environments. Initial states are generated only for the episodes that ended."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Integer, PRNGKeyArray, PyTree

from leo import backend
from leo.envs import single
from leo.envs.env import Task
from leo.envs.sharding import SHARD_AXIS, is_sharded

_STEPS_PER_POOL_ENTRY = 128  # a little less than the length of a random policy's episode in Craftax
_BLOCKS_PER_BATCH = 16  # a GPU resets this fraction of the environments at a time
_MAX_SELECTED_SIZE = 1024  # an array with more elements for each environment is scattered


def reset_where(
    task: Task,
    mask: Bool[Array, " envs"],
    keys: PRNGKeyArray,
    states: Any,
    obs: PyTree,
    achieved: Bool[Array, "envs goals"],
) -> tuple[Any, PyTree, Bool[Array, "envs goals"]]:
    """`VectorEnv.reset_where` for a JAX environment."""

    def reset_shard(mask: Array, keys: PRNGKeyArray, old: PyTree) -> PyTree:
        # A CPU's cost is per state in a block, used or not. A GPU's is per block.
        block_size = 1 if backend.uses_cpu_kernels() else max(1, len(mask) // _BLOCKS_PER_BATCH)
        # Craftax generates one state three times as fast without `vmap` as in a batch of one.
        apply = jax.lax.map if block_size == 1 else lambda function, inputs: jax.vmap(function)(inputs)
        return update_where(
            mask, lambda indices: apply(lambda key: single.reset_and_observe(task, key), keys[indices]), old, block_size
        )

    spec = PartitionSpec(SHARD_AXIS)
    reset = jax.shard_map(reset_shard, in_specs=spec, out_specs=spec, check_vma=False) if is_sharded() else reset_shard
    return reset(mask, keys, (states, obs, achieved))


class ResetPool(NamedTuple):
    """Initial states generated in advance. A GPU generates a rollout's supply in about the time that it takes for one.

    Attributes:
        initial_states: A batch of results of `single.reset_and_observe`.
        used_count: How many of them have been assigned.
    """

    initial_states: PyTree
    used_count: Integer[Array, ""]

    @staticmethod
    def make(task: Task, step_count: int, key: PRNGKeyArray) -> ResetPool | None:
        """A pool for `step_count` environment steps, or None where generating states on demand is faster."""
        if backend.uses_cpu_kernels() or is_sharded():
            return None
        keys = jax.random.split(key, -(-step_count // _STEPS_PER_POOL_ENTRY))
        return ResetPool(jax.vmap(lambda key: single.reset_and_observe(task, key))(keys), jnp.zeros((), int))

    def assign(self, mask: Bool[Array, " envs"], old: PyTree) -> tuple["ResetPool", Bool[Array, " envs"], PyTree]:
        """Reset up to one block of the environments in `mask`, each to an unused state.

        Returns:
            The pool, the mask of environments that still need a reset, and `old` with the new states.
        """
        size, rank = len(self.initial_states[-1]), jnp.cumsum(mask) - 1
        block_size = min(size, -(-len(mask) // _BLOCKS_PER_BATCH))
        served = mask & (rank < jnp.minimum(block_size, size - self.used_count))
        is_target = served[None] & (rank[None] == jnp.arange(block_size)[:, None])
        targets = jnp.where(is_target.any(axis=1), is_target.argmax(axis=1), len(mask))

        def assign_array(current: Array, pool: Array) -> Array:
            if current[0].size > _MAX_SELECTED_SIZE:
                block = pool.at[self.used_count + jnp.arange(block_size)].get(mode="clip")
                return current.at[targets].set(block, mode="drop")
            # Unlike a scatter, a select fuses with the operations that read it.
            return jax.vmap(jnp.where)(served, pool.at[self.used_count + rank].get(mode="clip"), current)

        new = jax.tree.map(assign_array, old, self.initial_states)
        return ResetPool(self.initial_states, self.used_count + served.sum()), mask & ~served, new


def update_where(
    mask: Bool[Array, " batch"], compute: Callable[[Integer[Array, " block"]], PyTree], old: PyTree, block_size: int
) -> PyTree:
    """`old` with `compute(indices)` where `mask` is true, computed in as few blocks of `block_size` as possible."""
    size = len(mask)
    (indices,) = jnp.nonzero(mask, size=size + -size % block_size, fill_value=size)

    def update_block(block_index: Array, tree: PyTree) -> PyTree:
        block = jax.lax.dynamic_slice_in_dim(indices, block_index * block_size, block_size)
        new = compute(jnp.minimum(block, size - 1))
        return jax.tree.map(lambda x, y: x.at[block].set(y, mode="drop"), tree, new)

    return jax.lax.fori_loop(0, -(-mask.sum() // block_size), update_block, old)
