"""The built-in trunks: dense layers over any pytree observation, with or without a convolution."""

import math
from dataclasses import replace
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from leo import backend
from leo.checks import UsageError, require_positive, typed
from leo.fields import as_batch, get_fields, get_sample_shape
from leo.nets.input_layers import ConvInputLayer, DenseInputLayer, InputLayer, is_worth_gathering
from leo.nets.layers import RELU_GAIN, Activation, HiddenLayers, SineActivation, orthogonal
from leo.nets.matmul import product
from leo.nets.network import Trunk
from leo.nets.normalisation import InputNorm


class MLPTrunk(Trunk):
    """Dense layers over all fields of a pytree, flattened and concatenated.

    Args:
        example: One input, or its shapes.
        width: Units in each layer.
        layers: The number of layers.
        layer_norm: Whether LayerNorm comes before each ReLU.
        normalise_inputs: Whether each input is standardised by an `InputNorm`.
        siren_frequency: Above 0, the first layer is a SIREN layer, which fits sharp functions of a few coordinates.
        dense: Expand sparse fields and multiply, rather than gather. By default, everywhere but on a CPU.
        key: For the initial weights, which are orthogonal.
    """

    readers: list[InputLayer]
    activation: Activation | SineActivation
    stack: HiddenLayers
    width: int = eqx.field(static=True)

    @typed
    def __init__(
        self,
        example: PyTree,
        width: int,
        layers: int,
        *,
        layer_norm: bool = True,
        normalise_inputs: bool = False,
        siren_frequency: float = 0.0,
        dense: bool | None = None,
        key: PRNGKeyArray,
    ) -> None:
        require_positive(width=width, layers=layers)
        first_key, stack_key = jax.random.split(key)
        example_fields = get_fields(as_batch(example))
        sparse = tuple(i for i, field in enumerate(example_fields) if is_worth_gathering(field))
        rest = tuple(i for i in range(len(example_fields)) if i not in sparse)
        dense = not backend.uses_cpu_kernels() if dense is None else dense
        groups = [(gather, positions) for gather, positions in [(not dense, sparse), (False, rest)] if positions]
        sizes = [sum(InputLayer.count_channels(example_fields[i]) for i in positions) for _, positions in groups]
        weights = jnp.split(orthogonal(first_key, (sum(sizes), width), RELU_GAIN), np.cumsum(sizes)[:-1])
        self.readers = [
            DenseInputLayer(weight, InputNorm(len(weight)) if normalise_inputs else None, positions, gather)
            for (gather, positions), weight in zip(groups, weights, strict=True)
        ]
        phase_key = jax.random.fold_in(key, 4)
        self.activation = (
            SineActivation(sum(sizes), width, siren_frequency, phase_key)
            if siren_frequency
            else Activation(width, layer_norm)
        )
        self.stack = HiddenLayers(width, layers - 1, layer_norm, stack_key)
        self.width = width

    @typed
    def __call__(self, inputs: PyTree) -> Float[Array, "batch {self.width}"]:
        return self.apply_hidden_layers(self.apply_input_layers(inputs))

    def apply_input_layers(self, inputs: PyTree) -> Float[Array, "batch width"]:
        """The first layer, before its activation."""
        first, *others = (layer(get_fields(inputs)) for layer in self.readers)
        return sum(others, first)

    def apply_hidden_layers(self, first: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
        """The first activation and all later layers."""
        return self.stack(self.activation(first))

    @typed
    def track(self, inputs: PyTree) -> Self:
        return eqx.tree_at(lambda t: t.readers, self, [layer.track(get_fields(inputs)) for layer in self.readers])


class ConvTrunk(Trunk):
    """A 3×3 convolution of `features` channels over the maps, concatenated with the other fields, then dense layers.

    A map is any field that stands for an array of shape [height, width, channels]. Inputs are normalised per channel.
    The other arguments are those of `MLPTrunk`, except `siren_frequency`.
    """

    convolution: ConvInputLayer
    activation: Activation
    weight: Float[Array, "cells*features width"]
    mlp: MLPTrunk
    width: int = eqx.field(static=True)

    @typed
    def __init__(
        self,
        example: PyTree,
        width: int,
        layers: int,
        features: int,
        *,
        layer_norm: bool = True,
        normalise_inputs: bool = False,
        dense: bool | None = None,
        key: PRNGKeyArray,
    ) -> None:
        require_positive(features=features)
        kernel_key, weight_key, mlp_key = jax.random.split(key, 3)
        dense = not backend.uses_cpu_kernels() if dense is None else dense
        batch = as_batch(example)
        maps = _get_map_shapes(example)
        if len({shape[:2] for shape in maps.values()}) != 1:
            raise UsageError(
                "A convolution needs fields of shape [height, width, channels] that share their height and width, "
                f"but the input's shapes are {[get_sample_shape(field) for field in get_fields(batch)]}."
            )
        channels = sum(shape[-1] for shape in maps.values())
        kernel = jax.nn.initializers.lecun_normal()(kernel_key, (9, channels, features))
        self.convolution = ConvInputLayer(kernel, InputNorm(channels) if normalise_inputs else None, tuple(maps), dense)
        self.activation = Activation(features, layer_norm)
        others = jax.tree.map(lambda x: x[0], self._get_other_fields(batch))
        mlp = MLPTrunk(
            others, width, layers, layer_norm=layer_norm, normalise_inputs=normalise_inputs, dense=dense, key=mlp_key
        )
        # The first dense layer is one orthogonal matrix, stored in parts.
        sizes = [math.prod(next(iter(maps.values()))[:2]) * features, *(len(r.weight) for r in mlp.readers)]
        self.weight, *parts = jnp.split(orthogonal(weight_key, (sum(sizes), width), RELU_GAIN), np.cumsum(sizes)[:-1])
        readers = [replace(layer, weight=part) for layer, part in zip(mlp.readers, parts, strict=True)]
        self.mlp = eqx.tree_at(lambda t: t.readers, mlp, readers)
        self.width = width

    @typed
    def __call__(self, inputs: PyTree) -> Float[Array, "batch {self.width}"]:
        maps = self.convolution(get_fields(inputs))
        features = self.activation(maps.reshape(-1, maps.shape[-1])).reshape(len(maps), -1)
        return self.mlp.apply_hidden_layers(
            product(features, self.weight) + self.mlp.apply_input_layers(self._get_other_fields(inputs))
        )

    @typed
    def track(self, inputs: PyTree) -> Self:
        tracked = self.convolution.track(get_fields(inputs)), self.mlp.track(self._get_other_fields(inputs))
        return eqx.tree_at(lambda t: (t.convolution, t.mlp), self, tracked)

    def _get_other_fields(self, inputs: PyTree) -> list:
        others = [field for i, field in enumerate(get_fields(inputs)) if i not in self.convolution.positions]
        return others or [jnp.zeros((len(jax.tree.leaves(inputs)[0]), 1))]


@typed
def has_maps(example: PyTree) -> bool:
    """Whether an input has fields of shape [height, width, channels], for a `ConvTrunk` to read."""
    return bool(_get_map_shapes(example))


def _get_map_shapes(example: PyTree) -> dict[int, tuple[int, ...]]:
    return {i: shape for i, shape in enumerate(map(get_sample_shape, get_fields(as_batch(example)))) if len(shape) == 3}
