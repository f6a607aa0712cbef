"""Evaluates a jaxpr on scalars and deferred arrays. A primitive without a rule runs on ordinary arrays."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array, PRNGKeyArray, UInt32

from leo.envs.craftax import keys
from leo.envs.craftax.fusion.scalars import (
    MAX_SCALARS,
    DeferredArray,
    Scalar,
    ScalarBuilder,
    Value,
    list_indices,
    pack_scalars,
)

_MAX_HASHES = 256
_STAGE_SIZE = 300  # equations
_ELEMENTWISE = {
    *(
        "abs",
        "add",
        "and",
        "bitcast_convert_type",
        "convert_element_type",
        "div",
        "eq",
        "ge",
        "gt",
        "integer_pow",
        "le",
    ),
    *("lt", "max", "min", "mul", "ne", "neg", "not", "or", "rem", "select_n", "shift_right_logical", "sign", "sub"),
}
_REDUCTIONS = {"reduce_sum": lax.add_p, "reduce_and": lax.and_p, "reduce_or": lax.or_p, "reduce_max": lax.max_p}
_REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": lambda x, shape, broadcast_dimensions, **_: np.broadcast_to(
        np.expand_dims(x, [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]), shape
    ),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "reshape": lambda x, new_sizes, dimensions, **_: (x.transpose(dimensions) if dimensions else x).reshape(new_sizes),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "transpose": lambda x, permutation: x.transpose(permutation),
}


def call_fused(function: Callable[..., Any], key: PRNGKeyArray, *arguments: Any) -> Any:
    """`function(key, *arguments)`, rewritten. All of its randomness must come from splitting `key`, a Threefry key."""
    jaxpr, output_shapes = jax.make_jaxpr(function, return_shape=True)(key, *arguments)
    leaves, lanes = jax.tree.leaves(arguments), {}

    def evaluate(hashes: Array, leaves: list[Array]) -> list[Array]:
        interpreter = _Interpreter(hashes, lanes)
        outputs = interpreter.evaluate(jaxpr, [pack_scalars([_Key(())], ()), *map(DeferredArray, leaves)])
        return [interpreter.to_array(output) for output in outputs]

    # Tracing finds which hashes the function needs.
    fused = jax.make_jaxpr(evaluate)(jax.ShapeDtypeStruct((2, _MAX_HASHES), np.uint32), leaves)
    hashes = jnp.pad(keys.hash_paths(key, list(lanes)), [(0, 0), (0, _MAX_HASHES - len(lanes))])
    return jax.tree.unflatten(jax.tree.structure(output_shapes), _evaluate_in_stages(fused, [hashes, *leaves]))


def _evaluate_in_stages(jaxpr: Any, inputs: list[Array]) -> list[Array]:
    """Evaluate with a barrier between stages, since XLA's fusion passes take time quadratic in the size of a fusion."""
    last_use = dict.fromkeys((x for x in jaxpr.jaxpr.outvars if not isinstance(x, Literal)), len(jaxpr.eqns))
    for i, equation in reversed(list(enumerate(jaxpr.eqns))):
        if any(x in last_use for x in equation.outvars):
            for x in equation.invars:
                if not isinstance(x, Literal):
                    last_use.setdefault(x, i)
    values = dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], [*jaxpr.consts, *inputs], strict=True))

    def get_value(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else values[variable]

    live_equations = [
        (i, equation) for i, equation in enumerate(jaxpr.eqns) if any(x in last_use for x in equation.outvars)
    ]
    for start in range(0, len(live_equations), _STAGE_SIZE):
        stage = live_equations[start : start + _STAGE_SIZE]
        for _, equation in stage:
            values.update(zip(equation.outvars, _bind(equation, [get_value(x) for x in equation.invars]), strict=True))
        later = [
            x
            for _, equation in stage
            for x in equation.outvars
            if not x.aval.shape and last_use.get(x, 0) > stage[-1][0]
        ]
        values.update(zip(later, lax.optimization_barrier([values[x] for x in later]), strict=True))
    return [get_value(x) for x in jaxpr.jaxpr.outvars]


def _bind(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    outputs = equation.primitive.bind(*inputs, **equation.primitive.get_bind_params(equation.params))
    return outputs if equation.primitive.multiple_results else [outputs]


@dataclass(frozen=True)
class _Key:
    path: tuple[int, ...]  # the index that it had in each split, from the function's own key


class _Interpreter:
    def __init__(self, hashes: UInt32[Array, "2 lanes"], lanes: dict[tuple[int, ...], int]) -> None:
        self.builder, self.hashes, self.lanes = ScalarBuilder(), DeferredArray(hashes), lanes

    def evaluate(self, jaxpr: Any, inputs: list[Value]) -> list[Value]:
        constants = [DeferredArray(x if isinstance(x, Tracer) else np.asarray(x)) for x in jaxpr.consts]
        values = dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], [*constants, *inputs], strict=True))

        def get_value(variable: Any) -> Value:
            dtype = variable.aval.dtype
            return DeferredArray(np.asarray(variable.val, dtype)) if isinstance(variable, Literal) else values[variable]

        for equation in jaxpr.eqns:
            outputs = self._apply(equation, [get_value(variable) for variable in equation.invars])
            values.update(zip(equation.outvars, outputs, strict=True))
        return [get_value(variable) for variable in jaxpr.jaxpr.outvars]

    def to_array(self, value: Value) -> Any:
        if isinstance(value, np.ndarray) and isinstance(key := value.flat[0], _Key):
            return jax.random.wrap_key_data(jnp.stack(self._read_hash(key.path)), impl="threefry2x32")
        return self.builder.to_array(value)

    def _apply(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name == "jit":
            return self.evaluate(params["jaxpr"], inputs)
        if name == "scan":
            return self._unroll_scan(equation, inputs)
        if name == "unstack":
            return [
                np.take(self.builder.to_scalars(inputs[0]), [i], params["axis"]).squeeze(params["axis"])
                for i in range(len(equation.outvars))
            ]
        if (output := self._rewrite(equation, inputs)) is not None:
            return [output]
        return [DeferredArray(x) for x in _bind(equation, [self.to_array(x) for x in inputs])]

    def _rewrite(self, equation: JaxprEqn, inputs: list[Any]) -> Value | None:
        """The equation's output, or None if no rule covers it."""
        builder, primitive, params = self.builder, equation.primitive, equation.params
        name, aval = primitive.name, equation.outvars[0].aval
        shape: tuple[int, ...] = aval.shape  # pyright: ignore[reportAttributeAccessIssue]
        if name in ("scatter", "scatter-add"):
            return self._scatter(equation, *inputs)
        if name == "select_n" and not inputs[0].shape and _share_base(inputs[1:]):
            return builder.select_arrays(builder.read(inputs[0], ()), inputs[2], inputs[1])
        if np.prod(shape) > MAX_SCALARS:
            return None
        if name in ("slice", "dynamic_slice"):
            return self._slice(params, shape, *inputs)
        if name == "iota":
            return pack_scalars(list(np.indices(shape, params["dtype"])[params["dimension"]].flat), shape)
        if name in ("random_split", "random_bits"):
            paths = [(*inputs[0].item().path, i) for i in range(int(np.prod(shape)))]
            if name == "random_split":
                return pack_scalars([_Key(path) for path in paths], shape)
            words = [builder.apply(lax.xor_p, *self._read_hash(path)) for path in paths]
            return pack_scalars([word.astype(f"uint{params['bit_width']}") for word in words], shape)
        if any(np.prod(x.shape) > MAX_SCALARS for x in inputs):
            return None
        if name in _REARRANGEMENTS:
            return _REARRANGEMENTS[name](*map(builder.to_scalars, inputs), **params)
        if name in _ELEMENTWISE:
            operands = zip(*(np.broadcast_to(builder.to_scalars(x), shape).flat for x in inputs), strict=True)
            return pack_scalars([builder.apply(primitive, *scalars, **params) for scalars in operands], shape)
        if name in (*_REDUCTIONS, "argmax"):
            axes = params["axes"]
            rows = np.moveaxis(builder.to_scalars(inputs[0]), axes, range(-len(axes), 0)).reshape(
                int(np.prod(shape)), -1
            )
            if name == "argmax":
                return pack_scalars([self._argmax(row).astype(params["index_dtype"]) for row in rows], shape)
            combine = functools.partial(builder.apply, _REDUCTIONS[name])
            return pack_scalars([functools.reduce(combine, row) for row in rows], shape)
        return None

    def _unroll_scan(self, equation: Any, inputs: list[Value]) -> list[Value]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        # The scanned inputs and outputs are those that have one more axis outside the body than inside.
        scanned_count = sum(a.aval.ndim != b.ndim for a, b in zip(equation.invars, body.in_avals, strict=True))
        carry_count = sum(a.aval.ndim == b.ndim for a, b in zip(equation.outvars, body.out_avals, strict=True))
        scanned_start = len(inputs) - scanned_count
        constants, carry = inputs[: scanned_start - carry_count], inputs[scanned_start - carry_count : scanned_start]
        scanned, outputs = [self.builder.to_scalars(x) for x in inputs[scanned_start:]], {}
        for i in range(length)[:: -1 if equation.params["reverse"] else 1]:
            results = self.evaluate(body, [*constants, *carry, *(x[i, ...] for x in scanned)])
            carry, outputs[i] = results[:carry_count], [self.builder.to_scalars(x) for x in results[carry_count:]]
        return [*carry, *(np.stack(column) for column in zip(*(outputs[i] for i in range(length)), strict=True))]

    def _slice(self, params: dict[str, Any], shape: tuple[int, ...], operand: Value, *starts: Value) -> Value:
        builder, strides = self.builder, params.get("strides") or (1,) * len(shape)
        if "start_indices" in params:
            corner = [np.int32(i) for i in params["start_indices"]]
        else:  # a dynamic slice is clamped to lie inside the operand
            bounds = zip(starts, operand.shape, shape, strict=True)
            corner = [builder.clamp(builder.read(start, ()), size - length) for start, size, length in bounds]

        def shift(start: Scalar, offset: np.int32, stride: int) -> Scalar:
            return builder.apply(lax.add_p, start, np.int32(offset * stride)) if offset else start

        return pack_scalars(
            [builder.read(operand, tuple(map(shift, corner, i, strides, strict=True))) for i in list_indices(shape)],
            shape,
        )

    def _scatter(self, equation: JaxprEqn, operand: Value, indices: Value, update: Value) -> Value | None:
        """`operand.at[i, j].set(update)` or `.add(update)`, with scalar indices for the leading axes."""
        builder, dims = self.builder, equation.params["dimension_numbers"]
        leading = tuple(range(len(dims.scatter_dims_to_operand_dims)))
        if (
            indices.shape != (len(leading),)
            or not dims.scatter_dims_to_operand_dims == dims.inserted_window_dims == leading
            or update.shape != operand.shape[len(leading) :]
            or np.prod(update.shape) > MAX_SCALARS
            or equation.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
        ):
            return None
        # A clamped index is the very scalar that reads of the same element use, so they need no comparison.
        corner, is_inside = [], np.True_
        for start, size in zip(builder.to_scalars(indices), operand.shape, strict=False):
            corner.append(builder.clamp(start, size - 1))
            is_inside = builder.apply(lax.and_p, is_inside, builder.apply(lax.eq_p, start, corner[-1]))
        for offset in list_indices(update.shape):
            index = (*corner, *offset)
            old, new = builder.read(operand, index), builder.read(update, offset)
            new = builder.apply(lax.add_p, old, new) if equation.primitive.name == "scatter-add" else new
            operand = builder.write(operand, index, builder.select(is_inside, new, old))
        return operand

    def _argmax(self, row: np.ndarray) -> Scalar:
        best, index = row[0], np.int32(0)
        for i in range(1, len(row)):
            is_better = self.builder.apply(lax.gt_p, row[i], best)
            best, index = (
                self.builder.select(is_better, row[i], best),
                self.builder.select(is_better, np.int32(i), index),
            )
        return index

    def _read_hash(self, path: tuple[int, ...]) -> list[Scalar]:
        lane = self.lanes.setdefault(path, len(self.lanes))
        return [self.builder.read(self.hashes, (np.int32(word), np.int32(lane))) for word in range(2)]


def _share_base(versions: list[Any]) -> bool:
    first, *others = versions
    return len(others) == 1 and all(isinstance(x, DeferredArray) for x in versions) and first.base is others[0].base
