"""Hindsight relabelling: which goals to learn each transition for. Relabellers return indices, never observations."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer, PRNGKeyArray, PyTree

from leo.agents.stream import Rows, Stream, flatten
from leo.checks import UsageError, require_fraction, require_positive, resolve_name, typed


class Labels(eqx.Module):
    """Goal indices for each transition of a stream. The weight is 0 where no valid goal exists."""

    goal: Integer[Array, "time envs labels"]
    weight: Float[Array, "time envs labels"]

    @typed
    def rows(self, target: PyTree) -> Rows:
        """One sample for each label. The arrays of `target` start with [time, envs, labels]."""
        step = jnp.arange(self.goal.size) // self.goal.shape[-1]
        return Rows(step, self.goal.ravel(), self.weight.ravel(), flatten(target, 3))


class Relabeller(eqx.Module):
    """Selects the goals to learn each transition for."""

    @abc.abstractmethod
    def __call__(self, stream: Stream, key: PRNGKeyArray) -> Labels:
        """The labels for the transitions of `stream`."""


class Commanded(Relabeller):
    """The goal that was commanded: no relabelling."""

    @typed
    def __call__(self, stream: Stream, key: PRNGKeyArray) -> Labels:
        return Labels(stream.goal[..., None], jnp.ones((*stream.goal.shape, 1)))


class EveryGoal(Relabeller):
    """Every goal: naive all-goals learning."""

    @typed
    def __call__(self, stream: Stream, key: PRNGKeyArray) -> Labels:
        shape = stream.outcome.achieved.shape
        return Labels(jnp.broadcast_to(jnp.arange(shape[-1]), shape), jnp.ones(shape))


class Together(Relabeller):
    """The concatenated labels of several relabellers."""

    parts: tuple[Relabeller, ...] = eqx.field(converter=tuple)

    @typed
    def __call__(self, stream: Stream, key: PRNGKeyArray) -> Labels:
        labels = [part(stream, k) for part, k in zip(self.parts, jax.random.split(key, len(self.parts)), strict=True)]
        return jax.tree.map(lambda *x: jnp.concatenate(x, axis=-1), *labels)


class _SampledRelabeller(Relabeller):
    """Samples `count` goals per transition or `per_trajectory`. A trajectory is an episode's part of the stream."""

    count: int = 1
    per_trajectory: bool = False

    def __check_init__(self) -> None:
        require_positive(count=self.count)

    def _sample_uniform(self, stream: Stream, key: PRNGKeyArray) -> Float[Array, "time envs count"]:
        uniform = jax.random.uniform(key, (*stream.goal.shape, self.count))
        return jnp.take_along_axis(uniform, _get_episode_bounds(stream)[1], axis=0) if self.per_trajectory else uniform


class RandomGoals(_SampledRelabeller):
    """`count` goals among those seen so far, sampled per transition or `per_trajectory`."""

    @typed
    def __call__(self, stream: Stream, key: PRNGKeyArray) -> Labels:
        ranks = jnp.cumsum(stream.seen)
        goal = jnp.searchsorted(ranks, _to_index(ranks[-1], self._sample_uniform(stream, key)), side="right")
        return Labels(jnp.minimum(goal, len(ranks) - 1), jnp.broadcast_to(ranks[-1] > 0, goal.shape).astype(float))


class _HindsightRelabeller(_SampledRelabeller):
    """Goals that a sampled step of the trajectory achieved. Transitions after that step get weight 0."""

    @abc.abstractmethod
    def _get_step_range(self, time: Array, last: Array) -> tuple[Array, Array]:
        """The first and last step to sample from, for the transition at `time`."""

    def _compute_offset(self, count: Array, uniform: Array) -> Array:
        return _to_index(count, uniform)

    @typed
    def __call__(self, stream: Stream, key: PRNGKeyArray) -> Labels:
        step_key, goal_key = jax.random.split(key)
        time = jnp.arange(len(stream.goal))[:, None, None]
        first, last = _get_episode_bounds(stream)
        low, high = self._get_step_range(first if self.per_trajectory else time, last)
        step = low + self._compute_offset(high - low + 1, self._sample_uniform(stream, step_key))
        achieved = stream.outcome.achieved[step, jnp.arange(stream.goal.shape[1])[None, :, None]]
        goal, is_valid = _sample_true_index(achieved, self._sample_uniform(stream, goal_key))
        return Labels(goal, (is_valid & (time <= step)).astype(float))


class AchievedGoals(_HindsightRelabeller):
    """`count` goals that this step achieved or, if `per_trajectory`, that a random step of the trajectory achieved."""

    def _get_step_range(self, time: Array, last: Array) -> tuple[Array, Array]:
        return time, last if self.per_trajectory else time


class FutureGoals(_HindsightRelabeller):
    """`count` goals that this step or a later one of the same episode achieved, per transition or `per_trajectory`."""

    def _get_step_range(self, time: Array, last: Array) -> tuple[Array, Array]:
        return time, last


class DiscountedGoals(FutureGoals):
    """`FutureGoals` in which each later step is `gamma` times as likely as the one before."""

    gamma: float = 0.99

    def _compute_offset(self, count: Array, uniform: Array) -> Array:
        if self.gamma == 1:
            return _to_index(count, uniform)
        steps = jnp.log1p(-uniform * (1 - self.gamma ** count.astype(float))) / jnp.log(self.gamma)
        return jnp.minimum(steps.astype(int), count - 1)


class FinalGoals(_HindsightRelabeller):
    """`count` goals that the trajectory's last step achieved, per transition or `per_trajectory`."""

    def _get_step_range(self, time: Array, last: Array) -> tuple[Array, Array]:
        return last, last


_STRATEGIES = {"future": FutureGoals, "final": FinalGoals, "achieved": AchievedGoals, "random": RandomGoals}


@typed
def hindsight(strategy: str, count: int, random_share: float = 0.0, per_trajectory: bool = False) -> Relabeller:
    """Hindsight experience replay (Andrychowicz et al., 2017): the commanded goal, and `count` relabelled goals.

    Args:
        strategy: `future`, `final`, `achieved`, `random`, or `mixed`, which is `achieved` with `random_share` above 0.
        count: The number of relabelled goals for each transition.
        random_share: The fraction of them that is sampled from the seen goals instead of by `strategy`.
        per_trajectory: Sample once for each trajectory instead of for each transition.
    """
    strategy = resolve_name("relabelling strategy", strategy, [*_STRATEGIES, "mixed"])
    require_positive(count=count)
    require_fraction(random_share=random_share)
    if strategy == "random":
        return Together([Commanded(), RandomGoals(count, per_trajectory)])
    random_count = round(count * random_share)
    if random_count == count or (random_count == 0 and (random_share > 0 or strategy == "mixed")):
        raise UsageError(
            f"random_share={random_share} of {count} relabelled goals rounds to no "
            f"{'achieved' if random_count else 'random'} goals. Change it, or relabel with more goals."
        )
    achieved = _STRATEGIES.get(strategy, AchievedGoals)(count - random_count, per_trajectory)
    return Together([Commanded(), achieved, *([RandomGoals(random_count, per_trajectory)] if random_count else [])])


def _get_episode_bounds(stream: Stream) -> tuple[Integer[Array, "time envs 1"], Integer[Array, "time envs 1"]]:
    """The first and last time index of each transition's trajectory."""
    time, is_last = jnp.arange(len(stream.goal))[:, None, None], ~stream.continues()
    first = jax.lax.cummax(jnp.where(jnp.roll(is_last, 1, axis=0), time, 0))
    return first, jax.lax.cummin(jnp.where(is_last, time, len(time)), reverse=True)


def _to_index(limit: Array, uniform: Array) -> Array:
    """Map `uniform` in [0, 1) to an integer from 0 to `limit - 1`."""
    return jnp.minimum((uniform * limit.astype(float)).astype(int), limit - 1)


def _sample_true_index(mask: Bool[Array, "*batch goals"], uniform: Float[Array, "*batch"]) -> tuple[Array, Array]:
    """A uniformly sampled index at which each `mask` is true, and whether there is one."""
    ranks = jnp.cumsum(mask, axis=-1)
    return (ranks <= _to_index(ranks[..., -1], uniform)[..., None]).sum(axis=-1), ranks[..., -1] > 0
