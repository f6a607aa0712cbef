"""Wall-clock time of what users type and call, from an empty compilation cache."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import timing
import tyro

import leo
from leo.trained import saving


def main(env: str = "craftax", goal: str = "inventory/wood_1") -> None:
    """Time starting, loading, saving, rendering and evaluating a `paper` agent; then the loss alone."""
    with tempfile.TemporaryDirectory() as directory:

        def command(*words: object) -> Callable[[], Any]:
            variables = os.environ | {"XDG_CACHE_HOME": f"{directory}/cache"}
            variables.pop("JAX_COMPILATION_CACHE_DIR", None)
            line = [sys.executable, *map(str, words)]
            return lambda: subprocess.run(line, env=variables, cwd=directory, check=True, capture_output=True)

        _print_duration("import leo", command("-c", "import leo; leo.train"))
        _print_duration("leo-rl train leo_pqn --help", command("-m", "leo", "train", "leo_pqn", "--help"))
        for cache in ("cold", "warm", "warm-again"):
            flags = [
                "--env",
                env,
                "--preset",
                "paper",
                "--num-envs",
                128,
                "--steps",
                1,
                "--eval-episodes",
                0,
                "--out",
                cache,
            ]
            start = time.time()
            command("-m", "leo", "train", "leo_pqn", *flags)()
            (record,) = leo.run.RunDirectory(Path(directory, cache)).read_records()
            logged = Path(directory, cache, "metrics.jsonl").stat().st_mtime
            print(f"from the command to training, {cache}: {logged - start - record['training_seconds']:.1f} s")
        agent = _print_duration("leo.load", lambda: leo.load(Path(directory, "warm")))
        _print_duration("saving the agent", lambda: saving.save_agent(agent, Path(directory, "copy.safetensors")))
        for cache in ("cold", "warm"):
            _print_duration(
                f"leo-rl gif, {cache}", command("-m", "leo", "gif", "warm", "--goal", goal, "--out", "a.gif")
            )
        _print_duration("leo-rl eval, cold", command("-m", "leo", "eval", "warm"))

    q, reward = jax.random.uniform(jax.random.key(0), (512, 512, 43)), jnp.zeros((512, 512))
    seconds, _ = timing.time_call(
        jax.value_and_grad(leo.losses.all_goals_loss), q, jnp.zeros(512, int), reward, reward, q
    )
    print(f"all_goals_loss and its gradient, 512 rows × 512 goals × 43 actions: {1e3 * seconds:.0f} ms")


def _print_duration(name: str, call: Callable[[], Any]) -> Any:
    start = time.perf_counter()
    result = call()
    print(f"{name}: {time.perf_counter() - start:.1f} s")
    return result


if __name__ == "__main__":
    tyro.cli(main)
