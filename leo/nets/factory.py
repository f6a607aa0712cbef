"""The trunk that the recipes use, built from their settings."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from leo.checks import typed
from leo.fields import Field, OneHot, is_sparse
from leo.nets.memory import RecurrentTrunk
from leo.nets.network import Trunk
from leo.nets.pixels import PixelTrunk, get_image_shapes
from leo.nets.trunks import ConvTrunk, MLPTrunk, has_maps


@typed
def make_trunk(
    example: PyTree,
    width: int = 256,
    layers: int = 2,
    *,
    conv_features: int = 0,
    layer_norm: bool = True,
    normalise_inputs: bool = True,
    siren_frequency: float = 0.0,
    thermometer: bool = True,
    strided: bool = True,
    dense: bool | None = None,
    memory: int = 0,
    name: str = "memory",
    key: PRNGKeyArray,
) -> Trunk:
    """An `MLPTrunk` for inputs like `example`, wrapped in the trunks that the options select.

    Args:
        example: One input: an observation, or for a UVFA `goals.join(obs)`.
        width: Units in each dense layer.
        layers: The number of dense layers.
        conv_features: If the input has maps, read them by a `ConvTrunk` with this many channels. 0 flattens them.
        layer_norm: As in `MLPTrunk`.
        normalise_inputs: As in `MLPTrunk`.
        siren_frequency: As in `MLPTrunk`. A `ConvTrunk` has none.
        thermometer: Read ordered categories as an `OrderedTrunk` does.
        strided: Read images as a `PixelTrunk` does.
        dense: As in `MLPTrunk`.
        memory: Units in the state of a `RecurrentTrunk`. 0 disables it.
        name: As in `RecurrentTrunk`.
        key: For the initial weights.
    """

    def make_base_trunk(example: PyTree) -> Trunk:
        options = {"layer_norm": layer_norm, "normalise_inputs": normalise_inputs, "dense": dense}
        if conv_features and has_maps(example):
            return ConvTrunk(example, width, layers, conv_features, **options, key=key)
        return MLPTrunk(example, width, layers, siren_frequency=siren_frequency, **options, key=key)

    def make_ordered_trunk(example: PyTree) -> Trunk:
        return OrderedTrunk(make_base_trunk(_encode_thermometers(example))) if thermometer else make_base_trunk(example)

    def make(example: PyTree) -> Trunk:
        if strided and get_image_shapes(example):
            return PixelTrunk(make_ordered_trunk, example, key=jax.random.fold_in(key, 3))
        return make_ordered_trunk(example)

    if memory:
        return RecurrentTrunk(make, example, memory, name=name, dense=dense, key=jax.random.fold_in(key, 2))
    return make(example)


class OrderedTrunk(Trunk):
    """Another trunk, which gets each ordered `OneHot` as a thermometer code: a 1 for every category up to the index.

    What is learned for a count of 5 then generalises to 6, unlike with one-hot categories.
    """

    trunk: Trunk
    width: int = eqx.field(static=True)

    def __init__(self, trunk: Trunk) -> None:
        self.trunk, self.width = trunk, trunk.width

    def __call__(self, inputs: PyTree) -> Float[Array, "batch width"]:
        return self.trunk(_encode_thermometers(inputs))

    def track(self, inputs: PyTree) -> Self:
        return type(self)(self.trunk.track(_encode_thermometers(inputs)))


def _encode_thermometers(inputs: PyTree) -> PyTree:
    def encode(field: Field) -> Field:
        if not (isinstance(field, OneHot) and field.ordered):
            return field
        index = jnp.asarray(field.index, int)[..., None]
        return (jnp.broadcast_to(jnp.arange(field.size), (*index.shape[:-1], field.size)) <= index).astype(float)

    return jax.tree.map(encode, inputs, is_leaf=is_sparse)
