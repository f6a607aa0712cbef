"""On-policy data collection: a batch of environments, each pursuing a commanded goal."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypedDict

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from leo.agents.agent import Agent, Goals, Progress
from leo.agents.sources.scheduler import GoalScheduler, SequentialScheduler
from leo.agents.sources.source import Source
from leo.agents.stream import Stream
from leo.checks import UsageError, require_positive, typed
from leo.envs import Task
from leo.envs.resets import ResetPool
from leo.envs.sharding import shard_batch
from leo.goals import GoalContext, GoalRecord, GoalSampler, Outcome, SeenGoals
from leo.nets import Memory
from leo.nets.memory import HiddenState


class ActorState(eqx.Module):
    """The environments between two steps. Every array has a leading axis of environments.

    Attributes:
        state: The environments' states.
        obs: Their observations.
        achieved_in_episode: The goals that have been achieved in the current episode.
        ended: Whether the environment must be reset before its next step.
        is_first_goal: Whether the episode's first commanded goal has not yet been counted as an attempt.
        hidden_state: The agent's hidden state before it reads `obs`.
        scheduler_state: The state of the `GoalScheduler`.
    """

    state: Any
    obs: PyTree
    achieved_in_episode: Bool[Array, "envs goals"]
    ended: Bool[Array, " envs"]
    is_first_goal: Bool[Array, " envs"]
    hidden_state: HiddenState
    scheduler_state: PyTree


class RolloutState(TypedDict):
    """The state of a `Rollout`."""

    actors: ActorState
    record: GoalRecord


class _Carry(NamedTuple):
    actors: ActorState
    record: GoalRecord
    achieved: Bool[Array, "envs goals"]  # in the current state
    reset_pool: ResetPool | None


@dataclass(frozen=True)
class Rollout(Source[RolloutState]):
    """Collects streams by running the agent in a batch of environments. Only the end of an episode causes a reset.

    Attributes:
        task: The environment and its goals.
        num_envs: The number of parallel environments.
        length: Steps of each environment in a stream.
        sampler: As in `SequentialScheduler`.
        goal_timeout: As in `SequentialScheduler`.
        memory: The number of environment steps over which the counts of the `GoalRecord` decay by a factor of e.
        post_goal_random_steps: As in `SequentialScheduler`.
        loop_escape_steps: As in `SequentialScheduler`.
        scheduler: Replaces the `SequentialScheduler` that those four attributes define.
    """

    task: Task
    num_envs: int
    length: int
    sampler: GoalSampler = field(default_factory=SeenGoals)
    goal_timeout: int | None = None
    memory: float = 1e6
    post_goal_random_steps: int = 0
    loop_escape_steps: int = 0
    scheduler: GoalScheduler | None = None

    def __post_init__(self) -> None:
        require_positive(num_envs=self.num_envs, length=self.length, memory=self.memory)

    def get_scheduler(self) -> GoalScheduler:
        """The scheduler in use: `scheduler`, or else the `SequentialScheduler` of this rollout's attributes."""
        return self.scheduler or SequentialScheduler(
            self.sampler, self.goal_timeout, self.post_goal_random_steps, self.loop_escape_steps
        )

    def init(self, agent: Agent) -> RolloutState:
        actors, record = self.start(agent)
        return {"actors": actors, "record": record}

    def step(
        self, agent: Agent, state: RolloutState, progress: Progress, key: PRNGKeyArray
    ) -> tuple[RolloutState, Stream]:
        actors, record, stream = self.collect(agent, state["actors"], state["record"], progress, key)
        return {"actors": actors, "record": record}, stream

    def start(self, agent: Agent | None = None) -> tuple[ActorState, GoalRecord]:
        """Placeholder environments that the first step resets, so that `Env.reset` is compiled only once."""
        count, goals, scheduler = self.num_envs, self.task.goals, self.get_scheduler()
        scheduler_state = scheduler.init(goals, count)
        if any(not eqx.is_array(x) or x.shape[:1] != (count,) for x in jax.tree.leaves(scheduler_state)):
            raise UsageError(f"{type(scheduler).__name__}.init must return arrays with a leading axis of num_envs.")
        actors = ActorState(
            *self.task.vector_env.make_placeholders(count),
            achieved_in_episode=jnp.zeros((count, len(goals)), bool),
            ended=jnp.ones(count, bool),
            is_first_goal=jnp.ones(count, bool),
            hidden_state=Memory(agent).init(count),
            scheduler_state=scheduler_state,
        )
        return actors, GoalRecord.empty(goals)

    @typed
    def collect(
        self, agent: Agent, actors: ActorState, record: GoalRecord, progress: Progress, key: PRNGKeyArray
    ) -> tuple[ActorState, GoalRecord, Stream]:
        """Run `agent` for `length` steps from `actors`. Return the next actors, the updated `record` and the stream."""
        vector_env, step_count = self.task.vector_env, self.length * self.num_envs
        carry = _Carry(
            replace(actors, ended=actors.ended | vector_env.needs_recreation(actors.state)),
            record.decay(math.exp(-step_count / self.memory)),
            jax.vmap(self.task.goals.achieved)(actors.state),
            vector_env.make_reset_pool(step_count, jax.random.fold_in(key, self.length)),
        )
        carry, stream = jax.lax.scan(
            lambda carry, key: self._step_envs(agent, carry, progress, key), carry, jax.random.split(key, self.length)
        )
        return carry.actors, carry.record, replace(stream, seen=carry.record.seen, progress=progress)

    def _step_envs(self, agent: Agent, carry: _Carry, progress: Progress, key: PRNGKeyArray) -> tuple[_Carry, Stream]:
        """One step of every environment, and its transitions as a stream without a time axis."""
        scheduler, memory = self.get_scheduler(), Memory(agent)
        start_key, act_key, step_key = jax.random.split(key, 3)
        reset_key, goal_key = jax.random.split(start_key)
        random_action_key, subgoal_key = jax.random.fold_in(key, 3), jax.random.fold_in(key, 4)

        actors, record, achieved, reset_pool = self._reset_ended(carry, reset_key)
        obs = memory.attach(actors.obs, actors.hidden_state)
        context = GoalContext(record, obs, achieved, actors.achieved_in_episode, actors.ended, progress, agent.values)
        scheduler_state, commanded_goal = scheduler.select_goals(actors.scheduler_state, context, goal_key)
        scheduler_state, goal = scheduler.select_subgoals(scheduler_state, context, commanded_goal, subgoal_key)

        action, notes = agent.act(obs, goal, progress, act_key)
        action = self._randomize_actions(action, scheduler.get_random_action_mask(scheduler_state), random_action_key)
        step_keys, hidden_state = jax.random.split(step_key, self.num_envs), memory.step(obs)
        state, next_obs, outcome, terminated, truncated = self.task.vector_env.step(actors.state, action, step_keys)

        ended = terminated | truncated
        scheduler_state, goal_done = scheduler.update(scheduler_state, outcome)
        record, is_first_goal = _update_record(record, actors, commanded_goal, outcome, goal_done | ended)
        in_episode = actors.achieved_in_episode | outcome.achieved
        actors = ActorState(state, next_obs, in_episode, ended, is_first_goal, hidden_state, scheduler_state)
        next_obs = memory.attach(next_obs, hidden_state)
        transitions = Stream(obs, goal, action, next_obs, outcome, terminated, truncated, notes, None, achieved)  # pyright: ignore[reportArgumentType]
        return _Carry(shard_batch(actors), record, shard_batch(outcome.achieved), reset_pool), transitions

    def _reset_ended(self, carry: _Carry, key: PRNGKeyArray) -> _Carry:
        """Start a new episode in each environment whose episode has ended."""
        actors, record, achieved, reset_pool = carry
        pending, current = actors.ended, (actors.state, actors.obs, actors.achieved_in_episode)
        if reset_pool:
            reset_pool, pending, current = reset_pool.assign(pending, current)
        keys, ended = jax.random.split(key, self.num_envs), actors.ended
        state, obs, in_episode = self.task.vector_env.reset_where(pending, keys, *current)
        hidden_state, is_first_goal = Memory.clear(actors.hidden_state, ended), actors.is_first_goal | ended
        return _Carry(
            ActorState(state, obs, in_episode, ended, is_first_goal, hidden_state, actors.scheduler_state),
            record.add_achieved(in_episode & ended[:, None]),
            jnp.where(ended[:, None], in_episode, achieved),
            reset_pool,
        )

    def _randomize_actions(self, action: Array, mask: Bool[Array, " envs"] | None, key: PRNGKeyArray) -> Array:
        if mask is None:
            return action
        random_action = jax.vmap(self.task.env.random_action)(jax.random.split(key, self.num_envs))
        return jax.vmap(jnp.where)(mask, random_action.astype(action.dtype), action)


def _update_record(
    record: GoalRecord, actors: ActorState, goal: Goals, outcome: Outcome, goal_done: Bool[Array, " envs"]
) -> tuple[GoalRecord, Bool[Array, " envs"]]:
    """The record after one step of `actors` towards `goal`, and their next `is_first_goal`."""
    success = outcome.achieved[jnp.arange(len(goal)), goal]
    count_attempt = actors.is_first_goal & (goal_done | success)
    record = record.add_achieved(outcome.achieved & ~actors.achieved_in_episode)
    return record.add_attempts(goal, count_attempt, success), actors.is_first_goal & ~count_attempt
