"""A finite set of named goals, evaluated on an environment's state."""

import fnmatch
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PyTree, Shaped

from leo.checks import UsageError, resolve_name, suggest, typed
from leo.goals.features import join_features
from leo.goals.space import GoalSpace, join_spaces


class Outcome(eqx.Module):
    """Each goal's result on entering a state. `reward` and `continuation` may be boolean, which saves memory."""

    achieved: Bool[Array, "*batch goals"]
    reward: Shaped[Array, "*batch goals"]
    continuation: Shaped[Array, "*batch goals"]  # multiplies γ; 0 where the goal terminates


@dataclass(frozen=True)
class Predicate:
    """A condition on one state. Combine conditions with `&`, `|` and `~`."""

    condition: Callable[[Any], ArrayLike]

    def __call__(self, state: Any) -> Bool[Array, ""]:
        return jnp.asarray(self.condition(state), bool)

    def __and__(self, other: Callable[[Any], ArrayLike]) -> Predicate:
        return Predicate(lambda state: self(state) & Predicate(other)(state))

    def __or__(self, other: Callable[[Any], ArrayLike]) -> Predicate:
        return Predicate(lambda state: self(state) | Predicate(other)(state))

    def __invert__(self) -> Predicate:
        return Predicate(lambda state: ~self(state))

    def __bool__(self) -> bool:
        raise UsageError("Combine predicates with &, | and ~. Python's and, or and not would silently drop one.")


@dataclass(frozen=True, eq=False, repr=False)
class GoalSet:
    """Named goals. Build one with `of`, `from_predicates` or `from_rewards`, and join two with `+`.

    Attributes:
        names: A unique name for each goal. The part before the first `/` is its family.
        judge: Computes the `Outcome` of one state.
        features: A UVFA's goal input: a pytree with a leading axis of goals. If None, it learns an embedding.
        bounded: Whether all goals are binary: they give reward 1 and terminate, so their values lie in [0, 1].
        impossible: The names of goals that are known to be unachievable.
        space: The continuous space that the goals discretise, if any.
        auxiliary: The names of goals that are learned, but counted in no score.
        bounded_subset: The names of the binary goals in a set that also has real-reward goals. `+` sets it.
    """

    names: tuple[str, ...]
    judge: Callable[[Any], Outcome]
    features: PyTree = None
    bounded: bool = True
    impossible: frozenset[str] = field(default_factory=frozenset)
    space: GoalSpace | None = None
    auxiliary: frozenset[str] = field(default_factory=frozenset)
    bounded_subset: frozenset[str] = field(default_factory=frozenset)

    def __post_init__(self) -> None:
        if not self.names:
            raise UsageError("A goal set needs at least one goal.")
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise UsageError(f"Goal names must be distinct, but these repeat: {', '.join(repeated[:5])}.")
        for leaf in jax.tree.leaves(self.features):
            if np.shape(leaf)[:1] != (len(self),):
                raise UsageError(f"There are {len(self)} goal names, but features of shape {np.shape(leaf)}.")

    @property
    def bounded_mask(self) -> tuple[bool, ...]:
        """For each goal, whether it is binary, so that its value lies in [0, 1]."""
        return tuple(self.bounded or name in self.bounded_subset for name in self.names)

    @staticmethod
    @typed
    def of(names: Sequence[str], achieved: Callable[[Any], ArrayLike], features: PyTree = None) -> "GoalSet":
        """Build binary goals. `achieved` maps a state to one boolean per goal, and `features` is as in `GoalSet`."""

        def judge(state: Any) -> Outcome:
            is_achieved = jnp.asarray(achieved(state), bool)
            return Outcome(is_achieved, is_achieved, ~is_achieved)

        return GoalSet(tuple(names), judge, features)

    @staticmethod
    @typed
    def from_predicates(predicates: Mapping[str, Callable[[Any], ArrayLike]]) -> "GoalSet":
        """Build a binary goal for each entry of `predicates`, which maps names to conditions on the state."""
        predicates = dict(predicates)

        def evaluate_predicate(name: str, state: Any) -> Array:
            result = jnp.asarray(predicates[name](state), bool)
            if result.size != 1:
                raise UsageError(f"Goal {name!r} must return one boolean, but returns shape {result.shape}.")
            return result.reshape(())

        return GoalSet.of(
            list(predicates), lambda state: jnp.stack([evaluate_predicate(name, state) for name in predicates])
        )

    @staticmethod
    @typed
    def from_rewards(
        names: Sequence[str],
        reward: Callable[[Any], ArrayLike],
        continuation: Callable[[Any], ArrayLike] | None = None,
        achieved: Callable[[Any], ArrayLike] | None = None,
        features: PyTree = None,
    ) -> "GoalSet":
        """Build real-reward goals. Each function maps the state after a step to one number per goal.

        Args:
            names: A unique name for each goal.
            reward: The rewards.
            continuation: Factors in [0, 1] that multiply γ. By default the goals never terminate.
            achieved: Which goals count as a success. Without it the goals are `auxiliary`, so they have a return but no
                success rate, and hindsight relabelling treats a positive reward as achieved.
            features: As in `GoalSet`.
        """

        def judge(state: Any) -> Outcome:
            rewards = jnp.asarray(reward(state), float)
            return Outcome(
                achieved=rewards > 0 if achieved is None else jnp.asarray(achieved(state), bool),
                reward=rewards,
                continuation=jnp.ones_like(rewards, bool) if continuation is None else jnp.asarray(continuation(state)),
            )

        auxiliary = frozenset(names if achieved is None else ())
        return GoalSet(tuple(names), judge, features, bounded=False, auxiliary=auxiliary)

    @typed
    def outcome(self, state: Any) -> Outcome:
        """Every goal's reward and continuation on entering `state`."""
        outcome = self.judge(state)
        for leaf in jax.tree.leaves(outcome):
            if leaf.shape != (len(self),):
                raise UsageError(f"There are {len(self)} goal names, but the goal function returns shape {leaf.shape}.")
        return outcome

    @typed
    def achieved(self, state: Any) -> Bool[Array, " goals"]:
        """Which goals are achieved in `state`."""
        return self.outcome(state).achieved

    @typed
    def index(self, name: str) -> int:
        """The index of the goal `name`, ignoring case."""
        return self.names.index(resolve_name("goal", name, self.names))

    @typed
    def matching(self, *patterns: str) -> list[int]:
        """The indices of the goals that match any of the names or shell-style `patterns`, ignoring case."""
        return match(self.names, *patterns)

    @typed
    def select(self, *patterns: str) -> "GoalSet":
        """The goals that match any pattern, such as `inventory/*`, in their current order."""
        indices = np.array(self.matching(*patterns), int)
        names, mask = tuple(self.names[i] for i in indices), self.bounded_mask
        return GoalSet(
            names,
            lambda state: jax.tree.map(lambda x: x[indices], self.outcome(state)),
            jax.tree.map(lambda x: x[indices], self.features),
            impossible=self.impossible.intersection(names),
            space=self.space and self.space.select(indices),
            auxiliary=self.auxiliary.intersection(names),
            **_get_bounded_fields(names, [mask[i] for i in indices]),
        )

    @typed
    def predicate(self, pattern: str) -> Predicate:
        """The condition that any goal which matches `pattern` is achieved."""
        matches = np.array(self.matching(pattern))
        return Predicate(lambda state: self.achieved(state)[matches].any())

    def __add__(self, other: GoalSet) -> GoalSet:
        """Concatenate two sets. Each goal keeps its kind, its features and its cell in a continuous space."""

        def judge(state: Any) -> Outcome:
            return jax.tree.map(_concatenate, self.outcome(state), other.outcome(state))

        sizes = len(self), len(other)
        return GoalSet(
            self.names + other.names,
            judge,
            join_features(self.features, other.features, sizes),
            impossible=self.impossible | other.impossible,
            space=join_spaces(self.space, other.space, sizes),
            auxiliary=self.auxiliary | other.auxiliary,
            **_get_bounded_fields(self.names + other.names, self.bounded_mask + other.bounded_mask),
        )

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"GoalSet({len(self)} goals: {', '.join(self.names[:3])}{', ...' if len(self) > 3 else ''})"


def match(names: Sequence[str], *patterns: str) -> list[int]:
    """`GoalSet.matching`, for a sequence of names."""
    indices: set[int] = set()
    for pattern in patterns:
        matches = (
            [names.index(pattern)]
            if pattern in names
            else [i for i, name in enumerate(names) if fnmatch.fnmatchcase(name.lower(), pattern.strip().lower())]
        )
        if not matches:
            raise UsageError(f"No goal matches {pattern!r}. {suggest(pattern, list(names))}")
        indices.update(matches)
    return sorted(indices)


def family(name: str) -> str:
    """The part of a goal's name before its first `/`."""
    return name.partition("/")[0]


def _get_bounded_fields(names: Sequence[str], mask: Sequence[bool]) -> dict[str, Any]:
    """The fields of a `GoalSet` whose `bounded_mask` is `mask`."""
    return {"bounded": all(mask), "bounded_subset": frozenset(() if all(mask) else itertools.compress(names, mask))}


def _concatenate(first: Array, second: Array) -> Array:
    return jnp.concatenate([first, second], dtype=first.dtype if first.dtype == second.dtype else float)
