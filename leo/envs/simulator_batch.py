"""The host side of a Gymnasium task: batches of `gymnasium.Env` instances, whose results are copied into arrays."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Integer, PyTree

from leo.checks import UsageError
from leo.simulators import LocalPool, ProcessPool, Simulator


class SimulatorBatch:
    """Simulators, and the latest result of each. Call its methods through `run_on_simulator_thread`.

    Attributes:
        arrays: The leaves of the `shapes` that it was created with, each with a leading axis of `size`.
    """

    def __init__(self, size: int, shapes: tuple, processes: bool) -> None:
        """`shapes` has the structure of a `Simulator`'s result."""
        self.size, self._pool = size, ProcessPool() if processes else LocalPool()
        leaves = jax.tree.leaves_with_path(shapes)
        self.arrays = [np.zeros((size, *shape.shape), shape.dtype) for _, shape in leaves]
        self._paths = [[getattr(entry, "key", getattr(entry, "idx", None)) for entry in path] for path, _ in leaves]

    def open(self, make_simulator: Callable[[], Simulator]) -> None:
        """Create the simulators."""
        self._pool.open(make_simulator, self.size)

    def reset(self, mask: Bool[np.ndarray, " size"], seeds: Integer[np.ndarray, " size"]) -> None:
        """Reset the simulators where `mask` is true."""
        self._call("reset", mask, seeds.tolist())

    def step(self, actions: np.ndarray) -> None:
        """Step the simulators whose episode has not ended. The others repeat their last result, with reward 0."""
        reward, terminated, truncated = self.arrays[-3:]
        reward.fill(0)
        self._call("step", ~(terminated | truncated), actions)

    def render(self) -> np.ndarray:
        """The image of the first simulator."""
        return self._pool.call("render", [0], [None])[0]

    def close(self) -> None:
        """Close every simulator."""
        self._pool.close()

    def _call(self, method: str, mask: np.ndarray, arguments: Sequence[Any] | np.ndarray) -> None:
        if not len(indices := mask.nonzero()[0]):
            return
        results = self._pool.call(method, indices.tolist(), arguments)
        for array, path in zip(self.arrays, self._paths, strict=True):
            values = results
            for key in path:
                values = [value[key] for value in values]
            array[indices] = _stack_exactly(values, array, path)


def get_goal_input_shapes(goal_input: Any, name: str = "get_state's result") -> PyTree:
    """The shapes and JAX dtypes of what `get_state` returned: a dict of arrays, possibly nested, or one array."""
    if isinstance(goal_input, Mapping):
        return {key: get_goal_input_shapes(value, f"{name}[{key!r}]") for key, value in goal_input.items()}
    with contextlib.suppress(ValueError):  # a ragged sequence
        if (array := np.asarray(goal_input)).dtype.kind in "biuf" and array.size:
            return jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype))
    raise UsageError(f"{name} must be a number, a non-empty numeric array or a dict of them, but is {goal_input!r}.")


def iterate_wrappers(env: Any) -> Iterator[Any]:
    """The wrappers around `env.unwrapped`, outermost first."""
    import gymnasium

    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def _stack_exactly(values: list[Any], target: np.ndarray, path: list[Any]) -> np.ndarray:
    """Stack `values`, which must have the shape of a row of `target`, and fit its dtype up to float rounding."""
    try:
        stacked = np.array(values)
    except ValueError:
        raise UsageError(f"{_describe_path(path)} must always have shape {list(target.shape[1:])}.") from None
    if stacked.shape[1:] != target.shape[1:]:
        if stacked.size != len(values) * target[0].size or target[0].size != 1:  # one number may come as an array
            raise UsageError(
                f"{_describe_path(path)} has shape {list(stacked.shape[1:])}, but expected {list(target.shape[1:])}."
            )
        stacked = stacked.reshape(-1, *target.shape[1:])
    if target.dtype.kind != "f" and stacked.dtype != target.dtype:
        changed = stacked.astype(target.dtype) != stacked
        if changed.any():
            raise UsageError(
                f"{_describe_path(path)} has the value {stacked[changed][0]}, which its JAX dtype {target.dtype} "
                "cannot represent. Return it as a float from the first reset on, or set JAX_ENABLE_X64=1 for integers."
            )
    return stacked


def _describe_path(path: list[Any]) -> str:
    return ("The observation", "get_state's result", "The reward")[path[0]] + "".join(f"[{key!r}]" for key in path[1:])
