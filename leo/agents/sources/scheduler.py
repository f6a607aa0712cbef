"""Goal schedulers: which goal each environment pursues, and for how long."""

import abc
from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Integer, PRNGKeyArray

from leo.agents.agent import Goals
from leo.agents.loop_escape import LoopEscapeState
from leo.checks import UsageError, require_positive, typed
from leo.goals import GoalContext, GoalSampler, GoalSet, Outcome, SeenGoals


class GoalScheduler[State](eqx.Module):
    """Decides which goal each environment of a `Rollout` pursues, and for how long.

    On each step the rollout calls `select_goals`, `select_subgoals` and `get_random_action_mask`, steps the
    environments, and calls `update`. `State` is a pytree of arrays, each with a leading axis of environments. It is
    checkpointed and sharded with them.
    """

    @abc.abstractmethod
    def init(self, goals: GoalSet, num_envs: int) -> State:
        """The state before the first step, on which every environment has `context.episode_start` set."""

    @abc.abstractmethod
    def select_goals(self, state: State, context: GoalContext, key: PRNGKeyArray) -> tuple[State, Goals]:
        """The next state, and each environment's commanded goal for this step. Live success is measured on it."""

    def select_subgoals(
        self, state: State, context: GoalContext, goal: Goals, key: PRNGKeyArray
    ) -> tuple[State, Goals]:
        """The next state, and the goal that the agent acts for and the stream stores. By default, `goal`."""
        return state, goal

    def get_random_action_mask(self, state: State) -> Bool[Array, " envs"] | None:
        """The environments that take a uniformly random action on this step. By default None, for none."""
        return None

    @abc.abstractmethod
    def update(self, state: State, outcome: Outcome) -> tuple[State, Bool[Array, " envs"]]:
        """The next state, and where the attempt at the commanded goal has ended, given the step's `outcome`.

        The arrays of `outcome` are [envs, goals]. The end of an episode always ends the attempt.
        """


class SequentialSchedulerState(eqx.Module):
    """The state of a `SequentialScheduler`.

    Attributes:
        goal: The commanded goal.
        step_count: Steps spent on it. At 0 a new goal is sampled, and below 0 the actions are random.
        escape_state: None without loop escape.
    """

    goal: Integer[Array, " envs"]
    step_count: Integer[Array, " envs"]
    escape_state: LoopEscapeState | None = None


class SequentialScheduler(GoalScheduler[SequentialSchedulerState]):
    """Commands one sampled goal until it terminates, times out or the episode ends, and then samples the next.

    Attributes:
        sampler: Samples the goals.
        goal_timeout: The maximum number of steps for one goal. None means no limit.
        post_goal_random_steps: Random actions after each achieved goal, as in Go-Explore. For off-policy agents only.
        loop_escape_steps: The duration of a `LoopEscape`. 0 disables it.
    """

    sampler: GoalSampler = eqx.field(default_factory=SeenGoals)
    goal_timeout: int | None = None
    post_goal_random_steps: int = 0
    loop_escape_steps: int = 0

    def __check_init__(self) -> None:
        if self.goal_timeout is not None:
            require_positive(goal_timeout=self.goal_timeout)
        for name in ("post_goal_random_steps", "loop_escape_steps"):
            if getattr(self, name) < 0:
                raise UsageError(f"{name} must be 0 or more, but is {getattr(self, name)}.")

    def init(self, goals: GoalSet, num_envs: int) -> SequentialSchedulerState:
        escape_state = LoopEscapeState.create(num_envs, goals) if self.loop_escape_steps else None
        return SequentialSchedulerState(jnp.zeros(num_envs, int), jnp.zeros(num_envs, int), escape_state)

    @typed
    def select_goals(
        self, state: SequentialSchedulerState, context: GoalContext, key: PRNGKeyArray
    ) -> tuple[SequentialSchedulerState, Goals]:
        step_count = jnp.where(context.episode_start, 0, state.step_count)
        goal = jnp.where(step_count == 0, self.sampler.sample_goals(context, key), state.goal)
        return replace(state, goal=goal, step_count=step_count), goal

    @typed
    def select_subgoals(
        self, state: SequentialSchedulerState, context: GoalContext, goal: Goals, key: PRNGKeyArray
    ) -> tuple[SequentialSchedulerState, Goals]:
        if state.escape_state is None:
            return state, goal
        escape_state, goal = state.escape_state.update(
            context.compute_values(), goal, state.step_count == 0, self.loop_escape_steps, key
        )
        return replace(state, escape_state=escape_state), goal

    def get_random_action_mask(self, state: SequentialSchedulerState) -> Bool[Array, " envs"] | None:
        return state.step_count < 0 if self.post_goal_random_steps else None

    @typed
    def update(
        self, state: SequentialSchedulerState, outcome: Outcome
    ) -> tuple[SequentialSchedulerState, Bool[Array, " envs"]]:
        continues = outcome.continuation[jnp.arange(len(state.goal)), state.goal].astype(bool)
        terminated, step_count = ~continues & (state.step_count >= 0), state.step_count + 1
        done = terminated if self.goal_timeout is None else terminated | (step_count >= self.goal_timeout)
        step_count = jnp.select([terminated, done], [-self.post_goal_random_steps, 0], step_count)
        return replace(state, step_count=step_count), done
