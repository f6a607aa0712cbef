"""The mesh axis over which one run's environments and minibatches are split."""

import jax
from jax.sharding import PartitionSpec
from jaxtyping import PyTree

SHARD_AXIS = "shard"


def shard_batch(tree: PyTree) -> PyTree:
    """Split the leading axis of each array in `tree` over the run's shards, if there are several."""
    return jax.lax.with_sharding_constraint(tree, PartitionSpec(SHARD_AXIS)) if is_sharded() else tree


def is_sharded() -> bool:
    """Whether the current mesh has more than one shard."""
    return jax.sharding.get_abstract_mesh().shape.get(SHARD_AXIS, 1) > 1
