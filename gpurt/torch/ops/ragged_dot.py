"""ragged_dot on tensors. Its derivatives are ragged dots too."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import gpurt
from gpurt.dtypes import DTypeLike
from gpurt.torch import calls, factors
from gpurt.torch.factors import Factor, FactorLike
from gpurt.torch.operations import operation


def ragged_dot(
    lhs: FactorLike,
    rhs: FactorLike,
    group_sizes: Tensor | Sequence[int],
    *,
    bias: Tensor | None = None,
    out_dtype: DTypeLike = None,
    precision: str = "highest",
    impl: str | None = None,
) -> Tensor:
    """Run ``gpurt.ragged_dot`` on ``lhs`` [m, k] and ``rhs`` [g, k, n], with gradients for both and ``bias`` [g, n].

    The arguments and the result [m, n] are that op's. A quantized operand is a Scaled, (data, scale) or (data, scale,
    block) in fp8, or (blocks, scales, "mxfp4") for weights [g, k, n]. It raises what ``gpurt.ragged_dot`` does, and
    ValueError if a quantized operand requires a gradient.
    """
    sizes = (group_sizes, None) if isinstance(group_sizes, Tensor) else (None, list(map(operator.index, group_sizes)))
    if direct := factors.direct_operands((lhs, rhs), sizes[0], bias):
        return calls.run(_multiply, *direct, *sizes, bias, out_dtype, precision, impl)
    left, right = factors.as_factor(lhs, "ragged_dot: lhs"), factors.as_factor(rhs, "ragged_dot: rhs")
    dtype = calls.as_dtype(out_dtype) or factors.product_type(left.data, right.data)
    return _op(*left, *right, *sizes, bias, dtype, precision, impl)


@operation(
    "ragged_dot",
    "(Tensor lhs, Tensor? lhs_scale, SymInt[]? lhs_block, Tensor rhs, Tensor? rhs_scale, SymInt[]? rhs_block, "
    "Tensor? sizes, SymInt[]? listed_sizes, Tensor? bias, ScalarType out_dtype, str precision, str? impl) -> Tensor",
)
def _op(*inputs: Any) -> Tensor:
    return _multiply(factors.operand(*inputs[:3]), factors.operand(*inputs[3:6]), *inputs[6:])


def _multiply(lhs: Any, rhs: Any, sizes: Any, listed: Any, bias: Any, dtype: Any, precision: str, impl: Any) -> Any:
    either, out = (listed or []) if sizes is None else sizes, calls.CONTIGUOUS
    return gpurt.ragged_dot(lhs, rhs, either, bias=bias, out_dtype=dtype, precision=precision, out=out, impl=impl)


@_op.fake
def _result(*inputs: Any) -> Tensor:
    lhs, rhs, (sizes, listed_sizes, _, out_dtype) = Factor(*inputs[:3]).shape, Factor(*inputs[3:6]).shape, inputs[6:10]
    groups = (len(listed_sizes or ()),) if sizes is None else sizes.shape[:1]
    return inputs[0].new_empty((*(groups if len(rhs) == 2 else ()), *lhs[:1], *rhs[-1:]), dtype=out_dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    lhs, rhs, (sizes, ctx.listed_sizes, bias, _, *ctx.options) = Factor(*inputs[:3]), Factor(*inputs[3:6]), inputs[6:]
    lhs.check_gradient("ragged_dot: lhs")
    rhs.check_gradient("ragged_dot: rhs")
    ctx.blocks, ctx.bias_type = (lhs.block, rhs.block), None if bias is None else bias.dtype
    ctx.save_for_backward(*lhs[:2], *rhs[:2], sizes)


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    *saved, sizes = ctx.saved_tensors
    lhs, rhs = Factor(saved[0], saved[1], ctx.blocks[0]), Factor(saved[2], saved[3], ctx.blocks[1])
    wanted, splits_k = factors.product_type(lhs.data, rhs.data), rhs.data.ndim == 2
    incoming = Factor(d_out.float() if wanted is torch.float32 else d_out)

    def plain(left: Factor, right: Factor, dtype: torch.dtype) -> Tensor:
        return _op(*left, *right, sizes, ctx.listed_sizes, None, dtype, *ctx.options)

    def product(left: Factor, right: Factor, dtype: torch.dtype = wanted) -> Tensor:
        if incoming.data.dtype is wanted:
            return plain(left, right, dtype)
        return factors.mixed_product(plain, left, right).to(dtype)

    gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        gradients[0] = product(rhs, incoming.mT).T if splits_k else product(incoming, rhs.mT)
    if ctx.needs_input_grad[3]:
        stored_transposed = not splits_k and rhs.data.stride(1) == 1  # Autograd would copy another order.
        gradients[3] = product(incoming.mT, lhs).mT if stored_transposed else product(lhs.mT, incoming)
    if ctx.needs_input_grad[8]:  # It is the weight gradient of an input that is always one.
        ones = incoming.data.new_ones(1, d_out.shape[0], dtype=wanted)
        gradients[8] = product(Factor(ones), incoming, ctx.bias_type)[:, 0]
    return tuple(gradients)


_op.differentiate(_save, _backward)
