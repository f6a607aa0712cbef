"""Strided convolutions over images."""

from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from leo.fields import Field, as_batch, get_fields, is_sparse
from leo.nets.layers import RELU_GAIN, Activation, orthogonal
from leo.nets.matmul import product
from leo.nets.network import Trunk

_MIN_IMAGE_SIZE = 16  # a smaller uint8 array is probably a symbolic grid
_MAX_FEATURE_MAP_SIZE, _CHANNELS = 12, 32

Maps = Float[Array, "batch height width channels"]


class _PatchConv(eqx.Module):
    """A convolution with stride equal to its kernel size, computed as one matrix product, then LayerNorm and ReLU."""

    weight: Float[Array, "stride*stride*channels out"]
    activation: Activation
    stride: int = eqx.field(static=True)

    def __init__(self, channels: int, out: int, stride: int, key: PRNGKeyArray) -> None:
        self.weight = orthogonal(key, (stride**2 * channels, out), RELU_GAIN)
        self.activation, self.stride = Activation(out, layer_norm=True), stride

    def __call__(self, x: Maps) -> Float[Array, "batch rows columns out"]:
        stride = self.stride
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % stride), (0, -x.shape[2] % stride), (0, 0)])
        batch, rows, columns = len(x), x.shape[1] // stride, x.shape[2] // stride
        patches = x.reshape(batch, rows, stride, columns, -1).swapaxes(2, 3).reshape(batch * rows * columns, -1)
        return self.activation(product(patches, self.weight)).reshape(batch, rows, columns, -1)


class PixelTrunk(Trunk):
    """Wraps a trunk, and encodes each image of its input as a feature map of at most 12×12.

    An image is a `uint8` field of shape [height, width, channels], at least 16 pixels on a side. The first stride is
    the largest number from 4 to 8 that divides both sides, or else 4, to align patches with tiles. The others are 2.

    Args:
        make: Builds the wrapped trunk from an example input.
        example: One input.
        key: The PRNG key for initialisation.
    """

    encoders: dict[int, list[_PatchConv]]  # by the image's field index
    trunk: Trunk
    width: int = eqx.field(static=True)

    def __init__(self, make: Callable[[PyTree], Trunk], example: PyTree, *, key: PRNGKeyArray) -> None:
        shapes = get_image_shapes(example)
        self.encoders = {i: _make_encoder(shape, jax.random.fold_in(key, i)) for i, shape in shapes.items()}
        self.trunk = make(jax.tree.map(lambda x: x[0], _encode_images(self.encoders, as_batch(example))))
        self.width = self.trunk.width

    def __call__(self, inputs: PyTree) -> Float[Array, "batch width"]:
        return self.trunk(_encode_images(self.encoders, inputs))

    def track(self, inputs: PyTree) -> Self:
        return eqx.tree_at(lambda t: t.trunk, self, self.trunk.track(_encode_images(self.encoders, inputs)))


def get_image_shapes(example: PyTree) -> dict[int, tuple[int, ...]]:
    """The shape of each image in one input, by its field index."""
    arrays = {i: x for i, x in enumerate(get_fields(jax.eval_shape(lambda x: x, example))) if not is_sparse(x)}
    shapes = {i: x.shape for i, x in arrays.items() if x.dtype == "uint8" and x.ndim == 3}  # pyright: ignore[reportAttributeAccessIssue]
    return {i: shape for i, shape in shapes.items() if min(shape[:2]) >= _MIN_IMAGE_SIZE}


def _make_encoder(shape: tuple[int, ...], key: PRNGKeyArray) -> list[_PatchConv]:
    height, width, channels = shape
    stride = max((n for n in range(4, 9) if height % n == width % n == 0), default=4)
    layers, side = [_PatchConv(channels, _CHANNELS, stride, key)], -(-max(height, width) // stride)
    while side > _MAX_FEATURE_MAP_SIZE:
        layers, side = [*layers, _PatchConv(_CHANNELS, _CHANNELS, 2, jax.random.fold_in(key, side))], -(-side // 2)
    return layers


def _encode_images(encoders: dict[int, list[_PatchConv]], inputs: PyTree) -> list[Field]:
    encoded = get_fields(inputs)
    for i, layers in encoders.items():
        x = jnp.asarray(encoded[i], float) / 127.5 - 1
        for layer in layers:
            x = layer(x)
        encoded[i] = x
    return encoded
