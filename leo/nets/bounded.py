"""Network outputs for binary goals, real-reward goals, and sets that mix both kinds."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from leo.losses.bounded import BoundedMask, is_mixed, where_bounded
from leo.nets.head import get_head_init
from leo.nets.network import Goals

INITIAL_VALUE = 0.02
Bounded = bool | tuple[bool, ...]  # a tuple, with an entry for each goal, only for a mixed set


def simplify_bounded(bounded: bool | Sequence[bool]) -> Bounded:
    """Reduce a mask over goals to one bool if all of its entries are equal."""
    if isinstance(bounded, bool):
        return bounded
    return bool(bounded[0]) if len(set(bounded)) == 1 else tuple(map(bool, bounded))


def select_bounded(bounded: Bounded, goal: Goals) -> bool | Bool[Array, "batch 1"]:
    """Whether each sample's `goal` is binary."""
    return bounded if isinstance(bounded, bool) else jnp.asarray(bounded)[goal][:, None]


def get_output_init(initial_value: float | None, bounded: Bounded) -> tuple[float, float, Float[Array, ""] | None]:
    """The gain and bias of a value layer, and for a mixed set the offset that real-reward goals add to that bias."""
    gain, bias = get_head_init(initial_value, bounded is not False)
    offset = get_head_init(initial_value, False)[1] - bias
    return gain, bias, jnp.array(offset, float) if is_mixed(bounded) else None


def add_real_offset(out: Array, offset: Float[Array, ""] | None, bounded: BoundedMask) -> Array:
    """Add the `offset` of `get_output_init` to the outputs of real-reward goals."""
    return out if offset is None else where_bounded(bounded, out, out + offset)
