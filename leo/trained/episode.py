"""Acting on one observation at a time, from Python."""

import functools
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer, PRNGKeyArray, PyTree

from leo.checks import UsageError, require_positive, typed
from leo.fields import describe_structure, require_valid
from leo.storage.arrays import require_same
from leo.trained.actor import Actor, ActorState
from leo.trained.commands import Command, ResolvedCommand, resolve_command

if TYPE_CHECKING:
    from leo.trained.agent import TrainedAgent


class Episode:
    """An agent within one episode, with its hidden state and loop-escape state. `TrainedAgent.episode` creates it."""

    def __init__(self, agent: "TrainedAgent", policy: str | None, loop_escape_steps: int | None = None) -> None:
        self._agent, self._goals = agent, agent.task.goals
        self._make_actor = functools.partial(agent.make_actor, policy, loop_escape_steps)
        self._actor = self._make_actor()
        self._state = self._actor.init(1, self._goals)

    @functools.cached_property
    def _weighted_actor(self) -> Actor:
        return self._make_actor(weighted=True)

    @typed
    def act(self, obs: PyTree, command: Command, key: PRNGKeyArray | None = None) -> Array:
        """Return the action for `obs`, and advance the agent's state. Pass each observation once, in order.

        A stochastic policy is reproducible only with a `key`.
        """
        self._validate(obs)
        key = jax.random.key(np.random.randint(2**31)) if key is None else key
        return self.step(obs, resolve_command(self._goals, command), key)[0]

    @typed
    def compute_values(self, obs: PyTree) -> Float[np.ndarray, " goals"]:
        """Return every goal's value for the next observation, without advancing the agent's state."""
        self._validate(obs)
        return np.array(_compute_values(self._actor, self._state, obs))

    @typed
    def reachable(self, obs: PyTree, count: int = 10) -> dict[str, float]:
        """Return the `count` highest of `compute_values`, by goal name and in descending order."""
        require_positive(count=count)
        values = self.compute_values(obs)
        return {self._goals.names[i]: float(values[i]) for i in np.argsort(-values)[:count]}

    def step(self, obs: PyTree, command: ResolvedCommand, key: PRNGKeyArray) -> tuple[Array, str]:
        """`act` without validation. It also returns the name of the goal that is pursued for `command`."""
        actor = self._actor if command.weights is None else self._weighted_actor
        self._state, action, goal = _act(actor, self._state, obs, command, key)
        return action, self._goals.names[goal]

    def _validate(self, obs: PyTree) -> None:
        try:
            require_same(describe_structure(obs), self._agent.observation_structure, "This")
        except UsageError as error:
            raise UsageError(
                f"Expected one observation, as from task.env.observe(state). {error} "
                "For batches, call policy()(obs, goal, key)."
            ) from None
        require_valid(obs)


@eqx.filter_jit
def _act(
    actor: Actor, state: ActorState, obs: PyTree, command: ResolvedCommand, key: PRNGKeyArray
) -> tuple[ActorState, Array, Integer[Array, ""]]:
    state, action, goal = actor(state, _add_batch_axis(obs), command, jnp.zeros(1, bool), key)
    return state, action[0], goal[0]


@eqx.filter_jit
def _compute_values(actor: Actor, state: ActorState, obs: PyTree) -> Float[Array, " goals"]:
    return actor.compute_values(state.hidden_state, _add_batch_axis(obs))[0]


def _add_batch_axis(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], tree)
