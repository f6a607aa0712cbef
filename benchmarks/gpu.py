"""Steps per second on a GPU. Without one, the kernels, bytes and host synchronisations of an update on an H100.

Both need the extra `cuda`. XLA can compile for a GPU that is absent, from a description of it.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import timing
import tyro
from hlo_counts import count_hlo
from jax.experimental import topologies

import leo
from leo import backend
from leo.nets import product_dtype
from leo.settings import make_rollout

# From NVIDIA's specification of the H100 SXM, as XLA's GpuTargetConfigProto.
_H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100"
runtime_version { major: 13 }  dnn_version_info { major: 9 minor: 30 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  l2_cache_size: 52428800  device_memory_size: 84929347584  memory_bandwidth: 3352320000000
}
"""


def main(
    recipes: tuple[str, ...] = ("leo_pqn", "dual_leo_ppo"),
    env: str = "craftax",
    preset: str = "paper",
    dtype: str = "float32",
    seconds: float = 5,
) -> None:
    """Measure or count training.

    Args:
        recipes: The recipes.
        env: The environment.
        preset: The preset.
        dtype: The dtype of the networks' matrix products.
        seconds: How long to time each recipe.
    """
    task = leo.envs.make(env)
    for recipe in map(leo.run.find_recipe, recipes):
        settings = recipe.configure(env=env, preset=preset, dtype=dtype)
        if backend.is_cpu():
            counts = _count_update(recipe, task, settings)
            print(f"{recipe.name}, one update of {settings.steps_per_update:,} steps: {counts}")
        else:
            speed = timing.time_training(recipe, task, settings, seconds)
            print(f"{recipe.name} on {jax.devices()[0].device_kind}: {speed}")
    if backend.is_cpu():
        states, keys = task.vector_env.make_placeholders(1024)[0], jax.random.split(jax.random.key(0), 1024)
        counts = _count(jax.vmap(task.env.step), states, jax.vmap(task.env.random_action)(keys), keys)
        print(f"{env}, one step of 1,024 environments: {counts}")


def _count_update(recipe: leo.Recipe, task: leo.envs.Task, settings: leo.Settings) -> str:
    source = recipe.source(make_rollout(task, settings), settings)

    def create(key: jax.Array) -> Any:
        agent = recipe.build(task, settings, key)
        return agent, source.init(agent)

    def update(arrays: Any, progress: jax.Array, key: jax.Array) -> Any:
        agent, state = eqx.combine(arrays, static)
        with product_dtype(settings.dtype):
            state, stream = source.step(agent, state, progress, key)
            return eqx.filter((agent.learn(stream, progress, key)[0], state), eqx.is_array)

    with backend.kernel_target("gpu"):
        template = eqx.filter_eval_shape(create, jax.random.key(0))
    arrays, static = eqx.partition(template, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    return _count(update, arrays, jax.numpy.zeros(()), jax.random.key(0))


def _count(function: Callable[..., Any], *arguments: Any) -> str:
    (device,) = topologies.get_topology_desc(platform="cuda", target_config=_H100, topology="1x1x1").devices
    sharding = jax.sharding.make_single_device_sharding(device)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    with backend.kernel_target("gpu"):
        lowered = jax.jit(function, donate_argnums=0).lower(*shapes)
    # Autotuning needs a device.
    compiled = lowered.compile({"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False})
    counts = count_hlo(compiled.as_text() or "")
    return f"{counts['kernels']:,} kernels, {counts['bytes'] / 1e9:.1f} GB, {counts['host_syncs']} host syncs"


if __name__ == "__main__":
    tyro.cli(main)
