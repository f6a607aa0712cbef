"""Passes modules that share parameters through `jit` without duplicating the computation on them."""

from typing import Any

import equinox as eqx
import jax


class DeduplicatedPyTree[*Parts](eqx.Module):
    """Stores each distinct leaf of `parts` once.

    `jit` treats an array that is passed twice as two arrays. XLA could then not merge the forward pass of a policy
    with the identical one of its `LoopEscape`.
    """

    leaves: list[Any]
    leaf_indices: tuple[int, ...] = eqx.field(static=True)
    treedef: Any = eqx.field(static=True)

    def __init__(self, *parts: *Parts) -> None:
        leaves, self.treedef = jax.tree.flatten(parts)
        distinct = {id(leaf): leaf for leaf in leaves}
        index_by_id = {leaf_id: index for index, leaf_id in enumerate(distinct)}
        self.leaves, self.leaf_indices = list(distinct.values()), tuple(index_by_id[id(leaf)] for leaf in leaves)

    @property
    def parts(self) -> tuple[*Parts]:
        """The original `parts`."""
        return jax.tree.unflatten(self.treedef, [self.leaves[index] for index in self.leaf_indices])
