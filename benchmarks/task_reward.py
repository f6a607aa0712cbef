"""Do dense goals help to earn Craftax's own reward? LEO with and without its goals, and PPO, at equal steps."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import tyro
from jaxtyping import Array, Float

import leo
from leo.envs import Task
from leo.trained.batched_episodes import Recorder, Transition, run_episodes
from leo.trained.commands import resolve_command

EPISODE_COUNT, MAX_STEPS = 256, 10_000
# Name: the recipe, whether it learns the goals too, and its settings. Both LEO agents replay 64 sequences an update.
AGENTS: dict[str, tuple[str, bool, dict[str, Any]]] = {
    "goals": ("leo_pqn", True, {}),
    "reward": ("leo_pqn", False, {"replay_sequences": 64}),
    "ppo": ("ppo", False, {"gamma": 0.99, "num_envs": 64, "minibatch_size": 512}),
}


class _Scores(Recorder):
    returns: Float[Array, " episodes"]
    achievements: Float[Array, " episodes"]

    def update(self, task: Task, transition: Transition) -> Self:
        episode, (state, reward) = transition.episode, transition.next_state
        achievements = self.achievements.at[episode].set(state.achievements.sum(axis=1, dtype=float), mode="drop")
        return replace(self, returns=self.returns.at[episode].add(reward, mode="drop"), achievements=achievements)


def main(
    env: str = "craftax",
    agents: tuple[str, ...] = tuple(AGENTS),
    steps: float = 1e6,
    seed: int = 100,
    runs: Path = Path("runs"),
) -> None:
    """Train each agent, and print its mean return and number of achievements.

    Args:
        env: craftax or craftax-classic.
        agents: goals (LEO on the goals and the reward), reward (LEO's network on the reward alone) and ppo.
        steps: Environment steps of each agent.
        seed: The training seed.
        runs: The parent directory of the runs.
    """
    task = leo.envs.with_task_reward(leo.envs.make(env))
    reward_only = Task(task.env, replace(task.goals.select("task_reward"), auxiliary=frozenset()))
    max_return = task.env.unwrapped.achievement_rewards.sum()  # pyright: ignore[reportAttributeAccessIssue]
    for name in agents:
        recipe, has_goals, settings = AGENTS[name]
        out = runs / f"task-reward-{env}-{name}-{steps:.0f}-seed{seed}"
        agent = leo.train(
            recipe, task if has_goals else reward_only, steps=steps, seed=seed, eval_episodes=0, out=out, **settings
        )
        actor, command = agent.make_actor(None, loop_escape_steps=0), resolve_command(agent.task.goals, "task_reward")
        empty = _Scores(*jnp.zeros((2, EPISODE_COUNT)))
        scores = run_episodes(agent.task, actor, np.arange(EPISODE_COUNT), command, MAX_STEPS, 0, empty).recorder
        mean, error = scores.returns.mean(), scores.returns.std() / EPISODE_COUNT**0.5
        print(
            f"{env}, {name}: return {mean:.2f} ± {error:.2f} ({mean / max_return:.1%} of {max_return:.0f}), "
            f"{scores.achievements.mean():.2f} achievements",
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)
