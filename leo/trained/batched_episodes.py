"""Runs a queue of episodes in one compiled loop. Each environment takes the next episode when its own has ended."""

import abc
import enum
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Integer, PRNGKeyArray, PyTree

from leo import backend
from leo.envs import Task, single
from leo.goals import GoalSet, Outcome
from leo.nets.memory import HiddenState
from leo.trained.actor import Actor, ActorState
from leo.trained.commands import ResolvedCommand

_CPU_BATCH_SIZE, _ACCELERATOR_BATCH_SIZE = 64, 2048
# An accelerator synchronises with the host to test a loop condition or to count resets, so it does both less often.
_ACCELERATOR_RESET_INTERVAL = 16


class EndReason(enum.IntEnum):
    """Why an episode ended. If several apply on one step, the first counts."""

    SUCCESS = 0
    TERMINATED = 1
    TRUNCATED = 2
    TIMEOUT = 3


class EpisodeKeys(NamedTuple):
    """The random keys of one episode. They depend on its id alone, so the episode can be replayed by itself."""

    reset: PRNGKeyArray
    step: PRNGKeyArray  # folded with the step count, from 1
    point: PRNGKeyArray

    @staticmethod
    def derive(key: PRNGKeyArray, episode_id: ArrayLike) -> "EpisodeKeys":
        """Derive them from the `key` of the whole queue."""
        return EpisodeKeys(*(jax.random.fold_in(x, episode_id) for x in jax.random.split(key, 4)[:3]))


class Transition(NamedTuple):
    """One step of every environment.

    Attributes:
        episode: Each environment's index in the queue. It is out of range for an idle environment, so that
            `.at[episode]` updates with `mode="drop"` ignore it.
        step_count: The number of steps in the episode, including this one.
        next_hidden_state: The agent's hidden state when it receives `next_obs`.
    """

    episode: Integer[Array, " envs"]
    step_count: Integer[Array, " envs"]
    state: Any
    obs: PyTree
    action: Array
    next_state: Any
    next_obs: PyTree
    next_hidden_state: HiddenState
    outcome: Outcome


class Recorder(eqx.Module):
    """Accumulates arrays that have one row for each episode in the queue."""

    @abc.abstractmethod
    def update(self, task: Task, transition: Transition) -> Self:
        """Return the recorder with `transition` added."""


class EpisodeResults[RecorderType: Recorder | None](NamedTuple):
    """The `EndReason` and length of each episode in the queue, and the final recorder."""

    end_reasons: Integer[np.ndarray, " episodes"]
    step_counts: Integer[np.ndarray, " episodes"]
    recorder: RecorderType


def run_episodes[RecorderType: Recorder | None](
    task: Task,
    actor: Actor,
    episode_ids: Integer[np.ndarray, " episodes"],
    command: ResolvedCommand | Integer[np.ndarray, " episodes"],
    max_steps: int,
    seed: int,
    recorder: RecorderType,
) -> EpisodeResults[RecorderType]:
    """Run one episode for each of `episode_ids`.

    Args:
        task: The environment and its goals.
        actor: Selects the actions.
        episode_ids: With `seed`, an id determines the environment's randomness in its episode.
        command: One goal index for each episode, which ends when that goal is achieved. Or one command for all
            episodes, which then continue until the environment ends them.
        max_steps: The step limit of each episode.
        seed: The random seed.
        recorder: Receives every step, if given.
    """
    with task.vector_env.propagate_errors():
        step_limit, key = jnp.asarray(max_steps), jax.random.key(seed)
        loop = jax.block_until_ready(_run_loop(task, actor, episode_ids, command, step_limit, key, recorder))
    task.vector_env.close(loop.state)
    return EpisodeResults(np.asarray(loop.end_reasons), np.asarray(loop.step_counts), loop.recorder)


def is_success(
    goals: GoalSet, state: Any, achieved: Bool[Array, " goals"], goal: ArrayLike, keys: EpisodeKeys
) -> Bool[Array, ""]:
    """Whether `state` achieves `goal` or, in a continuous goal space, the episode's random point of that goal."""
    if goals.space is None:
        return achieved[goal]
    point = goals.space.sample(goal, keys.point)
    return jnp.where(jnp.isnan(point[0]), achieved[goal], goals.space.reached(state, point))


class _LoopState(NamedTuple):
    state: Any
    obs: PyTree
    actor_state: ActorState
    episode: Integer[Array, " envs"]  # the queue length, for an idle environment
    step_count: Integer[Array, " envs"]
    next_episode: Integer[Array, ""]
    key: PRNGKeyArray
    end_reasons: Integer[Array, " episodes"]
    step_counts: Integer[Array, " episodes"]
    recorder: Any


@single.jit_with_env
def _run_loop(
    task: Task,
    actor: Actor,
    episode_ids: Integer[Array, " episodes"],
    command: ResolvedCommand | Integer[Array, " episodes"],
    max_steps: Integer[Array, ""],
    key: PRNGKeyArray,
    recorder: Recorder | None,
) -> _LoopState:
    vector_env, episode_count = task.vector_env, len(episode_ids)
    on_accelerator = not backend.uses_cpu_kernels() and vector_env.can_shard
    batch_size = min(episode_count, _ACCELERATOR_BATCH_SIZE if on_accelerator else _CPU_BATCH_SIZE)
    queue_keys = jax.vmap(EpisodeKeys.derive, (None, 0))(key, episode_ids)

    def select_rows(tree: PyTree, episode: Array) -> PyTree:
        return jax.tree.map(lambda x: x[jnp.minimum(episode, episode_count - 1)], tree)

    def start_episodes(loop: _LoopState) -> _LoopState:
        idle = loop.episode == episode_count
        episode = jnp.minimum(jnp.where(idle, loop.next_episode + jnp.cumsum(idle) - 1, loop.episode), episode_count)
        started, achieved = idle & (episode < episode_count), jnp.zeros((batch_size, len(task.goals)), bool)
        reset_keys = select_rows(queue_keys.reset, episode)
        state, obs, _ = vector_env.reset_where(started, reset_keys, loop.state, loop.obs, achieved)
        step_count, next_episode = jnp.where(started, 0, loop.step_count), loop.next_episode + started.sum()
        return loop._replace(state=state, obs=obs, episode=episode, step_count=step_count, next_episode=next_episode)

    def step(loop: _LoopState) -> _LoopState:
        episode, step_count, keys = loop.episode, loop.step_count + 1, select_rows(queue_keys, loop.episode)
        next_key, action_key = jax.random.split(loop.key)
        commanded = (
            command if isinstance(command, ResolvedCommand) else ResolvedCommand(select_rows(command, episode)[:, None])
        )
        actor_state, action, goal = actor(loop.actor_state, loop.obs, commanded, step_count == 1, action_key)
        step_keys = jax.vmap(jax.random.fold_in)(keys.step, step_count)
        state, obs, outcome, terminated, truncated = vector_env.step(loop.state, action, step_keys)
        success = jnp.zeros(batch_size, bool)
        if not isinstance(command, ResolvedCommand):
            success = jax.vmap(lambda *row: is_success(task.goals, *row))(state, outcome.achieved, goal, keys)
        reasons = jnp.stack([success, terminated, truncated, step_count >= max_steps])  # in the order of EndReason
        transition = Transition(
            episode, step_count, loop.state, loop.obs, action, state, obs, actor_state.hidden_state, outcome
        )
        return _LoopState(
            state,
            obs,
            actor_state,
            jnp.where(reasons.any(axis=0), episode_count, episode),
            step_count,
            loop.next_episode,
            next_key,
            loop.end_reasons.at[episode].set(reasons.argmax(axis=0), mode="drop"),
            loop.step_counts.at[episode].set(step_count, mode="drop"),
            loop.recorder and loop.recorder.update(task, transition),
        )

    def advance(loop: _LoopState) -> _LoopState:
        loop = start_episodes(loop)
        if on_accelerator:
            return jax.lax.fori_loop(0, _ACCELERATOR_RESET_INTERVAL, lambda _, loop: step(loop), loop)
        return step(loop)

    def is_running(loop: _LoopState) -> Array:
        return (loop.next_episode < episode_count) | (loop.episode < episode_count).any()

    state, obs = vector_env.make_placeholders(batch_size)
    initial = _LoopState(
        state,
        obs,
        actor.init(batch_size, task.goals),
        episode=jnp.full(batch_size, episode_count, int),
        step_count=jnp.zeros(batch_size, int),
        next_episode=jnp.zeros((), int),
        key=jax.random.split(key, 4)[3],
        end_reasons=jnp.zeros(episode_count, int),
        step_counts=jnp.zeros(episode_count, int),
        recorder=recorder,
    )
    return jax.lax.while_loop(is_running, advance, initial)
