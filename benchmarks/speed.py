"""Training speed on a CPU beside the dense reference implementation, an update's time by part, and the head alone."""

import os
import platform
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import split
import timing
import tyro

import leo
from leo.nets import AllGoalsHead

# purejaxgcrl needs too much time or memory for 1,024 environments on a CPU.
_PAPER_NUM_ENVS = 128


def main(
    recipes: tuple[str, ...] = ("leo_pqn",),
    env: str = "craftax",
    preset: str = "paper",
    dtype: str = "float32",
    seconds: float = 15,
    details: bool = False,
) -> None:
    """Time training.

    Args:
        recipes: The recipes.
        env: The environment.
        preset: The preset. paper runs with 128 environments.
        dtype: The dtype of the networks' matrix products.
        seconds: How long to time each recipe.
        details: Also time the dense implementation, each part of an update, and the paper's head.
    """
    task = leo.envs.make(env)
    print(f"{platform.machine()}, {os.cpu_count()} cores, JAX {jax.__version__}")
    for recipe in map(leo.run.find_recipe, recipes):
        overrides: dict[str, Any] = {"env": env, "preset": preset, "dtype": dtype}
        overrides |= {"num_envs": _PAPER_NUM_ENVS} if preset == "paper" else {}
        settings = recipe.configure(**overrides)
        print(f"{recipe.name}: {timing.time_training(recipe, task, settings, seconds)}", flush=True)
        if details:
            teacher = {"teacher": {"matmul_mode": "dense"}} if "teacher" in recipe.settings.model_fields else {}
            dense = recipe.configure(**overrides, matmul_mode="dense", **teacher)
            print(f"  dense: {timing.time_training(recipe, task, dense, seconds)}")
            for name, duration in split.time_parts(recipe, task, settings).items():
                print(f"  {name}: {1e3 * duration:,.0f} ms")
    if details:
        time_head()


def time_head(batch_size: int = 512, width: int = 1024, goals: int = 512, actions: int = 43) -> None:
    key = jax.random.key(0)
    hidden, goal = jax.random.normal(key, (batch_size, width)), jax.random.randint(key, (batch_size,), 0, goals)
    uniform = jax.random.randint(key, (batch_size,), 0, actions)
    gradient = eqx.filter_grad(lambda inputs, action: (inputs[0].for_action(inputs[1], action) ** 2).sum())
    print(f"The head, {batch_size} samples, ms:")
    for dense in (False, True):
        head = AllGoalsHead(width, goals, actions, gain=0.0, dense=dense, key=key)
        calls = {
            "all values": (AllGoalsHead.__call__, head, hidden),
            "one goal": (AllGoalsHead.for_goal, head, hidden, goal),
            "one action": (AllGoalsHead.for_action, head, hidden, uniform),
            "with gradient": (gradient, (head, hidden), uniform),
            "when samples share an action": (gradient, (head, hidden), jnp.zeros_like(uniform)),
        }
        times = ", ".join(f"{name} {1e3 * timing.time_call(*call, repeats=7)[0]:.2f}" for name, call in calls.items())
        print(f"  {'dense' if dense else 'sparse'}: {times}")


if __name__ == "__main__":
    tyro.cli(main)
