"""Conversion between Gymnasium's spaces and the agent's observations and actions."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from leo.checks import UsageError
from leo.fields import OneHot

_MAX_BOUND = 1e30  # some environments write an infinite bound as the largest float32


def get_shapes(space: Any) -> PyTree:
    """The shapes and JAX dtypes of one element of the observation space `space`. An empty array is None."""
    return _map_space(
        space, None, lambda leaf, _: jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
    )


def convert_observation(space: Any, obs: PyTree) -> PyTree:
    """Convert `obs`, one element of `space` or a batch, to fields: `Discrete` and `MultiDiscrete` become `OneHot`."""

    def convert_leaf(leaf: Any, x: Any) -> Any:
        if (kind := _get_kind(leaf)) not in ("Discrete", "MultiDiscrete"):
            return x
        start = np.broadcast_to(leaf.start.astype(np.int32), np.shape(x))
        return OneHot(x - start, int(np.max(leaf.n if kind == "Discrete" else leaf.nvec)))

    return _map_space(space, obs, convert_leaf)


class Actions:
    """Maps the integers from 0 to a `Discrete` space, or vectors in [-1, 1] linearly to a bounded `Box`."""

    def __init__(self, space: Any) -> None:
        self.space, self.continuous = space, _get_kind(space) == "Box" and np.issubdtype(space.dtype, np.floating)
        if not (self.continuous or _get_kind(space) == "Discrete"):
            raise UsageError(f"The action space must be Discrete or a floating-point Box, but is {space}.")
        self.size = int(math.prod(space.shape) if self.continuous else space.n)
        if self.continuous:
            self._low, self._high = space.low.ravel(), space.high.ravel()
            if not (np.abs([self._low, self._high], dtype=float) < _MAX_BOUND).all():
                raise UsageError(
                    f"The action space {space} is unbounded, but the agent's actions in [-1, 1] are scaled to its "
                    "bounds. Remove any ClipAction wrapper, since actions are always within bounds, or declare bounds "
                    "with gymnasium.wrappers.TransformAction(env, lambda action: action, Box(low, high, shape))."
                )
            self._half_range = (self._high - self._low) / 2

    def to_gymnasium(self, actions: np.ndarray) -> np.ndarray:
        """Convert a batch of the agent's actions to elements of the space."""
        if self.continuous:
            scaled = (self._low + (actions + 1) * self._half_range).astype(self.space.dtype)
            # Unlike clip, these also replace NaN, so that the run reports a diverged network and not the simulator.
            return np.fmin(np.fmax(scaled, self._low), self._high).reshape(-1, *self.space.shape)
        if actions.dtype.kind not in "biu" or actions.min() < 0 or actions.max() >= self.size:
            raise UsageError(f"Actions must be integers from 0 to {self.size - 1}, but are {actions}.")
        return (actions + self.space.start).astype(self.space.dtype, copy=False)

    def from_gymnasium(self, actions: np.ndarray) -> np.ndarray:
        """Convert a batch of elements of the space to the agent's actions."""
        if not self.continuous:
            return actions - self.space.start
        half_range = np.where(self._half_range > 0, self._half_range, 1)
        return (actions.reshape(len(actions), -1) - self._low) / half_range - 1


def _map_space(space: Any, obs: PyTree, function: Callable[[Any, Any], Any]) -> PyTree:
    """Apply `function(leaf_space, leaf_obs)` to each non-empty array space in `space`. `obs` may be None."""
    kind = _get_kind(space)
    if kind == "Dict":
        return {name: _map_space(part, obs and obs[name], function) for name, part in space.items()}
    if kind == "Tuple":
        return tuple(_map_space(part, obs and obs[i], function) for i, part in enumerate(space))
    if kind is None:
        raise UsageError(
            f"The observation space has a {type(space).__name__}, which is not an array. "
            "Drop it with gymnasium.wrappers.FilterObservation."
        )
    return function(space, obs) if math.prod(space.shape) else None


def _get_kind(space: Any) -> str | None:
    from gymnasium import spaces

    kinds = ("Dict", "Tuple", "Discrete", "MultiDiscrete", "MultiBinary", "Box")
    return next((kind for kind in kinds if isinstance(space, getattr(spaces, kind))), None)
