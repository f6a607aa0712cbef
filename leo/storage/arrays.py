"""Pytrees as flat dicts of arrays keyed by path, the form in which they are passed to `jit` and stored."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from leo.checks import UsageError

Arrays = dict[str, Any]


def flatten_with_paths(tree: PyTree) -> Arrays:
    """The arrays and `ShapeDtypeStruct`s of `tree`, keyed by their dotted paths."""
    return {_format_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree) if _is_array(leaf)}


def unflatten_from_paths(template: PyTree, arrays: Mapping[str, Any]) -> PyTree:
    """`template` with its arrays replaced by `arrays`, which is keyed by path. Other leaves are kept."""
    return jax.tree.map_with_path(lambda path, leaf: arrays[_format_path(path)] if _is_array(leaf) else leaf, template)


def describe(arrays: Mapping[str, Any]) -> dict[str, str]:
    """Each array's dtype and shape as a string, such as `float32[4, 2]`."""
    return {name: f"{x.dtype}{list(x.shape)}" for name, x in arrays.items()}


def require_same(stored: Mapping[str, str], expected: Mapping[str, str], where: object) -> None:
    """Raise `UsageError` if the descriptions `stored`, which came from `where`, differ from `expected`."""
    for name in sorted({*stored, *expected}):
        if stored.get(name) != expected.get(name):
            raise UsageError(
                f"{where} does not fit this agent and task: its {name} is {stored.get(name, 'missing')}, "
                f"but should be {expected.get(name, 'absent')}."
            )


def _format_path(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_array(leaf: object) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
