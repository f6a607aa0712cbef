"""Exports a policy as StableHLO, which runs with JAX alone."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Integer, PyTree, UInt32

from leo.agents import Policy
from leo.checks import UsageError, import_extra
from leo.envs import Task
from leo.fields import is_sparse
from leo.nets import Memory
from leo.nets.memory import HiddenState
from leo.storage.files import write_atomically

_PLATFORMS = ("cpu", "cuda")


def export_policy(task: Task, policy: Policy, memory: Memory, path: Path) -> None:
    """Write the function `(obs, goal, hidden_state, seed) -> (action, hidden_state)`, for any batch size.

    Args:
        task: Defines `obs`: a flat dict of arrays, in which a `OneHot` or `MultiHot` is its `index` array.
        policy: Its parameters are embedded as constants.
        memory: Defines `hidden_state`, which is an empty dict without recurrent cells.
        path: The file to write. The goal names and input shapes are written to `path` + `.json`.
    """
    import_extra("flatbuffers", "export")
    if path.is_dir():
        raise UsageError(f"{path} is a directory. Pass the name of the file to write.")
    treedef = jax.tree.structure(task.example_obs)
    examples = {
        jax.tree_util.keystr(key_path, simple=True, separator="."): field.index if is_sparse(field) else field
        for key_path, field in jax.tree.leaves_with_path({"observation": task.example_obs}, is_leaf=is_sparse)
    }
    initial_hidden_state = {name: x[0] for name, x in memory.init(1).items()}

    def act_once(obs: dict[str, Array], goal: Array, hidden_state: HiddenState, key: Array) -> PyTree:
        inputs = jax.tree.unflatten(treedef, [obs[name] for name in examples]), goal, hidden_state
        batched_obs, goal, hidden_state = jax.tree.map(lambda x: x[None], inputs)
        recurrent_obs = memory.attach(batched_obs, hidden_state)
        return jax.tree.map(lambda x: x[0], (policy(recurrent_obs, goal, key), memory.step(recurrent_obs)))

    def act(
        obs: dict[str, Array], goal: Integer[Array, " batch"], hidden_state: HiddenState, seed: UInt32[Array, ""]
    ) -> tuple[Array, HiddenState]:
        # Networks may call len() on a batch, which fails for a symbolic size. Under vmap they see a batch of size 1.
        return jax.vmap(act_once)(obs, goal, hidden_state, jax.random.split(jax.random.key(seed), goal.shape[0]))

    (batch_size,) = jax.export.symbolic_shape("batch")
    arguments = examples, jnp.zeros((), jnp.int32), initial_hidden_state
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch_size, *x.shape), x.dtype), arguments)
    exported = jax.export.export(jax.jit(act), platforms=_PLATFORMS)(*shapes, jax.ShapeDtypeStruct((), jnp.uint32))
    metadata = {
        "goals": task.goals.names,
        "obs": _describe_arrays(examples),
        "hidden_state": _describe_arrays(initial_hidden_state),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, bytes(exported.serialize()))
    write_atomically(path.with_name(path.name + ".json"), json.dumps(metadata, indent=1).encode())


def _describe_arrays(arrays: dict[str, Array]) -> dict[str, dict[str, Any]]:
    return {name: {"shape": x.shape, "dtype": str(x.dtype)} for name, x in arrays.items()}
