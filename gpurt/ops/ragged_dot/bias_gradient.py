"""The gradient of a ragged dot's bias, as the weight gradient of a single input that is always one."""

from __future__ import annotations

from gpurt.dtypes import DTypeLike
from gpurt.ops import matrices
from gpurt.ops.operands import FLOATS, Operand, check_type, common_device, present
from gpurt.ops.ragged_dot import ragged_dot, sizes
from gpurt.ops.ragged_dot.sizes import Sizes
from gpurt.runtime import arrays, copies, importing, streams
from gpurt.runtime.arrays import Array
from gpurt.runtime.streams import Stream, StreamLike


def bias_gradient(
    d_out: Operand,
    group_sizes: Sizes,
    *,
    out_dtype: DTypeLike = None,
    stream: StreamLike = None,
    impl: str | None = None,
) -> Array:
    """The sum [g, n] of each group's rows of ``d_out`` [m, n], in float32 and in a fixed order."""
    d_out = importing.view(d_out, "ragged_dot: d_out")
    if d_out.ndim != 2:
        raise ValueError(f"ragged_dot: d_out has shape {d_out.shape}, and must be [m, n]")
    dtype = check_type("ragged_dot: d_out", d_out._type, FLOATS)
    dtype = dtype if out_dtype is None else check_type("ragged_dot: out_dtype", out_dtype, FLOATS)
    counts = sizes.view(group_sizes)
    inputs = present(("d_out", "group_sizes"), (d_out, counts))
    device = common_device("ragged_dot", inputs)
    if not isinstance(counts, Array):
        counts = sizes.checked(counts, len(d_out), "rows", "d_out")
    chosen = streams.resolve(stream, device, [array._buffer for array in inputs.values()])
    out = arrays.new(chosen, (len(counts), d_out.shape[1]), dtype, purpose="a result")
    weighted_sums(d_out, counts, None, out, chosen, impl)
    return out


def weighted_sums(
    rows: Array, group_sizes: Sizes, weights: Array | None, out: Array, stream: Stream, impl: str | None
) -> None:
    """``weights`` is a column, or None for ones."""
    if weights is None:
        weights = matrices.padded(stream, (len(rows), 1), rows._type)
        copies.assign_number(weights, 1, stream)
    each_a_matrix = out._view((len(out), 1, out.shape[1]), (out.strides[0], *out.strides))
    ragged_dot(weights.T, rows, group_sizes, out_dtype=out._type, out=each_a_matrix, stream=stream, impl=impl)
