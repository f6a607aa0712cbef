"""Evaluation of success: each goal is commanded in new episodes, and succeeds if it is achieved after any step."""

from collections import defaultdict
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Integer, PRNGKeyArray, PyTree, Shaped

from leo.agents import LoopEscape, Policy
from leo.checks import UsageError, require_positive, resolve_name, typed
from leo.envs import Task, single
from leo.goals import GoalSet
from leo.goals.goal_set import family
from leo.nets import Memory
from leo.trained.actor import Actor
from leo.trained.batched_episodes import EndReason, EpisodeKeys, Recorder, Transition, is_success, run_episodes
from leo.trained.commands import match_goals

EPISODES, MAX_STEPS = 4, 512
END_REASONS = tuple(reason.name.lower() for reason in EndReason)
_NOT_RUN = -1  # pandas' code for a missing category


class Moment(NamedTuple):
    """One state of an episode.

    Attributes:
        state: The environment's state.
        command: The index of the current command.
        goal: The name of the goal that the agent pursues for that command.
        reached: Whether `state` completes the command.
    """

    state: Any
    command: int
    goal: str
    reached: bool


class _Recording(NamedTuple):
    seed: int
    episode_ids: Integer[np.ndarray, "goals episodes"]
    actions: Shaped[np.ndarray, "goals episodes steps ..."]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of every episode of an evaluation.

    Attributes:
        task: The evaluated task.
        goals: The names of the evaluated goals.
        end_reasons: Indices into `("success", "terminated", "truncated", "timeout")`. A goal in `GoalSet.impossible`
            fails without running an episode, and has -1.
        step_counts: The length of each episode. For a success, this is the number of steps to the goal.
        max_steps: The step limit, at which an episode ends with `"timeout"`.
    """

    task: Task
    goals: tuple[str, ...]
    end_reasons: Integer[np.ndarray, "goals episodes"]
    step_counts: Integer[np.ndarray, "goals episodes"]
    max_steps: int
    _recording: _Recording | None = field(default=None, repr=False)

    @property
    def per_goal(self) -> dict[str, float]:
        """The success rate of each goal."""
        return dict(zip(self.goals, (self.end_reasons == EndReason.SUCCESS).mean(axis=1).tolist(), strict=True))

    @property
    def mean_success(self) -> float:
        """The mean success rate over all goals."""
        return float(np.mean(self.end_reasons == EndReason.SUCCESS))

    @property
    def per_family(self) -> dict[str, float]:
        """The mean success rate of each family, which is the part of a goal's name before its first `/`."""
        return average_by_family(self.per_goal)

    def to_dataframe(self) -> Any:
        """Return a pandas DataFrame with a row for each episode.

        Its columns are `goal`, `episode`, `success`, `step_count` and `end_reason`. A goal in `GoalSet.impossible`
        has a `step_count` of 0 and a missing `end_reason`, since no episode is run for it.
        """
        import pandas

        goal, episode = np.indices(self.end_reasons.shape).reshape(2, -1)
        return pandas.DataFrame(
            {
                "goal": np.array(self.goals)[goal],
                "episode": episode,
                "success": self.end_reasons.ravel() == EndReason.SUCCESS,
                "step_count": self.step_counts.ravel(),
                "end_reason": pandas.Categorical.from_codes(self.end_reasons.ravel(), pandas.Index(END_REASONS)),
            }
        )

    def find_failure(self) -> tuple[str, int] | None:
        """Return the goal and episode index of the first failed episode, or None if every episode succeeded."""
        failures = np.argwhere(self.end_reasons > EndReason.SUCCESS)
        return (self.goals[failures[0, 0]], int(failures[0, 1])) if len(failures) else None

    @typed
    def get_end_reason(self, goal: str, episode: int | np.integer) -> str | None:
        """Return the `end_reason` of one episode, or None if it was not run."""
        code = self.end_reasons[self._find_episode(goal, episode)]
        return None if code == _NOT_RUN else END_REASONS[code]

    @typed
    def replay(self, goal: str, episode: int | np.integer) -> Generator[Moment]:
        """Yield the states of one episode, by repeating its actions. The evaluation needs `record_actions=True`."""
        if self._recording is None:
            raise UsageError("This evaluation has no actions to replay. Pass record_actions=True to evaluate.")
        task, index, (seed, episode_ids, actions) = self.task, self._find_episode(goal, episode), self._recording
        goal = self.goals[index[0]]
        if (end_reason := self.end_reasons[index]) == _NOT_RUN:
            raise UsageError(f"No episode was run for {goal}, which is in GoalSet.impossible.")
        keys, length = EpisodeKeys.derive(jax.random.key(seed), episode_ids[index]), self.step_counts[index]
        state, _, _ = single.reset(task, keys.reset)
        try:
            yield Moment(state, 0, goal, False)
            for step, action in enumerate(actions[index][:length], 1):
                state, _, achieved, done = single.step(task, state, action, jax.random.fold_in(keys.step, step))
                success = bool(is_success(task.goals, state, achieved, task.goals.index(goal), keys))
                expected_done = step == length and end_reason != EndReason.TIMEOUT
                if (
                    success != (step == length and end_reason == EndReason.SUCCESS)
                    or (success or done) != expected_done
                ):
                    raise UsageError(
                        f"The replay of episode {episode} of {goal} diverged at step {step}: the environment gives "
                        "different results for the same random keys and actions."
                    )
                yield Moment(state, 0, goal, success)
        finally:
            task.vector_env.close(state)

    def _find_episode(self, goal: str, episode: int | np.integer) -> tuple[int, int]:
        if not 0 <= episode < self.end_reasons.shape[1]:
            raise UsageError(f"episode must be from 0 to {self.end_reasons.shape[1] - 1}, but is {episode}.")
        return self.goals.index(resolve_name("goal", goal, self.goals)), int(episode)

    def __repr__(self) -> str:
        goal_count, episodes = self.end_reasons.shape
        return f"Evaluation(mean_success={self.mean_success:.3f}, {goal_count} goals, {episodes} episodes each)"


@typed
def evaluate(
    task: Task,
    policy: Policy,
    episodes: int = EPISODES,
    max_steps: int | None = None,
    seed: int = 0,
    *,
    goals: str | Sequence[str] = "*",
    record_actions: bool = False,
    memory: Memory | None = None,
    loop_escape: LoopEscape | None = None,
) -> Evaluation:
    """Measure how often `policy` achieves each goal. Auxiliary goals are not evaluated.

    In a continuous goal space, each episode commands a random point of its goal's cell, and success is tested at
    that point.

    Args:
        task: The environment and its goals.
        policy: Maps a batch of observations, goal indices and a key to actions.
        episodes: The number of episodes for each goal.
        max_steps: The step limit of an episode. By default 512, or the environment's `episode_steps` if that is larger.
        seed: The random seed. An episode's initial state does not depend on `goals` or `episodes`.
        goals: Names or patterns of the goals to evaluate.
        record_actions: Keep every action, for `Evaluation.replay` and `leo.pictures.write_episode_gif`.
        memory: The recurrent cells to step. By default those in `policy`, which are not found inside a closure.
        loop_escape: Its steps count towards `max_steps`.
    """
    max_steps = resolve_max_steps(task, max_steps)
    require_positive(episodes=episodes, max_steps=max_steps)
    if not len(indices := select_scored_goals(task.goals, goals)):
        raise UsageError(
            f"goals={goals!r} matches only auxiliary goals, which have no success rate. Use evaluate_return."
        )
    names, scored = tuple(task.goals.names[i] for i in indices), select_scored_goals(task.goals, "*")
    episode_ids = np.searchsorted(scored, indices)[:, None] + len(scored) * np.arange(episodes)
    possible = np.array([name not in task.goals.impossible for name in names])
    end_reasons, step_counts = np.full(episode_ids.shape, _NOT_RUN), np.zeros(episode_ids.shape, int)
    action = jax.eval_shape(task.env.random_action, jax.random.key(0))
    actions = np.zeros((*episode_ids.shape, max_steps if record_actions else 0, *action.shape), action.dtype)
    if possible.any():
        # A goal's episodes are adjacent in the queue, so they read its rows of the head together, from the CPU cache.
        queue, commanded = episode_ids[possible].ravel(), indices[possible].repeat(episodes)
        recorder = (
            _ActionRecorder(jnp.zeros((len(queue), *actions.shape[2:]), action.dtype)) if record_actions else None
        )
        results = run_episodes(task, Actor(policy, memory, loop_escape), queue, commanded, max_steps, seed, recorder)
        end_reasons[possible], step_counts[possible] = (x.reshape(-1, episodes) for x in results[:2])
        if results.recorder is not None:
            actions[possible] = results.recorder.actions.reshape(-1, *actions.shape[1:])
    recording = _Recording(seed, episode_ids, actions) if record_actions else None
    return Evaluation(task, names, end_reasons, step_counts, max_steps, recording)


def resolve_max_steps(task: Task, max_steps: int | None) -> int:
    """Return `max_steps`, or by default the larger of 512 and the environment's episode limit."""
    return max(MAX_STEPS, task.env.episode_steps or 0) if max_steps is None else max_steps


def select_scored_goals(goal_set: GoalSet, patterns: str | Sequence[str]) -> Integer[np.ndarray, " selected"]:
    """Return the indices of the goals that match `patterns` and are not auxiliary."""
    if not patterns:
        raise UsageError("goals must be one or more names or patterns, but is empty.")
    matches = match_goals(goal_set, *([patterns] if isinstance(patterns, str) else patterns))
    return np.array([i for i in matches if goal_set.names[i] not in goal_set.auxiliary], int)


def average_by_family(per_goal: Mapping[str, float]) -> dict[str, float]:
    """Return the mean of `per_goal` within each family of goals."""
    families = defaultdict(list)
    for name, value in per_goal.items():
        families[family(name)].append(value)
    return {name: float(np.mean(values)) for name, values in families.items()}


@dataclass(frozen=True)
class RandomPolicy:
    """A baseline that takes uniformly random actions in `task`."""

    task: Task

    def __call__(self, obs: PyTree, goal: Array, key: PRNGKeyArray) -> Array:
        return jax.vmap(self.task.env.random_action)(jax.random.split(key, len(goal)))


class _ActionRecorder(Recorder):
    actions: Shaped[Array, "episodes steps ..."]

    def update(self, task: Task, transition: Transition) -> Self:
        slot = self.actions.at[transition.episode, transition.step_count - 1]
        return type(self)(slot.set(transition.action.astype(self.actions.dtype), mode="drop"))
