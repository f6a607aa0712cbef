"""Scalar operations with constant folding and common-subexpression elimination, and arrays that are read by them."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jaxtyping import Array

Scalar = Any  # a NumPy scalar, or a tracer of shape []
Index = tuple[Scalar, ...]

MAX_SCALARS = 12  # a larger array is not split into scalars
_MAX_DEFERRED_WRITES = 8  # each read compares its position with all of them
_FOLDED = {
    lax.add_p: np.add,
    lax.mul_p: np.multiply,
    lax.lt_p: np.less,
    lax.eq_p: np.equal,
    lax.max_p: np.maximum,
    lax.min_p: np.minimum,
}


class Write(NamedTuple):
    """Replaces the block at `position` of a `DeferredArray`."""

    position: Scalar
    block: np.ndarray  # of scalars


@dataclass(frozen=True, eq=False)
class DeferredArray:
    """An array, and the writes that have not been applied to it yet, oldest first.

    It is read and written in blocks: whole rows if they are short, and otherwise single elements.
    """

    base: Array | np.ndarray
    writes: tuple[Write, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.shape[1:] if math.prod(self.shape[1:]) <= MAX_SCALARS else ()


Value = np.ndarray | DeferredArray  # the NumPy array has dtype object, and holds a `Scalar` in each element


def is_constant(x: Scalar) -> bool:
    """Whether `x` is known while tracing."""
    return isinstance(x, np.generic)


def pack_scalars(scalars: list[Scalar], shape: tuple[int, ...]) -> np.ndarray:
    """`scalars`, in row-major order, as an array of objects."""
    return np.fromiter(scalars, object, len(scalars)).reshape(shape)


class ScalarBuilder:
    """Traces scalar operations, each distinct one once."""

    def __init__(self) -> None:
        self._cache: dict[tuple, tuple[tuple, Any]] = {}

    def apply(self, primitive: Primitive, *operands: Scalar, **params: Any) -> Scalar:
        """`primitive.bind(*operands, **params)` for an elementwise primitive."""
        first, last = operands[0], operands[-1]
        if primitive in _FOLDED and all(map(is_constant, operands)):
            return _FOLDED[primitive](*operands)
        if primitive is lax.convert_element_type_p and (is_constant(first) or first.dtype == params["new_dtype"]):
            return first.astype(params["new_dtype"]) if is_constant(first) else first
        if primitive is lax.select_n_p and (is_constant(first) or all(x is last for x in operands[1:])):
            return operands[1 + int(first)] if is_constant(first) else last
        if primitive is lax.and_p and first.dtype == bool and (is_constant(first) or is_constant(last)):
            constant, other = (first, last) if is_constant(first) else (last, first)
            return other if constant else constant
        return self._memoize((primitive, repr(params)), operands, lambda: primitive.bind(*operands, **params))

    def select(self, condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
        """`jnp.where` for scalars."""
        return self.apply(lax.select_n_p, condition, if_false, if_true)

    def clamp(self, index: Scalar, limit: int) -> Scalar:
        """`index`, clipped to [0, `limit`]."""
        return (
            self.apply(lax.min_p, self.apply(lax.max_p, index, np.int32(0)), np.int32(limit)) if limit else np.int32(0)
        )

    def read(self, array: Value, index: Index) -> Scalar:
        """One element. `index` must lie inside the array."""
        if isinstance(array, DeferredArray):
            if not array.writes and all(map(is_constant, index)):
                return self._memoize("read", (array.base, *index), lambda: array.base[index])
            position, offset = self._locate(array, index)
            return self.read(self._read_block(array, position), offset)
        first, *others = (i for i in list_indices(array.shape) if self._matches(i, index) is not np.False_)
        return functools.reduce(lambda x, i: self.select(self._matches(i, index), array[i], x), others, array[first])

    def write(self, array: Value, index: Index, value: Scalar) -> Value:
        """`array` with `value` at `index`, which must lie inside it."""
        if isinstance(array, DeferredArray):
            if len(array.writes) >= _MAX_DEFERRED_WRITES:
                array = DeferredArray(lax.optimization_barrier(self.to_array(array)))
            position, offset = self._locate(array, index)
            block = self.write(self._read_block(array, position), offset, value)
            kept = (write for write in array.writes if _get_identity(write.position) != _get_identity(position))
            return DeferredArray(array.base, (*kept, Write(position, self.to_scalars(block))))
        scalars = [self.select(self._matches(i, index), value, array[i]) for i in list_indices(array.shape)]
        return pack_scalars(scalars, array.shape)

    def select_arrays(self, condition: Scalar, if_true: DeferredArray, if_false: DeferredArray) -> DeferredArray:
        """One of two versions of the same base array."""
        pairs = zip(if_true.writes, if_false.writes, strict=False)
        shared = [write for write, _ in itertools.takewhile(lambda pair: pair[0] is pair[1], pairs)]
        others = (*if_true.writes[len(shared) :], *if_false.writes[len(shared) :])
        writes = [
            Write(
                position, self._select_blocks(condition, *(self._read_block(x, position) for x in (if_true, if_false)))
            )
            for position in {_get_identity(write.position): write.position for write in others}.values()
        ]
        return DeferredArray(if_true.base, (*shared, *writes))

    def to_scalars(self, array: Value) -> np.ndarray:
        """Every element of `array`."""
        if isinstance(array, np.ndarray):
            return array
        return pack_scalars([self.read(array, index) for index in list_indices(array.shape)], array.shape)

    def to_array(self, array: Value) -> Any:
        """`array` as an ordinary one."""
        if isinstance(array, np.ndarray):
            return jnp.stack(list(array.flat)).reshape(array.shape) if array.ndim else array[()]
        return self._memoize("apply", (array,), lambda: self._apply_writes(array)) if array.writes else array.base

    def _apply_writes(self, array: DeferredArray) -> Array:
        result, block_size = jnp.asarray(array.base), math.prod(array.block_shape)
        positions, offsets = jnp.divmod(jnp.arange(result.size, dtype=np.int32).reshape(array.shape), block_size)
        for position, block in array.writes:
            value = lax.broadcast(block.flat[0], array.shape)
            for offset in range(1, block_size):
                value = lax.select(offsets == offset, lax.broadcast(block.flat[offset], array.shape), value)
            result = lax.select(positions == position, value, result)
        return result

    def _locate(self, array: DeferredArray, index: Index) -> tuple[Scalar, Index]:
        """The position of an element's block, and its index in that block."""
        position, count = index[0], len(index) - len(array.block_shape)
        for i, size in zip(index[1:count], array.shape[1:count], strict=True):
            position = self.apply(lax.add_p, self.apply(lax.mul_p, position, np.int32(size)), i)
        return position, index[count:]

    def _read_block(self, array: DeferredArray, position: Scalar) -> np.ndarray:
        def gather() -> np.ndarray:
            blocks = self._memoize("blocks", (array.base,), lambda: array.base.reshape(-1, *array.block_shape))
            block = blocks[position, ...] if is_constant(position) else _index_in_bounds(blocks, position)
            return self.to_scalars(DeferredArray(block))

        matches = [self._matches((write.position,), (position,)) for write in array.writes]
        start = max((i for i, match in enumerate(matches) if match is np.True_), default=-1)
        block = array.writes[start].block if start >= 0 else self._memoize("gather", (array.base, position), gather)
        for match, write in zip(matches[start + 1 :], array.writes[start + 1 :], strict=True):
            block = self._select_blocks(match, write.block, block)
        return block

    def _select_blocks(self, condition: Scalar, if_true: np.ndarray, if_false: np.ndarray) -> np.ndarray:
        pairs = zip(if_true.flat, if_false.flat, strict=True)
        return pack_scalars([self.select(condition, *pair) for pair in pairs], if_true.shape)

    def _matches(self, first: Index, second: Index) -> Scalar:
        equal = (np.True_ if a is b else self.apply(lax.eq_p, a, b) for a, b in zip(first, second, strict=True))
        return functools.reduce(functools.partial(self.apply, lax.and_p), equal, np.True_)

    def _memoize(self, operation: Any, operands: tuple, compute: Callable[[], Any]) -> Any:
        key = operation, *map(_get_identity, operands)
        if key not in self._cache:
            self._cache[key] = operands, compute()  # holding the operands keeps their ids unique
        return self._cache[key][1]


def _index_in_bounds(array: Any, index: Scalar) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _get_identity(x: Any) -> Any:
    return (x.dtype, x.tobytes()) if is_constant(x) else id(x)


def list_indices(shape: tuple[int, ...]) -> list[Index]:
    """Every index of an array of `shape`, in row-major order."""
    return [tuple(map(np.int32, index)) for index in np.ndindex(shape)]
