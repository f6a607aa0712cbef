"""Infers which goals lead to which, from an agent's learned values."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer, PyTree

from leo.checks import UsageError, require_positive, typed
from leo.envs import Task
from leo.envs.env import zeros
from leo.nets.memory import HiddenState
from leo.trained.actor import Actor
from leo.trained.agent import TrainedAgent
from leo.trained.batched_episodes import EndReason, Recorder, Transition, run_episodes
from leo.trained.commands import get_reward_goals
from leo.trained.evaluation import select_scored_goals

GRAPH_EPISODES = 16
_MIN_PRECEDENCE = 0.75  # the fraction of a goal's successful episodes in which its parent must be achieved before it
_MIN_VARIANT_PRECEDENCE = 0.25  # the same for the parent itself, where any of its variants may stand in for it
# The least gain in the child's log value, as a fraction of the parent's and of the child's -log value at the start.
_MIN_PARENT_GAIN, _MIN_CHILD_GAIN = 0.25, 0.15
_MIN_VARIANTS = 3
_MIN_VALUE = 1e-4
_NEVER = np.iinfo(np.int32).max


@dataclass(frozen=True)
class GoalGraph:
    """A forest over the goals that an agent achieves, in which each goal's parent is its last prerequisite.

    Attributes:
        parents: Each goal's parent, or None if it is pursued directly from the initial state.
        step_counts: Each goal's median number of steps, over its successful episodes.
        success: Each goal's success rate.
        unreached: The goals without a successful episode, which are in none of the other attributes.
    """

    parents: dict[str, str | None]
    step_counts: dict[str, float]
    success: dict[str, float]
    unreached: tuple[str, ...]

    def get_path(self, goal: str) -> list[str]:
        """Return the goals that lead to `goal`, in order, followed by `goal`."""
        if goal not in self.parents:
            raise UsageError(f"{goal!r} is not in the graph, which has only the goals that the agent achieved.")
        parent = self.parents[goal]
        return [goal] if parent is None else [*self.get_path(parent), goal]


@typed
def compute_goal_graph(
    agent: TrainedAgent,
    goals: str | Sequence[str] = "*",
    episodes: int = GRAPH_EPISODES,
    max_steps: int | None = None,
    seed: int = 0,
) -> GoalGraph:
    """Infer each goal's last prerequisite from the values of an all-goals network.

    Args:
        agent: It must have an all-goals network.
        goals: Names or patterns of the goals to include. Auxiliary and real-reward goals are left out.
        episodes: The number of episodes for each goal.
        max_steps: The step limit, with the default of `evaluate`.
        seed: The random seed.
    """
    task, actor, max_steps = agent.task, agent.make_actor(None), agent.resolve_max_steps(max_steps)
    require_positive(episodes=episodes, max_steps=max_steps)
    excluded = task.goals.impossible.union(get_reward_goals(task.goals))
    indices = np.array([i for i in select_scored_goals(task.goals, goals) if task.goals.names[i] not in excluded], int)
    if not len(indices):
        raise UsageError(f"goals={goals!r} matches no binary goal that can be achieved.")
    count = len(indices) * episodes
    obs, hidden_state = zeros(task.example_obs, (count,)), agent.memory.init(count)
    eqx.filter_eval_shape(actor.compute_values, hidden_state, obs)  # an agent without values fails here, at once
    recorder = _GraphRecorder(jnp.asarray(indices), jnp.full((count, len(indices)), _NEVER), obs, obs, hidden_state)
    results = run_episodes(task, actor, np.arange(count), indices.repeat(episodes), max_steps, seed, recorder)
    recorder, shape = results.recorder, (len(indices), episodes)
    initial, final = (
        np.asarray(_compute_log_values(actor, *inputs, recorder.goals)).reshape(*shape, -1)
        for inputs in [(hidden_state, recorder.first_obs), (recorder.last_hidden_state, recorder.last_obs)]
    )
    success, step_counts = results.end_reasons.reshape(shape) == EndReason.SUCCESS, results.step_counts.reshape(shape)
    first_steps = np.asarray(recorder.first_steps).reshape(*shape, -1)
    names, reached = [task.goals.names[i] for i in indices], np.flatnonzero(success.any(axis=1)).tolist()
    achieved_before = first_steps < step_counts[..., None]
    parents = _select_parents(_score_edges(initial, final, achieved_before, success, group_variants(names)))
    return GoalGraph(
        parents={names[i]: names[parents[i]] if i in parents else None for i in reached},
        step_counts={names[i]: float(np.median(step_counts[i, success[i]])) for i in reached},
        success={names[i]: float(success[i].mean()) for i in reached},
        unreached=tuple(names[i] for i in np.flatnonzero(~success.any(axis=1))),
    )


def group_variants(names: Sequence[str]) -> list[str]:
    """Return each goal's group: `stem_*` if at least three of `names` differ only after their last `_`, or its name."""
    stems = [name.rpartition("_")[0] for name in names]
    counts = Counter(filter(None, stems))
    return [f"{stem}_*" if counts[stem] >= _MIN_VARIANTS else name for name, stem in zip(names, stems, strict=True)]


def _score_edges(
    initial: Float[np.ndarray, "goals episodes goals"],
    final: Float[np.ndarray, "goals episodes goals"],
    achieved_before: Bool[np.ndarray, "goals episodes goals"],
    success: Bool[np.ndarray, "goals episodes"],
    groups: Sequence[str],
) -> Float[np.ndarray, "parents children"]:
    """Return how much achieving each parent raises the log value of each child, or 0 if it is no prerequisite.

    Args:
        initial: Every goal's log value at the start of each episode.
        final: The same at its end.
        achieved_before: Whether each goal was achieved before the episode's last step.
        success: Whether each episode achieved its commanded goal.
        groups: From `group_variants`.
    """
    weights = success / np.maximum(success.sum(axis=1, keepdims=True), 1)

    def average_successes(values: np.ndarray) -> np.ndarray:
        return np.einsum("ae,aeb->ab", weights, values)

    gain, distance = average_successes(final - initial), -np.diag(average_successes(initial))
    is_useful = gain > np.maximum(_MIN_PARENT_GAIN * distance[:, None], _MIN_CHILD_GAIN * distance[None])
    # A prerequisite can have interchangeable variants, such as a block on any of four sides. None of them is frequent.
    same_group = np.equal.outer(groups, groups)
    variant_before = achieved_before.astype(np.float32) @ same_group.astype(np.float32) > 0
    precedence, variant_precedence = average_successes(achieved_before).T, average_successes(variant_before).T
    precedes = np.where(same_group, precedence, variant_precedence) >= _MIN_PRECEDENCE
    return np.where(is_useful & precedes & (precedence >= _MIN_VARIANT_PRECEDENCE), gain, 0)


def _select_parents(scores: Float[np.ndarray, "parents children"]) -> dict[int, int]:
    """Give each goal the parent with the highest score that creates no cycle, preferring direct prerequisites."""
    edges = (scores > 0).astype(np.float32)
    is_indirect = edges @ edges > 0  # the parent also leads to the child through another prerequisite
    parents: dict[int, int] = {}
    for parent, child in sorted(np.argwhere(edges).tolist(), key=lambda edge: (is_indirect[*edge], -scores[*edge])):
        if child not in parents:
            root = parent
            while root in parents:
                root = parents[root]
            if root != child:
                parents[child] = parent
    return parents


@eqx.filter_jit
def _compute_log_values(
    actor: Actor, hidden_state: HiddenState, obs: PyTree, goals: Integer[Array, " goals"]
) -> Float[Array, "episodes goals"]:
    def compute_row(inputs: PyTree) -> Array:
        return actor.compute_values(*jax.tree.map(lambda x: x[None], inputs))[0, goals]

    return jnp.log(jnp.maximum(jax.lax.map(compute_row, (hidden_state, obs), batch_size=256), _MIN_VALUE))


class _GraphRecorder(Recorder):
    goals: Integer[Array, " goals"]
    first_steps: Integer[Array, "episodes goals"]  # the step at which each goal was first achieved
    first_obs: PyTree
    last_obs: PyTree
    last_hidden_state: HiddenState

    def update(self, task: Task, transition: Transition) -> Self:
        def write_rows(tree: PyTree, rows: Array, values: PyTree) -> PyTree:
            return jax.tree.map(lambda x, value: x.at[rows].set(value, mode="drop"), tree, values)

        episode, step_count = transition.episode, transition.step_count
        steps = jnp.where(transition.outcome.achieved[:, self.goals], step_count[:, None], _NEVER)
        return type(self)(
            self.goals,
            self.first_steps.at[episode].min(steps, mode="drop"),
            write_rows(self.first_obs, jnp.where(step_count == 1, episode, len(self.first_steps)), transition.obs),
            write_rows(self.last_obs, episode, transition.next_obs),
            write_rows(self.last_hidden_state, episode, transition.next_hidden_state),
        )
