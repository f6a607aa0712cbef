"""Matrix products, in float32 or with their operands rounded to bfloat16."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from leo import backend

product_dtype = jax.make_user_context("float32")
"""Code that is traced under `with product_dtype("bfloat16"):` multiplies in bfloat16, and still sums in float32."""


def product(a: Float[Array, "rows inner"], b: Float[Array, "inner columns"]) -> Float[Array, "rows columns"]:
    """`a @ b`, and its gradients, in the `product_dtype`."""
    return a @ b if product_dtype.value == "float32" else _multiply_bfloat16(a, b)


def _multiply(a: Array, b: Array) -> Array:
    # The barrier keeps a transpose out of the product, which a CPU would then run at under half the speed.
    left = a.astype(jnp.bfloat16)
    left = jax.lax.optimization_barrier(left) if backend.uses_cpu_kernels() else left
    return jnp.matmul(left, b.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


def _forward(a: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
    return _multiply(a, b), (a, b)


def _backward(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    # JAX's own rule would leave the cotangent in float32, and so multiply in float32.
    a, b = residuals
    return _multiply(cotangent, b.T).astype(a.dtype), _multiply(a.T, cotangent).astype(b.dtype)


_multiply_bfloat16 = jax.custom_vjp(_multiply)
_multiply_bfloat16.defvjp(_forward, _backward)
