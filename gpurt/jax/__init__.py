"""gpurt's ragged dot for JAX. It runs inside XLA's programs, on XLA's stream and buffers.

Importing this module raises ModuleNotFoundError if JAX is not installed.
"""

from typing import Any

try:
    import jax
    import jax.numpy as jnp
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"gpurt.jax needs JAX; install gpurt[jax] ({error})", name=error.name) from error

from gpurt import lazy
from gpurt.errors import UnsupportedError

with lazy.importing:
    from gpurt.jax import arguments
    from gpurt.jax.primitive import PRODUCT, Form

__all__ = ["ragged_dot"]


def ragged_dot(
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: jax.typing.DTypeLike | None = None,
    group_offset: jax.Array | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """Multiply each group of rows of ``lhs`` [m, k] by its own matrix of ``rhs`` [g, k, n], giving [m, n].

    It takes the place of ``jax.lax.ragged_dot``, and has derivatives of any order in ``lhs`` and ``rhs``. Each of those
    is bfloat16, float16, float32 or fp8. The integers ``group_sizes`` [g] split the rows in order. A negative size
    counts as 0, groups are clipped at the last row, and rows past the last group are zero.

    The result has the wider operand's type, unless ``preferred_element_type`` is given. As in JAX, float32 may use TF32
    unless ``precision`` is HIGHEST. It raises TypeError or ValueError for bad arguments, and UnsupportedError unless
    ``group_offset`` and ``out_sharding`` are None.
    """
    if group_offset is not None:
        raise UnsupportedError("ragged_dot: group_offset is not supported; slice the operands instead")
    if out_sharding is not None:
        raise UnsupportedError("ragged_dot: out_sharding is not supported; call it inside jax.shard_map")
    arguments.check_arrays(lhs=lhs, rhs=rhs, group_sizes=group_sizes)
    preferred = None if preferred_element_type is None else jnp.dtype(preferred_element_type)
    return _jitted(lhs, rhs, group_sizes, arguments.precision_of(precision), preferred)


def _trace(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, precision: str, preferred: Any) -> jax.Array:
    arguments.check_shapes(lhs.shape, rhs.shape, sizes.shape)
    dtype = arguments.result_type(lhs.dtype, rhs.dtype, sizes.dtype, preferred)
    operands = arguments.on_the_same_shards(lhs=lhs, rhs=rhs, group_sizes=sizes)
    return PRODUCT.bind(*operands, form=Form.FORWARD, dtype=dtype, precision=precision)


# An eager call is then checked and compiled only once for each shape.
_jitted = jax.jit(_trace, static_argnames=("precision", "preferred"), inline=True)
