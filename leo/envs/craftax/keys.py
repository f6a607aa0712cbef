"""Faster implementations of JAX's Threefry keys for Craftax's game logic. They give the same numbers.

On a CPU, JAX computes each Threefry hash in a loop of some sixty small kernels, and four in five of the kernels that a
Craftax step runs belong to such loops. Written out in full, the hash fuses into one or two.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl, threefry_prng_impl
from jaxtyping import Array, ArrayLike, PRNGKeyArray, UInt32

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)

_Words = UInt32[Array, " 2"]


def to_unrolled_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """`key` with the unrolled hash."""
    return jax.random.wrap_key_data(jax.random.key_data(key)[:2], impl=_UNROLLED)


def to_threefry_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """`key` with JAX's own hash, as states store it."""
    return jax.random.wrap_key_data(jax.random.key_data(key), impl="threefry2x32")


def hash_paths(key: PRNGKeyArray, paths: list[tuple[int, ...]]) -> UInt32[Array, "2 paths"]:
    """The data of the keys `split(split(key)[path[0]])[path[1]]...` for all `paths`, by one batched hash per level."""
    depth = max(map(len, paths))
    counts = np.array([[*path, *[-1] * (depth - len(path))] for path in paths]).T
    words = [jnp.full(len(paths), word) for word in jax.random.key_data(key)[:2]]
    for count in counts:
        words = [
            jnp.where(count < 0, old, new)
            for old, new in zip(words, _hash(words, count.astype(np.uint32)), strict=True)
        ]
    return jnp.stack(words)


@jax.jit
def _hash(key: _Words | list[Array], count: UInt32[ArrayLike, " *shape"]) -> tuple[Array, Array]:
    """Threefry-2x32 (Salmon et al., 2011) of the 64-bit numbers `count`, which are all below 2**32."""
    words = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    x, y = words[0], words[1] + count
    for group in range(1, 6):
        for bits in _ROTATIONS[1 - group % 2]:
            x = x + y
            y = x ^ (y << bits | y >> 32 - bits)
        x, y = x + words[group % 3], y + words[(group + 1) % 3] + group
    return x, y


def _make_counters(shape: tuple[int, ...]) -> UInt32[Array, " *shape"]:
    return jnp.arange(math.prod(shape), dtype=np.uint32).reshape(shape)


def _split(key: _Words, shape: tuple[int, ...]) -> UInt32[Array, "*shape 2"]:
    return jnp.stack(_hash(key, _make_counters(shape)), axis=-1)


def _bits(key: _Words, width: int, shape: tuple[int, ...]) -> Array:
    if width > 32:
        return threefry_prng_impl.random_bits(key, width, shape)
    return jnp.bitwise_xor(*_hash(key, _make_counters(shape))).astype(f"uint{width}")


_UNROLLED = define_prng_impl(
    key_shape=(2,),
    seed=threefry_prng_impl.seed,
    split=_split,
    random_bits=_bits,
    fold_in=threefry_prng_impl.fold_in,
    name="unrolled_threefry",
    tag="unrolled",
)
