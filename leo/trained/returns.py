"""Evaluation of return: the undiscounted sum of a reward over whole episodes."""

from dataclasses import replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from leo.checks import UsageError, require_positive
from leo.envs import Task
from leo.trained.actor import Actor
from leo.trained.batched_episodes import EndReason, Recorder, Transition, run_episodes
from leo.trained.commands import ResolvedCommand

RETURN_EPISODES = 64
_EPISODE_STEP_LIMIT = 100_000  # the length of Craftax's longest episode; it stops an environment that never ends


def compute_returns(
    task: Task,
    actor: Actor,
    command: ResolvedCommand,
    episodes: int,
    max_steps: int | None,
    seed: int,
    reward_goal: int | None,
) -> Float[np.ndarray, " episodes"]:
    """Return each episode's sum of the reward of the goal with index `reward_goal`, or of the environment's reward."""
    step_limit = max(_EPISODE_STEP_LIMIT, task.env.episode_steps or 0) if max_steps is None else max_steps
    require_positive(episodes=episodes, max_steps=step_limit)
    goal = None if reward_goal is None else jnp.asarray(reward_goal)
    recorder = _ReturnRecorder(goal, jnp.zeros(episodes), jnp.ones(episodes))
    results = run_episodes(task, actor, np.arange(episodes), command, step_limit, seed, recorder)
    if max_steps is None and (results.end_reasons == EndReason.TIMEOUT).any():
        raise UsageError(f"An episode did not end within {step_limit:,} steps. Pass max_steps to truncate episodes.")
    return np.array(results.recorder.returns)


class _ReturnRecorder(Recorder):
    goal: Integer[Array, ""] | None
    returns: Float[Array, " episodes"]
    continuation: Float[Array, " episodes"]  # the product over the steps so far: 0 once `goal` has terminated

    def update(self, task: Task, transition: Transition) -> Self:
        episode, outcome = transition.episode, transition.outcome
        if self.goal is None:
            reward = task.vector_env.compute_rewards(transition.state, transition.action, transition.next_state)
            return replace(self, returns=self.returns.at[episode].add(reward, mode="drop"))
        reward = outcome.reward[:, self.goal].astype(float) * self.continuation.at[episode].get(mode="clip")
        continuation = self.continuation.at[episode].mul(outcome.continuation[:, self.goal].astype(float), mode="drop")
        return replace(self, returns=self.returns.at[episode].add(reward, mode="drop"), continuation=continuation)
