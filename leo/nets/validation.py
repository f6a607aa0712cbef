"""Checks that an agent's networks match its task."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from leo.checks import UsageError
from leo.nets.all_goals import AllGoalsNetwork
from leo.nets.control import AllGoalsControl, Control
from leo.nets.network import find_network_modules
from leo.nets.uvfa import GoalNetwork


def validate_networks(agent: PyTree, bounded_mask: Sequence[bool], num_actions: int, obs: PyTree) -> None:
    """Raise `UsageError` for a network with the wrong output shape, or with a sigmoid on a real-reward goal.

    It runs each network once, so call it under `eqx.filter_eval_shape`.

    Args:
        agent: Any pytree that contains the networks.
        bounded_mask: The task's `goals.bounded_mask`.
        num_actions: The task's number of actions, or of action dimensions.
        obs: A batch of observations, with any hidden state attached.
    """
    batch_size = len(jax.tree.leaves(obs)[0])
    goal = jnp.zeros(batch_size, int)
    all_goals_axes = {"batch": batch_size, "goals": len(bounded_mask), "actions": num_actions}
    for network in find_network_modules(agent, AllGoalsNetwork | GoalNetwork | Control):
        name = type(network).__name__
        _validate_bounded(name, network.bounded, bounded_mask)
        if isinstance(network, AllGoalsNetwork):
            _validate_shape(f"{name}.logits", network.logits(obs).shape, all_goals_axes)
        elif isinstance(network, AllGoalsControl):
            _validate_shape(f"{name}.actor", network.actor(obs).shape, all_goals_axes)
        else:
            method = "logits" if isinstance(network, GoalNetwork) else "act"
            shape = getattr(network, method)(obs, goal).shape
            _validate_shape(f"{name}.{method}", shape, {"batch": batch_size, "actions": num_actions})


def _validate_shape(method: str, shape: tuple[int, ...], axes: dict[str, int]) -> None:
    if shape != tuple(axes.values()):
        raise UsageError(
            f"{method} returns shape {list(shape)}, but the task needs [{', '.join(axes)}] = {list(axes.values())}."
        )


def _validate_bounded(name: str, bounded: bool | Sequence[bool], expected: Sequence[bool]) -> None:
    if np.ndim(bounded) and np.shape(bounded) != (len(expected),):
        raise UsageError(f"{name}.bounded has {np.size(bounded)} entries, but the task has {len(expected)} goals.")
    if (np.asarray(bounded) & ~np.asarray(expected)).any():
        raise UsageError(
            f"{name} applies a sigmoid to goals with real rewards. "
            "Set bounded = False, or bounded = task.goals.bounded_mask."
        )
