"""A recurrent trunk, and the handling of its hidden state."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from leo.checks import UsageError, require_positive, typed
from leo.fields import RecurrentObs, strip_hidden_state
from leo.nets.network import Trunk, find_network_modules
from leo.nets.trunks import MLPTrunk
from leo.nets.uvfa import UVFAInput

HiddenState = dict[str, Float[Array, "batch units"]]  # by trunk name; empty for a feedforward agent
_MAX_TIME_SCALE = 64  # the slowest unit's initial time constant, in steps


class _Cell(eqx.Module):
    """One dense layer over the observation, then a GRU."""

    encoder: MLPTrunk
    gru: eqx.nn.GRUCell
    name: str = eqx.field(static=True)

    def __call__(self, recurrent_obs: Any) -> Float[Array, "batch units"]:
        if not isinstance(recurrent_obs, RecurrentObs):
            raise UsageError("This network is recurrent, so its input must come from Memory.attach(obs, state).")
        x, stored = self.encoder(recurrent_obs.obs), recurrent_obs.memory[self.name]
        if recurrent_obs.follows is None:
            return jax.vmap(self.gru)(x, stored)

        def step(state: Array, inputs: list[Array]) -> tuple[Array, Array]:
            x, stored, follows = inputs
            state = jax.vmap(self.gru)(x, jnp.where(follows[:, None], state, stored))
            return state, state

        time_major = [
            y.reshape(-1, recurrent_obs.length, *y.shape[1:]).swapaxes(0, 1) for y in (x, stored, recurrent_obs.follows)
        ]
        return jax.lax.scan(step, time_major[1][0], time_major)[1].swapaxes(0, 1).reshape(stored.shape)


class RecurrentTrunk(Trunk):
    """Wraps a trunk, and adds the hidden state of a GRU to its inputs.

    The GRU's input is the observation without the goal, so its state is valid for all goals, including relabelled ones.

    Args:
        make: Builds the wrapped trunk from an example input.
        example: One input.
        units: The size of the GRU's state.
        name: The key of this GRU's hidden state. It must be unique within an agent.
        dense: As in `MLPTrunk`.
        key: The PRNG key for initialisation.
    """

    cell: _Cell
    trunk: Trunk
    width: int = eqx.field(static=True)

    @typed
    def __init__(
        self,
        make: Callable[[PyTree], Trunk],
        example: PyTree,
        units: int,
        *,
        name: str = "memory",
        dense: bool | None = None,
        key: PRNGKeyArray,
    ) -> None:
        require_positive(units=units)
        encoder_key, gru_key = jax.random.split(key)
        encoder = MLPTrunk(_get_observation(example), units, 1, normalise_inputs=True, dense=dense, key=encoder_key)
        # Chrono initialisation gives the update gates a range of time scales (Tallec and Ollivier, 2018).
        gates = jnp.zeros((3, units)).at[1].set(jnp.log(jnp.linspace(1, _MAX_TIME_SCALE, units)))
        gru = eqx.tree_at(lambda gru: gru.bias, eqx.nn.GRUCell(units, units, key=gru_key), gates.ravel())
        self.cell, self.trunk = _Cell(encoder, gru, name), make((example, jnp.zeros(units)))
        self.width = self.trunk.width

    @typed
    def __call__(self, inputs: PyTree) -> Float[Array, "batch {self.width}"]:
        return self.trunk((strip_hidden_state(inputs), self.cell(_get_observation(inputs))))

    @typed
    def track(self, inputs: PyTree) -> Self:
        recurrent_obs = _get_observation(inputs)
        encoder = self.cell.encoder.track(recurrent_obs)
        trunk = self.trunk.track((strip_hidden_state(inputs), recurrent_obs.memory[self.cell.name]))
        return eqx.tree_at(lambda module: (module.cell.encoder, module.trunk), self, (encoder, trunk))


class Memory(eqx.Module):
    """The recurrent cells of an agent or policy. Without any, hidden states are empty and `attach` returns `obs`.

    Start an episode from `init`. At each step pass `attach(obs, state)` to the agent, and to `step` for the next state.
    """

    cells: list[_Cell]

    def __init__(self, agent: PyTree) -> None:
        self.cells = find_network_modules(agent, _Cell)
        if len({cell.name for cell in self.cells}) < len(self.cells):
            raise UsageError("The agent has several recurrent trunks. Give each a distinct name.")

    def init(self, batch: int) -> HiddenState:
        """The hidden state at the start of an episode."""
        return {cell.name: jnp.zeros((batch, cell.gru.hidden_size)) for cell in self.cells}

    def step(self, recurrent_obs: PyTree) -> HiddenState:
        """The next hidden state, given the result of `attach`."""
        return {cell.name: cell(recurrent_obs) for cell in self.cells}

    @staticmethod
    def attach(obs: PyTree, state: HiddenState) -> PyTree:
        """Combine `obs` and the hidden `state` into the agent's input."""
        return RecurrentObs(obs, state) if state else obs

    @staticmethod
    def clear(state: HiddenState, ended: Bool[Array, " batch"]) -> HiddenState:
        """Reset the hidden `state` to zero where `ended`."""
        return {name: jnp.where(ended[:, None], 0, x) for name, x in state.items()}


def _get_observation(inputs: PyTree) -> PyTree:
    return inputs.obs if isinstance(inputs, UVFAInput) else inputs
