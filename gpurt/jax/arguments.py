"""Reads ``jax.lax.ragged_dot``'s arguments while JAX traces. An error in a callback would lose its type and place."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

from gpurt import dtypes
from gpurt.errors import UnsupportedError
from gpurt.layout import Ints
from gpurt.operands import FLOATS, check_type
from gpurt.ops.ragged_dot import problem

_FACTORS = (*FLOATS, *dtypes.FP8)
_INTEGERS = [dtype for dtype in dtypes.ALL if dtype.kind in "iu"]
_ALGORITHMS = {"DEFAULT": "tf32", "TF32_TF32_F32": "tf32", "F32_F32_F32": "highest"}


def check_arrays(**operands: Any) -> None:
    for name, operand in operands.items():
        if not isinstance(operand, jax.Array | np.ndarray):
            raise TypeError(f"ragged_dot: {name} is a {type(operand).__name__}; pass a JAX or NumPy array")


def check_shapes(lhs: Ints, rhs: Ints, sizes: Ints) -> None:
    for name, shape, axes in (("lhs", lhs, "mk"), ("rhs", rhs, "gkn"), ("group_sizes", sizes, "g")):
        if len(shape) != len(axes):
            raise ValueError(f"ragged_dot: {name} has shape {shape}, and must be [{', '.join(axes)}]")
    problem.check_shapes(lhs, rhs, None, sizes[0])


def result_type(lhs: Any, rhs: Any, sizes: Any, preferred: Any) -> Any:
    """As in ``lax.dot``, the wider range wins, and then the longer mantissa."""
    check_type("ragged_dot: lhs", lhs, _FACTORS)
    check_type("ragged_dot: rhs", rhs, _FACTORS)
    check_type("ragged_dot: group_sizes", sizes, _INTEGERS)
    if preferred is not None:
        return check_type("ragged_dot: preferred_element_type", preferred, _FACTORS).numpy
    return max(lhs, rhs, key=lambda dtype: (jnp.finfo(dtype).maxexp, jnp.finfo(dtype).nmant))


def precision_of(given: Any) -> str:
    """gpurt's name for a JAX precision. On a GPU, every level below HIGHEST permits TF32."""
    what = "precision"
    if given is None:
        what, given = "jax_default_matmul_precision", jax.config.jax_default_matmul_precision
    name = given.name if isinstance(given, DotAlgorithmPreset) else given
    if isinstance(given, DotAlgorithm) or (isinstance(name, str) and name in DotAlgorithmPreset.__members__):
        if name not in _ALGORITHMS:
            raise UnsupportedError(
                f"ragged_dot: {what} is the algorithm {name}; use a jax.lax.Precision, or {' or '.join(_ALGORITHMS)}"
            )
        return _ALGORITHMS[name]
    try:
        first, second = map(Precision, given if isinstance(given, tuple | list) else (given, given))
    except (TypeError, ValueError):
        raise ValueError(
            f"ragged_dot: {what} is {given!r}; use a jax.lax.Precision, its name such as 'highest', or a pair of those"
        ) from None
    return "highest" if Precision.HIGHEST in (first, second) else "tf32"


def on_the_same_shards(**operands: jax.Array) -> list[jax.Array]:
    """Under ``shard_map`` all must vary along the same mesh axes. The cast is what sums a shared weight's gradient."""
    varying = []
    for name, operand in operands.items():
        kind = jax.typeof(operand)
        spec, manual = kind.sharding.spec, kind.manual_axis_type
        if spec.unreduced or spec.reduced or manual.unreduced or manual.reduced:
            raise UnsupportedError(f"ragged_dot: {name} is {kind}, but reduced and unreduced axes are not supported")
        if any(spec):
            raise UnsupportedError(
                f"ragged_dot: {name} is {kind}, sharded over an explicit mesh axis; call it inside jax.shard_map"
            )
        varying.append(manual.varying)
    mesh_axes = jax.sharding.get_abstract_mesh().axis_names
    every = [axis for axis in mesh_axes if any(axis in axes for axes in varying)]
    missing = [tuple(axis for axis in every if axis not in axes) for axes in varying]
    return [
        jax.lax.pcast(operand, axes, to="varying") if axes else operand
        for operand, axes in zip(operands.values(), missing, strict=True)
    ]
