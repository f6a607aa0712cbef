"""The compiled part of a run: creating each seed's state, and advancing it by a chunk of updates."""

import contextlib
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from leo import backend, envs
from leo.agents import Agent, Metrics, Source
from leo.agents.sources.rollout import ActorState
from leo.agents.sources.source import init_source, step_source
from leo.checks import UsageError
from leo.data import Recording
from leo.envs.sharding import SHARD_AXIS
from leo.fields import count_invalid_indices, describe_index_ranges
from leo.goals import GoalRecord
from leo.nets import product_dtype
from leo.settings import Recipe, Settings, make_rollout
from leo.storage.arrays import Arrays, describe, flatten_with_paths, require_same, unflatten_from_paths

# One seed's arrays: `agent`, each entry of the source's state, and `metric_sums` since the last log point. There are
# no PRNG keys, because they are derived from the seed and the update index.
State = dict[str, Arrays]

# The target duration of one compiled call, which is the latency of signals and of the progress bar. On a CPU each call
# maps its temporary memory again, at up to 1 s per GB, so a program that needs much of it gets longer calls.
_MIN_CHUNK_SECONDS, _MAX_CHUNK_SECONDS, _CHUNK_SECONDS_PER_BYTE = 1.5, 4.0, 2e-8


class _LoweredChunk(NamedTuple):
    shapes: State
    lowered: jax.stages.Lowered
    donates_state: bool


class Program:
    """A recipe on a task, traced but not yet compiled. Raises `UsageError` for settings that cannot work.

    Each seed gets its own group of `shards` devices while there are enough, and seeds on different groups run
    concurrently. Seeds are not vmapped, because each would then wait for the resets of all the others.

    Args:
        recipe: Builds the agent, and wraps `base_source`.
        task: The environment and its goals.
        settings: The run's settings.
        base_source: Where transitions come from. By default, the rollout that `settings` describe.

    Attributes:
        seeds: The run's seeds.
        shapes: Each seed's `State`, as shapes and shardings.
    """

    def __init__(self, recipe: Recipe, task: envs.Task, settings: Settings, base_source: Source | None = None) -> None:
        self.seeds = range(settings.seed, settings.seed + settings.seeds)
        self._recipe, self._task, self._settings = recipe, task, settings
        self.base_source = base_source or make_rollout(task, settings)
        self._source = recipe.source(self.base_source, settings)
        self._template = eqx.filter_eval_shape(self._create_modules, jax.random.key(0))
        self._meshes = _make_meshes(settings)
        self._check_memory(self._get_shapes(self._meshes[0]))  # before tracing, which fails on huge shapes
        self._update = jax.jit(self._run_update)
        self._chunks = {mesh: self._lower_chunk(mesh) for mesh in self._meshes}
        self._seed_mesh = {seed: self._meshes[i % len(self._meshes)] for i, seed in enumerate(self.seeds)}
        self.shapes = {seed: self._chunks[mesh].shapes for seed, mesh in self._seed_mesh.items()}
        self._compiled: dict[Mesh, Any] = {}

    def compile[Result](self, concurrent_fn: Callable[[], Result]) -> Result:
        """Compile while `concurrent_fn` runs, and return its result. Raises `UsageError` if memory is insufficient."""
        pool, options = ThreadPoolExecutor(), backend.get_compiler_options()
        futures = {mesh: pool.submit(chunk.lowered.compile, options) for mesh, chunk in self._chunks.items()}
        pool.shutdown(wait=False)  # so that an error or Ctrl-C does not wait for the compiler
        result = concurrent_fn()
        self._compiled = {mesh: future.result() for mesh, future in futures.items()}
        chunk = self._chunks[self._meshes[0]]
        self._check_memory(chunk.shapes, self.temporary_bytes, state_copies=1 if chunk.donates_state else 2)
        return result

    @functools.cached_property
    def temporary_bytes(self) -> int:
        """The memory that XLA needs on each device in addition to the states."""
        return self._compiled[self._meshes[0]].memory_analysis().temp_size_in_bytes

    def chunk_updates(self, seconds_per_update: float) -> int:
        """How many updates to run in one call of `advance`."""
        mapping_seconds = _CHUNK_SECONDS_PER_BYTE * self.temporary_bytes if backend.is_cpu() else 0
        return math.ceil(min(max(_MIN_CHUNK_SECONDS, mapping_seconds), _MAX_CHUNK_SECONDS) / seconds_per_update)

    def start(self) -> dict[int, State]:
        """Each seed's state before its first update."""

        def create_state(seed: Array) -> State:
            metric_sums = {name: jnp.zeros(()) for name in self.shapes[self.seeds[0]]["metric_sums"]}
            return _flatten_modules(self._create_modules(_derive_keys(seed)[0])) | {"metric_sums": metric_sums}

        creators = {
            mesh: jax.jit(create_state, out_shardings=_get_shardings(chunk.shapes))
            for mesh, chunk in self._chunks.items()
        }
        return {seed: creators[mesh](np.int32(seed)) for seed, mesh in self._seed_mesh.items()}

    def advance(self, states: dict[int, State], start: int, stop: int, reset_metrics: bool) -> dict[int, State]:
        """Run the updates from `start` up to `stop`, and return the new states.

        `states` is donated, unless the program calls back into Python. A simulator or a file write can then raise,
        and `states` remains valid so that it can be saved.
        """
        arguments = np.int32(start), np.int32(stop), np.bool_(reset_metrics)
        with self._task.vector_env.propagate_errors():
            results = {
                seed: self._compiled[self._seed_mesh[seed]](state, np.int32(seed), *arguments)
                for seed, state in states.items()
            }
            jax.block_until_ready(results)
            if isinstance(self.base_source, Recording):
                self.base_source.raise_if_failed()
            if any(has_invalid_index for _, has_invalid_index in results.values()):
                raise UsageError(describe_index_ranges(self._task.example_obs))
        return {seed: state for seed, (state, _) in results.items()}

    def close(self, states: dict[int, State]) -> None:
        """Close the simulators of `states`."""
        for name, template in self._template.items():
            if isinstance(template, ActorState):
                for state in states.values():
                    self._task.vector_env.close(unflatten_from_paths(template, state[name]).state)

    def agent(self, state: State) -> Agent:
        """The agent in `state`, on one of this process's devices."""
        return unflatten_from_paths(self._template["agent"], _get_local_replica(state["agent"]))

    def get_goal_record(self, state: State) -> GoalRecord:
        """The goal statistics in `state`."""
        return unflatten_from_paths(self._template["record"], _get_local_replica(state["record"]))

    @staticmethod
    def get_metric_sums(state: State) -> dict[str, float]:
        """The sums of the agent's metrics since the last log point."""
        return {name: float(x) for name, x in _get_local_replica(state["metric_sums"]).items()}

    def _create_modules(self, key: PRNGKeyArray) -> dict[str, Any]:
        agent = self._recipe.build(self._task, self._settings, key)
        return {"agent": agent, **init_source(self._source, agent)}

    def _run_update(self, state: State, seed: Array, index: Array) -> tuple[State, Metrics, Bool[Array, ""]]:
        """One update. Also returns whether an observation of a custom environment had an index out of range."""
        source_state = {name: unflatten_from_paths(template, state[name]) for name, template in self._template.items()}
        agent, progress = source_state.pop("agent"), index.astype(float) / self._settings.updates
        source_key, learn_key = jax.random.split(jax.random.fold_in(_derive_keys(seed)[1], index))
        with product_dtype(self._settings.dtype):
            source_state, stream = step_source(self._source, agent, source_state, progress, source_key)
            agent, metrics = agent.learn(stream, progress, learn_key)
        require_same(describe(flatten_with_paths(agent)), describe(state["agent"]), "What learn returned")
        is_custom_env = self._settings.env not in envs.NAMES
        has_invalid_index = count_invalid_indices((stream.obs, stream.next_obs) if is_custom_env else ()) > 0
        metrics = {name: jnp.mean(x, dtype=float) for name, x in metrics.items()}
        return _flatten_modules({"agent": agent, **source_state}), metrics, has_invalid_index

    def _get_shapes(self, mesh: Mesh) -> State:
        return {
            name: _add_sharding(flatten_with_paths(module), mesh, is_sharded=isinstance(module, ActorState))
            for name, module in self._template.items()
        }

    def _lower_chunk(self, mesh: Mesh) -> _LoweredChunk:
        def run_chunk(state: State, seed: Array, start: Array, stop: Array, reset_metrics: Array) -> tuple:
            def run_update(index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
                state, any_invalid = carry
                modules, metrics, invalid = self._update({name: state[name] for name in self._template}, seed, index)
                metric_sums = jax.tree.map(jnp.add, state["metric_sums"], metrics)
                return modules | {"metric_sums": metric_sums}, any_invalid | invalid

            metric_sums = {name: jnp.where(reset_metrics, 0, x) for name, x in state["metric_sums"].items()}
            return jax.lax.fori_loop(start, stop, run_update, (state | {"metric_sums": metric_sums}, jnp.array(False)))

        shapes = self._get_shapes(mesh)
        integer, flag = (_add_sharding(np.zeros((), dtype), mesh) for dtype in (np.int32, bool))
        # Under a mesh JAX traces the environment again, so a single device runs without one.
        with jax.set_mesh(mesh) if mesh.size > 1 else contextlib.nullcontext():
            update = self._update.trace(shapes, integer, integer)
            shapes |= {"metric_sums": _add_sharding(update.out_info[1], mesh)}
            donates_state = not (self._task.vector_env.can_fail or update.jaxpr.effects)
            jitted = jax.jit(
                run_chunk, donate_argnums=0 if donates_state else (), out_shardings=_get_shardings((shapes, flag))
            )
            return _LoweredChunk(shapes, jitted.lower(shapes, integer, integer, integer, flag), donates_state)

    def _check_memory(self, shapes: State, temporary_bytes: int = 0, state_copies: int = 1) -> None:
        device = self._meshes[0].local_devices[0]
        limit = (device.memory_stats() or {}).get("bytes_limit", psutil.virtual_memory().total)
        copies = state_copies * math.ceil(len(self.seeds) / len(self._meshes))
        sizes = {
            name: copies * sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays.values())
            for name, arrays in shapes.items()
        }
        required = {
            "agents (lower width or seeds, or select fewer goals)": sizes.pop("agent"),
            "environments (lower num_envs or seeds)": sizes.pop("actors", 0),
            "replay and other source state (lower replay_size, rare_replay_size or seeds)": sum(sizes.values()),
            "an update (lower num_envs, rollout_length or minibatch_size)": temporary_bytes,
        }
        if sum(required.values()) > limit:
            usage = "; ".join(f"{size / 1e9:,.1f} GB for {use}" for use, size in required.items() if size >= 5e7)
            raise UsageError(f"This run does not fit the device's {limit / 1e9:,.1f} GB. It needs {usage}.")


def _derive_keys(seed: Array) -> PRNGKeyArray:
    """The key for initialisation, and the key that each update index is folded into."""
    return jax.random.split(jax.random.key(seed))


def _flatten_modules(modules: dict[str, Any]) -> State:
    return {name: flatten_with_paths(module) for name, module in modules.items()}


def _get_local_replica(arrays: Arrays) -> Arrays:
    return {name: x.addressable_data(0) for name, x in arrays.items()}


def _add_sharding(tree: PyTree, mesh: Mesh, is_sharded: bool = False) -> PyTree:
    """The shapes of `tree`, replicated over `mesh` or sharded along their leading axis."""
    spec = PartitionSpec(SHARD_AXIS) if is_sharded else PartitionSpec()
    sharding = NamedSharding(mesh, spec) if mesh.size > 1 else make_single_device_sharding(mesh.devices[0])
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def _get_shardings(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.sharding, shapes)


def _make_meshes(settings: Settings) -> list[Mesh]:
    devices = jax.devices()
    shards = len(devices) if jax.process_count() > 1 else settings.shards
    if shards > len(devices):
        raise UsageError(f"shards is {shards}, but there are only {len(devices)} devices. Pass a lower --shards.")
    if settings.num_envs % shards:
        raise UsageError(f"num_envs is {settings.num_envs}, which is not divisible by {shards} shards.")
    group_count = min(len(devices) // shards, settings.seeds)
    return [Mesh(np.array(devices[i * shards : (i + 1) * shards]), (SHARD_AXIS,)) for i in range(group_count)]
