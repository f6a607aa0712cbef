"""Logged transitions, and their arrays by name."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from leo.goals import Outcome

_BLOCK_BYTES = 2**26  # loaded at a time, so that data on disk need not fit in memory


@dataclass(frozen=True, eq=False)
class Transitions:
    """Arrays with a leading axis of steps, in time order. They may be memory-mapped, and larger than memory.

    A step whose `next_obs` is not the following `obs` counts as truncated, so episode boundaries need no flag.

    Attributes:
        obs: Observations with the task's fields; other fields are dropped. A `OneHot` may be given as its indices. For
            a task from Gymnasium, observations and actions are in Gymnasium's format.
        action: The action taken.
        next_obs: The observation of the next state.
        terminated: Whether the next state is terminal.
        truncated: Whether a time limit ended the episode there.
        next_state: The fields of the next state that the goals read, if `next_obs` does not contain them.
        outcome: Precomputed outcomes, which replace the goals' predicates. A recording has them.
        goals: The names of the goals in `outcome`.
        reward: The environment's own reward. Only the goal `task_reward` reads it.
        next_obs_missing: The terminal steps whose next state was not logged. They achieve no goal.
    """

    obs: PyTree
    action: Any
    next_obs: PyTree
    terminated: Any
    truncated: Any
    next_state: PyTree = None
    outcome: Outcome | None = None
    goals: tuple[str, ...] = ()
    reward: Any = None
    next_obs_missing: Any = None

    def __len__(self) -> int:
        return len(self.action)

    @property
    def arrays(self) -> dict[str, PyTree]:
        """The attributes that have a row for each step, by name."""
        return {name: part for name, part in vars(self).items() if name != "goals" and part is not None}

    def rows(self, index: np.ndarray | slice) -> Transitions:
        """The steps at `index`, loaded into memory."""
        return replace(self, **jax.tree.map(lambda x: np.asarray(x[index]), self.arrays))

    def iterate_blocks(self) -> Iterator[tuple[int, Transitions]]:
        """Consecutive blocks of steps that fit in memory, each with the index of its first step."""
        block_size = max(1, _BLOCK_BYTES // sum(x[:1].nbytes for x in jax.tree.leaves(self.arrays)))
        for start in range(0, len(self), block_size):
            yield start, self.rows(slice(start, start + block_size))

    def checksum(self) -> int:
        """A CRC-32 of every array's name, dtype and values."""
        crcs = {name: zlib.crc32(f"{name} {x.dtype}".encode()) for name, x in flatten_fields(self.arrays).items()}
        for _, block in self.iterate_blocks():
            crcs = {name: zlib.crc32(x.tobytes(), crcs[name]) for name, x in flatten_fields(block.arrays).items()}
        return zlib.crc32(str(sorted(crcs.values())).encode())

    def sampled_checksum(self) -> int:
        """The checksum that runs of format versions 1 and 2 stored. It reads only 1,000 rows."""
        rows = replace(self, reward=None).rows(np.linspace(0, len(self) - 1, 1000).astype(int))
        return zlib.crc32(b"".join(x.astype(float).tobytes() for x in jax.tree.leaves(rows.arrays)), len(self))


def get_field_name(path: tuple) -> str:
    """The dotted name of a leaf. A `OneHot` or `MultiHot` and an array of its indices have the same name."""
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".index")


def flatten_fields(tree: PyTree) -> dict[str, Any]:
    """The leaves of `tree` by `get_field_name`."""
    return {get_field_name(path): x for path, x in jax.tree.leaves_with_path(tree)}
