"""The ragged product as a JAX primitive.

Unlike a ``custom_vjp``, a primitive has forward mode too, and JAX transposes it only where a gradient is wanted.
"""

import enum
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gpurt import dtypes
from gpurt.layout import Ints
from gpurt.operands import Spec
from gpurt.ops.ragged_dot import ragged_dot
from gpurt.runtime import Array, Device, View, importing
from gpurt.runtime.arrays import dlpack
from gpurt.runtime.core.memory import Memory
from gpurt.runtime.core.ordering import Usage

# It binds two factors and the sizes, which have been checked and vary along the same mesh axes.
PRODUCT = Primitive("gpurt_ragged_dot")
_XLA = object()  # stands for the owner of XLA's memory


class Form(enum.Enum):
    """The product and its two gradients. The gradients of each are the other two."""

    FORWARD = enum.auto()  # [m, k] x [g, k, n] -> [m, n]
    LHS_GRADIENT = enum.auto()  # [m, n] x [g, k, n] -> [m, k]
    RHS_GRADIENT = enum.auto()  # [m, k] x [m, n] -> [g, k, n]

    def result_shape(self, first: Ints, second: Ints, sizes: Ints) -> Ints:
        if self is Form.RHS_GRADIENT:
            return sizes[0], first[1], second[1]
        return first[0], second[2 if self is Form.FORWARD else 1]


@dataclass(frozen=True)  # JAX reuses a compiled call if the callbacks are equal.
class Launch:
    """What XLA calls as a program runs. It launches gpurt's kernel on XLA's stream, and returns without waiting."""

    specs: tuple[Spec, ...]  # of the result, both operands and the sizes; a transpose is only their strides
    precision: str

    def __call__(self, context: Any, *buffers: Any) -> None:
        device = importing.dlpack_device(*buffers[0].__dlpack_device__())
        stream = 0 if device.internal.is_host else context.stream  # On the CPU, asking XLA for its stream raises.
        out, lhs, rhs, sizes = (_view(device, *each) for each in zip(buffers, self.specs, strict=True))
        ragged_dot(lhs, rhs, sizes, out_dtype=self.specs[0].dtype, precision=self.precision, out=out, stream=stream)


def _view(device: Device, buffer: Any, spec: Spec) -> Array:
    """XLA has ordered the memory on its stream, and reuses it in that order, so there is nothing to wait for or hold.

    ``importing.view`` would add a wait for the default stream, and an event to hold each buffer until the kernel ends.
    Holding one protects no memory, and its shape points into a call frame that ends with the callback.
    """
    address = dlpack.read(buffer.__dlpack__()).ptr
    memory = Memory(device, address, math.prod(spec.shape) * spec.dtype.itemsize, _XLA, Usage())
    return Array(View(memory, address, spec.shape, spec.strides, spec.dtype))


def _result(first: Any, second: Any, sizes: Any, *, form: Form, dtype: Any, precision: str) -> Any:
    shape = form.result_shape(first.shape, second.shape, sizes.shape)
    whole = first.sharding.update(spec=jax.sharding.PartitionSpec())
    return first.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)


def _run(first: jax.Array, second: jax.Array, sizes: jax.Array, *, form: Form, dtype: Any, precision: str) -> jax.Array:
    shape = form.result_shape(first.shape, second.shape, sizes.shape)
    if 0 in (*first.shape, *second.shape, *sizes.shape):  # An empty buffer may have no address.
        return jnp.zeros(shape, dtype)
    if first.dtype != second.dtype and not _is_fp8(first.dtype) and not _is_fp8(second.dtype):
        first, second = first.astype(jnp.float32), second.astype(jnp.float32)  # No other type holds both.
    out = jax.ShapeDtypeStruct(shape, jnp.float32 if _is_fp8(dtype) else dtype)
    lhs = _spec(first).mT if form is Form.RHS_GRADIENT else _spec(first)
    rhs = _spec(second).mT if form is Form.LHS_GRADIENT else _spec(second)
    launch = Launch((_spec(out), lhs, rhs, _spec(sizes)), precision)
    # Not command_buffer_compatible: XLA's graph would outlive the scratch and counters that the call captured.
    return buffer_callback(launch, out)(first, second, sizes).astype(dtype)


def _is_fp8(dtype: Any) -> bool:
    return dtypes.resolve(dtype) in dtypes.FP8


def _spec(array: Any) -> Spec:
    """XLA gives a callback its buffers in C order."""
    return Spec.dense(array.shape, dtypes.resolve(array.dtype))


def _transpose(cotangent: Any, first: Any, second: Any, sizes: Any, *, form: Form, dtype: Any, precision: str) -> Any:
    if isinstance(cotangent, ad.Zero):
        return None, None, None

    def gradient(of: Any, form: Form, left: jax.Array, right: jax.Array) -> jax.Array:
        return PRODUCT.bind(left, right, sizes, form=form, dtype=of.aval.dtype, precision=precision)

    if form is Form.RHS_GRADIENT:
        by_first, by_second = (Form.LHS_GRADIENT, second, cotangent), (Form.FORWARD, first, cotangent)
    elif form is Form.LHS_GRADIENT:
        by_first, by_second = (Form.FORWARD, cotangent, second), (Form.RHS_GRADIENT, cotangent, first)
    else:
        by_first, by_second = (Form.LHS_GRADIENT, cotangent, second), (Form.RHS_GRADIENT, first, cotangent)
    if ad.is_undefined_primal(first):
        return gradient(first, *by_first), None, None
    return None, gradient(second, *by_second), None


def _batch(operands: tuple[jax.Array, ...], axes: tuple[int | None, ...], **options: Any) -> tuple[jax.Array, int]:
    """A loop over the batch, so that an operand which is not mapped is not copied."""
    mapped = {place: jnp.moveaxis(operands[place], axis, 0) for place, axis in enumerate(axes) if axis is not None}

    def one(slices: dict[int, jax.Array]) -> jax.Array:
        return PRODUCT.bind(*(slices.get(place, operand) for place, operand in enumerate(operands)), **options)

    return jax.lax.map(one, mapped), 0


PRODUCT.def_abstract_eval(_result)
PRODUCT.def_impl(_run)
mlir.register_lowering(PRODUCT, mlir.lower_fun(_run, multiple_results=False))
ad.defjvp(
    PRODUCT,
    lambda tangent, first, second, sizes, **options: PRODUCT.bind(tangent, second, sizes, **options),
    lambda tangent, first, second, sizes, **options: PRODUCT.bind(first, tangent, sizes, **options),
    None,
)
ad.primitive_transposes[PRODUCT] = _transpose
batching.primitive_batchers[PRODUCT] = _batch
