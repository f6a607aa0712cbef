"""The recipes' optimizer chain, and the gradient transformations that Optax lacks."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from leo import backend
from leo.checks import UsageError, require_positive, resolve_name, typed
from leo.nets import AllGoalsHead, Trunk, product
from leo.nets.network import find_modules

_COVARIANCE_DECAY = 0.95  # per refresh
_MAX_UNREDUCED_SIZE = 4096
OPTIMIZERS = ("adam", "radam", "soap")


@typed
def make_optimizer(
    name: str = "soap",
    learning_rate: float = 4e-3,
    *,
    eps: float = 1e-10,
    weight_decay: float = 0.02,
    max_grad_norm: float = 0.0,
    refresh: int = 10,
) -> optax.GradientTransformation:
    """Gradient clipping, an adaptive optimizer and decoupled weight decay, as one transformation.

    Args:
        name: `adam`, `radam` or `soap`.
        learning_rate: The learning rate.
        eps: Adam's epsilon. It is small because the mean over many goals shrinks each goal's gradient.
        weight_decay: Applies to weight matrices and kernels, and not to biases or normalisation parameters.
        max_grad_norm: Clip gradients to this global norm. 0 disables clipping.
        refresh: As in `soap`.
    """
    constructors = {"adam": optax.adam, "radam": optax.radam, "soap": partial(soap, refresh=refresh)}
    optimizer = constructors[resolve_name("optimizer", name, OPTIMIZERS)](learning_rate, eps=eps)
    if weight_decay:
        mask = partial(jax.tree.map_with_path, _is_weight)
        optimizer = optax.chain(optimizer, optax.add_decayed_weights(-learning_rate * weight_decay, mask))
    return optax.chain(clip_norm(max_grad_norm), optimizer) if max_grad_norm else optimizer


@typed
def clip_norm(limit: float) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm` as a multiplication, which XLA fuses into the optimizer, unlike a division."""

    def clip(grads: PyTree, params: PyTree) -> PyTree:
        return optax.tree.scale(limit / jnp.maximum(_compute_norm(grads), limit), grads)

    return optax.stateless(clip)


def _compute_norm(grads: PyTree) -> Float[Array, ""]:
    if backend.uses_cpu_kernels():
        return optax.tree.norm(grads)
    # One reduction over all vectors and row sums replaces one or two kernels for each array.
    squares = [
        jnp.square(x).sum(axis=-1) if x.size > _MAX_UNREDUCED_SIZE else jnp.square(x) for x in jax.tree.leaves(grads)
    ]
    return jnp.sqrt(jnp.concatenate([x.ravel() for x in squares]).sum())


class _Preconditioner(NamedTuple):
    covariance: Float[Array, "width width"]
    basis: Float[Array, "width width"]  # its columns track the covariance's eigenvectors


class _SoapState(NamedTuple):
    adam: Any  # Adam's state for the list of rotated gradients
    preconditioners: list[_Preconditioner | None]


@typed
def soap(
    learning_rate: float = 4e-3,
    width: int | None = None,
    b1: float = 0.9,
    b2: float = 0.99,
    eps: float = 1e-10,
    refresh: int = 10,
) -> optax.GradientTransformation:
    """One-sided SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight's gradient covariance.

    Hidden units are strongly correlated, so Adam learns slowly along all but a few of their combinations. A step costs
    two products with a `width × width` matrix for each weight, which suits minibatches of 512 samples or more.

    The rotated axis is a matrix's first, or else an array's last, if its length is the width of one of the network's
    trunks or heads. Any other matrix has its shorter axis rotated. Biases and convolution kernels get plain Adam.

    Args:
        learning_rate: The learning rate.
        width: Rotate only axes of this length.
        b1: As in Adam.
        b2: As in Adam.
        eps: As in Adam.
        refresh: Steps between basis updates. Each takes a QR decomposition for each weight, which is slow on a GPU.
    """
    require_positive(refresh=refresh)
    adam = optax.scale_by_adam(b1, b2, eps)

    def init(params: PyTree) -> _SoapState:
        sizes = _get_rotated_sizes(params, width)
        preconditioners = [_Preconditioner(jnp.zeros((size, size)), jnp.eye(size)) if size else None for size in sizes]
        return _SoapState(adam.init(jax.tree.leaves(params)), preconditioners)

    def update(grads: PyTree, state: _SoapState, params: PyTree = None) -> tuple[PyTree, _SoapState]:
        arrays, structure = jax.tree.flatten(grads)
        state = jax.lax.cond(state.adam.count % refresh == 0, lambda: _update_bases(arrays, state), lambda: state)
        updates, moments = adam.update(_rotate(arrays, [x and x.basis for x in state.preconditioners]), state.adam)
        updates = _rotate(updates, [x and x.basis.T for x in state.preconditioners])
        return structure.unflatten(updates), _SoapState(moments, state.preconditioners)

    return optax.chain(optax.GradientTransformation(init, update), optax.scale(-learning_rate))  # pyright: ignore[reportArgumentType]


def _is_weight(path: tuple, x: Array) -> bool:
    """Whether `x` is a weight matrix or kernel. A bias can have several axes too, as the all-goals head's has."""
    return x.ndim > 1 and jax.tree_util.keystr(path[-1:], simple=True) != "bias"


def _get_rotated_sizes(params: PyTree, width: int | None) -> list[int]:
    """The length of the axis to rotate in each array, or 0."""
    trunks, heads = find_modules(params, Trunk), find_modules(params, AllGoalsHead)
    widths = [width] if width else [trunk.width for trunk in trunks] + [head.weight.shape[-1] for head in heads]

    def get_size(path: tuple, x: Array) -> int:
        if not _is_weight(path, x):
            return 0
        default = min(x.shape) if x.ndim == 2 and not width else 0
        return next((size for size in widths if x.shape[_get_rotated_axis(x, size)] == size), default)

    if not any(sizes := [get_size(*leaf) for leaf in jax.tree.leaves_with_path(params)]):
        missing = f"an axis of length {width}. Leave the width out" if width else "two axes. Use Adam"
        raise UsageError(f"SOAP would rotate nothing, since no weight has {missing}.")
    return sizes


def _get_rotated_axis(x: Array, width: int) -> int:
    return 0 if x.ndim == 2 and len(x) == width else x.ndim - 1


def _rotate(arrays: Any, rotations: list[Array | None]) -> list[Array]:
    def rotate(x: Array, rotation: Array) -> Array:
        if _get_rotated_axis(x, len(rotation)) == 0:
            return product(rotation.T, x)
        return product(x.reshape(-1, len(rotation)), rotation).reshape(x.shape)

    return [x if rotation is None else rotate(x, rotation) for x, rotation in zip(arrays, rotations, strict=True)]


def _update_bases(grads: list[Array], state: _SoapState) -> _SoapState:
    """Advance each basis by one power iteration, and transform Adam's moments to the new basis."""
    matmul = partial(jnp.matmul, precision="highest")  # TF32 would lose the small eigenvalues

    def power_iterate(old: _Preconditioner, grad: Array) -> _Preconditioner:
        vectors = jnp.moveaxis(grad, _get_rotated_axis(grad, len(old.basis)), -1).reshape(-1, len(old.basis))
        covariance = _COVARIANCE_DECAY * old.covariance + matmul(vectors.T, vectors)
        iterate = matmul(covariance, old.basis) / (jnp.abs(covariance).max() + jnp.finfo(grad.dtype).tiny)
        # The added term keeps the directions in which every gradient has been zero.
        return _Preconditioner(covariance, jnp.linalg.qr(iterate + 1e-6 * old.basis)[0])

    updated = [old and power_iterate(old, grad) for old, grad in zip(state.preconditioners, grads, strict=True)]
    pairs = zip(state.preconditioners, updated, strict=True)
    basis_changes = [old.basis.T @ new.basis if old and new else None for old, new in pairs]
    mu, nu = _rotate(state.adam.mu, basis_changes), _rotate(state.adam.nu, jax.tree.map(jnp.square, basis_changes))
    return _SoapState(state.adam._replace(mu=mu, nu=nu), updated)
