"""Steps per second of the `quick` presets: on each environment, and at sizes that they were not tuned for."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import timing
import tyro

import leo

SIZES = [{"num_envs": 16}, {"num_envs": 4096}, {"seeds": 4}]


def main(envs: tuple[str, ...] = ("gridworld", "craftax-classic", "craftax", "point-maze"), seconds: float = 5) -> None:
    """Time leo_pqn, or leo_metric where actions are continuous.

    Args:
        envs: On which environments.
        seconds: How long to time each case.
    """
    for env in envs:
        task = leo.envs.make(env)
        recipe = leo.run.find_recipe("leo_metric" if task.env.continuous else "leo_pqn")
        cases: dict[str, tuple[leo.Recipe, dict[str, Any]]] = {"quick": (recipe, {})}
        if not task.env.continuous:
            cases |= {str(overrides): (recipe, overrides) for overrides in SIZES} | {
                "one action": (_make_constant_action_recipe(recipe), {})
            }
        for name, (method, overrides) in cases.items():
            speed = timing.time_training(method, task, method.configure(env=env, **overrides), seconds)
            print(f"{env}, {name}: {speed.steps_per_second:,.0f} steps/s, {speed.compile_seconds:.0f} s to compile")


def _make_constant_action_recipe(recipe: leo.Recipe) -> leo.Recipe:
    """`recipe`, but it takes action 1 unless it explores, which it does in one step of 100."""

    def build(*args: Any) -> Any:
        agent, epsilon_greedy = recipe.build(*args), leo.agents.EpsilonGreedy(leo.agents.Ramp(0.01, 0.01))
        return replace(agent, explore=lambda q, *rest: epsilon_greedy(q + 9 * (jnp.arange(q.shape[1]) == 1), *rest))

    return replace(recipe, build=build)


if __name__ == "__main__":
    tyro.cli(main)
