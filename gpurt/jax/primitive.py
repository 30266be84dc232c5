"""The ragged product as a JAX primitive.

Unlike a ``custom_vjp``, a primitive has forward mode too, and JAX transposes it only where a gradient is wanted.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gpurt import dtypes
from gpurt.jax.callback import Form, Launch
from gpurt.operands import Spec

_PRODUCT = Primitive("gpurt_ragged_dot")


def product(
    first: jax.Array, second: jax.Array, sizes: jax.Array, *, form: Form, dtype: Any, precision: str
) -> jax.Array:
    """The operands have been checked, and vary along the same mesh axes."""
    return _PRODUCT.bind(first, second, sizes, form=form, dtype=dtype, precision=precision)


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
        return product(left, right, sizes, form=form, dtype=of.aval.dtype, precision=precision)

    if ad.is_undefined_primal(first):
        by_form = {
            Form.FORWARD: (Form.LHS_GRADIENT, cotangent, second),
            Form.LHS_GRADIENT: (Form.FORWARD, cotangent, second),
            Form.RHS_GRADIENT: (Form.LHS_GRADIENT, second, cotangent),
        }
        return gradient(first, *by_form[form]), None, None
    by_form = {
        Form.FORWARD: (Form.RHS_GRADIENT, first, cotangent),
        Form.LHS_GRADIENT: (Form.RHS_GRADIENT, cotangent, first),
        Form.RHS_GRADIENT: (Form.FORWARD, first, cotangent),
    }
    return None, gradient(second, *by_form[form]), None


def _batch(operands: tuple[jax.Array, ...], axes: tuple[int | None, ...], **options: Any) -> tuple[jax.Array, int]:
    """A loop over the batch, so that an operand which is not mapped is not copied."""
    mapped = {place: jnp.moveaxis(operands[place], axis, 0) for place, axis in enumerate(axes) if axis is not None}

    def one(slices: dict[int, jax.Array]) -> jax.Array:
        return product(*(slices.get(place, operand) for place, operand in enumerate(operands)), **options)

    return jax.lax.map(one, mapped), 0


_PRODUCT.def_abstract_eval(_result)
_PRODUCT.def_impl(_run)
mlir.register_lowering(_PRODUCT, mlir.lower_fun(_run, multiple_results=False))
ad.defjvp(
    _PRODUCT,
    lambda tangent, first, second, sizes, **options: product(tangent, second, sizes, **options),
    lambda tangent, first, second, sizes, **options: product(first, tangent, sizes, **options),
    None,
)
ad.primitive_transposes[_PRODUCT] = _transpose
batching.primitive_batchers[_PRODUCT] = _batch
