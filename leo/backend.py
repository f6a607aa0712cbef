"""Chooses between kernels that compute the same values, by the device that they will run on."""

import jax

kernel_target = jax.make_user_context(None)
"""Code traced under `with kernel_target("gpu"):` uses a GPU's kernels on any device, for tests and benchmarks."""


def is_cpu() -> bool:
    """Whether programs really run on a CPU. Use this for host callbacks and memory, which no override changes."""
    return jax.default_backend() == "cpu"


def uses_cpu_kernels() -> bool:
    """Whether to trace the kernels that suit a CPU: gathers, short loops and small batches."""
    return (kernel_target.value or jax.default_backend()) == "cpu"


def get_compiler_options() -> dict[str, str | int | bool]:
    """XLA options for an outermost `jit` that steps an environment."""
    # An environment has a thousand small kernels, which full optimisation does not speed up on a CPU.
    return {"xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE"}
