"""The fields of an observation: real arrays, and binary arrays that are stored as the indices of their ones."""

import math
from typing import Any, TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer, PyTree

from leo.checks import UsageError, typed


class OneHot(eqx.Module):
    """Categories. Equivalent to `one_hot(index, size)`, where an index of -1 gives all zeros.

    Categories that are `ordered`, such as counts, can be encoded as a thermometer code: see `OrderedTrunk`.
    """

    index: Integer[Array, "..."]
    size: int = eqx.field(static=True)
    ordered: bool = eqx.field(default=False, static=True)

    def dense(self) -> Float[Array, "... size"]:
        """The equivalent dense array."""
        return jax.nn.one_hot(self.index, self.size)


class MultiHot(eqx.Module):
    """An array of `shape` with few ones. `index` lists their distinct row-major positions, padded with -1."""

    index: Integer[Array, "... ones"]
    shape: tuple[int, ...] = eqx.field(static=True)

    def dense(self) -> Float[Array, "..."]:
        """The equivalent dense array."""
        index = self.index.reshape(-1, self.index.shape[-1]).astype(int)
        rows = jnp.arange(len(index))[:, None]
        flat = jnp.zeros((len(index), math.prod(self.shape))).at[rows, index].set(1, wrap_negative_indices=False)
        return flat.reshape(self.index.shape[:-1] + self.shape)


Field = Array | OneHot | MultiHot


class RecurrentObs(eqx.Module):
    """A batch of observations for a recurrent agent, each with the hidden state from before it was observed.

    Attributes:
        obs: The observations.
        memory: The hidden state of each recurrent trunk, by its name.
        follows: For training on sequences: whether a sample is the successor of the previous sample in the batch.
        length: The number of samples in a sequence.
    """

    obs: PyTree
    memory: dict[str, Float[Array, "*batch units"]]
    follows: Bool[Array, "*batch"] | None = None
    length: int = eqx.field(default=1, static=True)


def strip_hidden_state(tree: PyTree) -> PyTree:
    """`tree` with each `RecurrentObs` replaced by its plain observations."""
    return jax.tree.map(
        lambda x: x.obs if isinstance(x, RecurrentObs) else x, tree, is_leaf=lambda x: isinstance(x, RecurrentObs)
    )


def get_fields(tree: PyTree) -> list[Field]:
    """The fields of an observation, in the order of its pytree."""
    return jax.tree.leaves(strip_hidden_state(tree), is_leaf=is_sparse)


def to_dense(field: Field) -> Array:
    """The field as a floating-point array."""
    return field.dense() if is_sparse(field) else jnp.asarray(field, float)


def get_sample_shape(field: Field) -> tuple[int, ...]:
    """The dense shape of one sample of a batched field."""
    if isinstance(field, OneHot):
        return (*field.index.shape[1:], field.size)
    return field.shape if isinstance(field, MultiHot) else field.shape[1:]


def is_sparse(field: Field) -> TypeGuard[OneHot | MultiHot]:
    """Whether the field is stored as indices."""
    return isinstance(field, OneHot | MultiHot)


def as_batch(example: PyTree) -> PyTree:
    """A batch of one sample of zeros, shaped like `example`, whose leaves may be arrays or only shapes."""
    return jax.tree.map(lambda x: jnp.zeros((1, *x.shape), x.dtype), jax.eval_shape(lambda x: x, example))


@typed
def to_vector(obs: PyTree) -> Float[Array, " features"]:
    """One observation as one dense vector."""
    return jnp.concatenate([to_dense(field).ravel() for field in get_fields(obs)])


@typed
def describe_structure(obs: PyTree) -> dict[str, str]:
    """The kind and shape of each field of one observation, by its name. Dtypes do not matter to a network."""

    def describe_field(field: Field) -> str:
        if isinstance(field, OneHot):
            return f"OneHot of size {field.size} and shape {list(np.shape(field.index))}"
        if isinstance(field, MultiHot):
            return f"MultiHot of shape {[*np.shape(field.index)[:-1], *field.shape]}"
        return f"an array of shape {list(np.shape(field))}"

    return {name: describe_field(field) for name, field in _get_named_fields(obs).items()}


@typed
def require_valid(obs: PyTree) -> None:
    """Raise `UsageError` if one observation or a batch has a non-finite value, or an index that is out of range."""
    for name, field in _get_named_fields(obs).items():
        if not is_sparse(field):
            if not np.isfinite(np.asarray(field, float)).all():
                raise UsageError(f"{name} is not always finite.")
        elif _is_invalid(index := np.asarray(field.index), _get_size(field)).any():
            raise UsageError(
                f"{name}, a {type(field).__name__} of size {_get_size(field)}, has indices from {index.min()} to "
                f"{index.max()}. They must be integers from -1 to {_get_size(field) - 1}."
            )


def count_invalid_indices(obs: PyTree) -> Integer[Array, ""]:
    """Count the `OneHot` and `MultiHot` indices in `obs` that are out of range. This can be jitted."""
    counts = [_is_invalid(field.index, _get_size(field)).sum() for field in get_fields(obs) if is_sparse(field)]
    return jnp.asarray(sum(counts), jnp.int32)


def describe_index_ranges(obs: PyTree) -> str:
    """The error message for a positive `count_invalid_indices`, with the valid range of each field of `obs`."""
    ranges = [
        f"{name} from -1 to {_get_size(field) - 1}"
        for name, field in _get_named_fields(obs).items()
        if is_sparse(field)
    ]
    return f"An observation has a OneHot or MultiHot index that is out of range. Expected {', '.join(ranges)}."


def compute_index_extremes(obs: PyTree) -> PyTree:
    """Reduce `obs` to the minimum and maximum index of each sparse field, for `require_valid`. This can be jitted."""

    def reduce_field(field: Field) -> Field | None:
        if not is_sparse(field) or not field.index.size:
            return None
        return jax.tree.map(lambda index: jnp.stack([index.min(), index.max()]), field)

    return jax.tree.map(reduce_field, obs, is_leaf=is_sparse)


def _is_invalid(index: Any, size: int) -> Any:
    index = index.astype(float if index.dtype.kind == "f" else int)  # a narrow dtype cannot represent -1 or `size`
    return (index < -1) | (index >= size) | (index != index.round())


def _get_size(field: OneHot | MultiHot) -> int:
    return field.size if isinstance(field, OneHot) else math.prod(field.shape)


def _get_named_fields(obs: PyTree) -> dict[str, Field]:
    leaves = jax.tree.leaves_with_path({"observation": obs}, is_leaf=is_sparse)
    return {jax.tree_util.keystr(path, simple=True, separator="."): field for path, field in leaves}
