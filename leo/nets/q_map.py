"""Q-map's network: from an observed map to a map of Q-values, with each cell as a goal."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from leo.checks import UsageError, require_positive, typed
from leo.fields import as_batch, get_fields, get_sample_shape, to_dense
from leo.nets import convolution
from leo.nets.all_goals import AllGoalsNetwork
from leo.nets.bounded import INITIAL_VALUE, Bounded, add_real_offset, get_output_init, simplify_bounded
from leo.nets.layers import RELU_GAIN, Activation, HiddenLayers, Linear, orthogonal

_NEIGHBOR_OFFSETS = ((0, 1), (2, 1), (1, 0), (1, 2))  # above, below, left and right, in a map padded by 1


class QMap(AllGoalsNetwork):
    """A convolutional network with an output channel for each action. The goals are the cells, in row-major order.

    One 3×3 convolution and `layers - 1` 1×1 convolutions compute each cell's initial logits and the cost of entering it
    from each side. `propagate_values` follows. All goals share the weights, so the network generalises to new maps.

    Args:
        example: One observation, whose fields must all be maps of one size.
        num_goals: The number of goals: the maps' height times their width.
        num_actions: The number of actions.
        width: Channels in each convolution.
        layers: The number of convolutions.
        reach: The number of propagation steps. By default, the maps' height plus their width.
        layer_norm: Whether LayerNorm comes before each ReLU.
        bounded: As in `AllGoalsQ`.
        initial_value: As in `AllGoalsQ`.
        key: The PRNG key for initialisation.
    """

    kernel: Float[Array, "9 channels width"]
    activation: Activation
    stack: HiddenLayers
    outputs: Linear
    costs: Linear
    real_offset: Float[Array, ""] | None
    reach: int = eqx.field(static=True)
    bounded: Bounded = eqx.field(static=True)

    @typed
    def __init__(
        self,
        example: PyTree,
        num_goals: int,
        num_actions: int,
        width: int = 32,
        layers: int = 1,
        reach: int | None = None,
        *,
        layer_norm: bool = True,
        bounded: bool | Sequence[bool] = True,
        initial_value: float | None = INITIAL_VALUE,
        key: PRNGKeyArray,
    ) -> None:
        require_positive(width=width, layers=layers)
        shapes, keys = [get_sample_shape(field) for field in get_fields(as_batch(example))], jax.random.split(key, 4)
        if any(len(x) != 3 or x[:2] != shapes[0][:2] or x[0] * x[1] != num_goals for x in shapes):
            raise UsageError(
                "A Q-map needs an observation of maps [height, width, channels], and a goal for each of their cells. "
                f"But the observation's shapes are {shapes}, and there are {num_goals} goals."
            )
        self.bounded, channels = simplify_bounded(bounded), sum(shape[2] for shape in shapes)
        gain, bias, self.real_offset = get_output_init(initial_value, self.bounded)
        self.kernel = orthogonal(keys[0], (9 * channels, width), RELU_GAIN).reshape(9, channels, width)
        self.activation = Activation(width, layer_norm)
        self.stack = HiddenLayers(width, layers - 1, layer_norm, keys[1])
        self.outputs = Linear.create(width, num_actions, gain, keys[2], bias)
        self.costs = Linear.create(width, len(_NEIGHBOR_OFFSETS), 0.01, keys[3])
        self.reach = sum(shapes[0][:2]) if reach is None else reach

    @typed
    def logits(self, obs: PyTree) -> Float[Array, "batch goals actions"]:
        maps = jnp.concatenate([to_dense(field) for field in get_fields(obs)], axis=-1)
        # Standardise each channel, so that a sparse one, such as the agent's position, is as large as the walls.
        maps = (maps - maps.mean(axis=(1, 2), keepdims=True)) / (maps.std(axis=(1, 2), keepdims=True) + 0.05)
        cells = self.stack(self.activation(jax.lax.collapse(convolution.convolve_dense(maps, self.kernel), 0, 3)))
        out, cost = (layer(cells).reshape(*maps.shape[:3], -1).swapaxes(0, 3) for layer in (self.outputs, self.costs))
        logits = jax.lax.collapse(propagate_values(out, jax.nn.softplus(cost), self.reach), 1, 3)
        return add_real_offset(logits.swapaxes(1, 2), self.real_offset, self.bounded).transpose(1, 2, 0)


def propagate_values(
    out: Float[Array, "actions height width batch"], cost: Float[Array, "4 height width batch"], reach: int
) -> Float[Array, "actions height width batch"]:
    """Apply `out[cell] = max(out[cell], out[neighbour] - cost[side, cell])` for all four sides, `reach` times.

    This is a max-plus convolution, as in value iteration networks.
    """
    height, width = out.shape[1:3]

    def step(out: Array, _: None) -> tuple[Array, None]:
        padded = jnp.pad(out, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-jnp.inf)
        for side, (row, column) in enumerate(_NEIGHBOR_OFFSETS):
            candidate = padded[:, row : row + height, column : column + width] - cost[side][None]
            out = jnp.where(candidate > out, candidate, out)
        return out, None

    return jax.lax.scan(step, out, length=reach)[0]
