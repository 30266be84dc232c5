"""matmul on tensors. Its derivatives are matmuls too."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack, overload

import torch
from torch import Tensor

import gpurt
from gpurt.dtypes import DTypeLike
from gpurt.torch import calls, factors
from gpurt.torch.factors import Factor, FactorLike
from gpurt.torch.operations import operation


class _Options(TypedDict, total=False):
    bias: Tensor | None
    activation: str | None
    c: Tensor | None
    alpha: complex
    beta: complex
    out_scale: Tensor | float | None
    precision: str
    impl: str | None


@overload
def matmul(a: FactorLike, b: FactorLike, *, out_dtype: None = None, **options: Unpack[_Options]) -> Tensor: ...
@overload
def matmul(
    a: FactorLike, b: FactorLike, *, out_dtype: DTypeLike, **options: Unpack[_Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
def matmul(
    a: FactorLike,
    b: FactorLike,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    c: Tensor | None = None,
    alpha: complex = 1,
    beta: complex = 0,
    out_dtype: DTypeLike = None,
    out_scale: Tensor | float | None = None,
    precision: str = "highest",
    impl: str | None = None,
) -> Any:
    """Run ``gpurt.matmul`` on ``a`` [..., m, k] and ``b`` [..., k, n], with gradients for both, ``bias`` and ``c``.

    A quantized operand is a Scaled, (data, scale) or (data, scale, block) in fp8, or (blocks, scales, "mxfp4") for
    weights [..., k, n]. The result is a tensor [..., m, n], or (data, scale) with an fp8 ``out_dtype``.

    It raises what ``gpurt.matmul`` does. It also raises ValueError if a quantized operand requires a gradient, or if
    any operand does and the result is fp8.
    """
    is_unscaled = out_scale is None and (out_dtype is None or calls.as_dtype(out_dtype) in calls.FLOATS)
    if is_unscaled and (direct := factors.direct_operands((a, b), bias, c)):
        others = bias, c, None, activation, alpha, beta, out_dtype, precision, impl
        return calls.run(_multiply, calls.CONTIGUOUS, *direct, others)
    left, right = factors.as_factor(a, "matmul: a"), factors.as_factor(b, "matmul: b")
    dtype = calls.as_dtype(out_dtype) or factors.product_type(left.data, right.data)
    if out_scale is not None and not isinstance(out_scale, Tensor):
        out_scale = left.data.new_full((), out_scale, dtype=torch.float32)
    data, scale = _op(*left, *right, bias, c, out_scale, activation, alpha, beta, dtype, precision, impl)
    return (data, scale) if factors.is_fp8(data) else data


@operation(
    "matmul",
    "(Tensor a, Tensor? a_scale, SymInt[]? a_block, Tensor b, Tensor? b_scale, SymInt[]? b_block, Tensor? bias, "
    "Tensor? c, Tensor? out_scale, str? activation, Scalar alpha, Scalar beta, ScalarType out_dtype, str precision, "
    "str? impl) -> (Tensor, Tensor)",
)
def _op(*inputs: Any) -> tuple[Tensor, Tensor]:
    data, scale = _results(*inputs)
    out = factors.operand(data, scale, None) if factors.is_fp8(data) else data
    _multiply(out, factors.operand(*inputs[:3]), factors.operand(*inputs[3:6]), inputs[6:])
    return data, scale


def _multiply(out: Any, a: Any, b: Any, others: Sequence[Any]) -> Any:
    bias, c, out_scale, activation, alpha, beta, out_dtype, precision, impl = others
    options = {"activation": activation, "alpha": alpha, "beta": beta, "out_dtype": out_dtype, "precision": precision}
    return gpurt.matmul(a, b, bias=bias, c=c, out_scale=out_scale, out=out, impl=impl, **options)


@_op.fake
def _results(*inputs: Any) -> tuple[Tensor, Tensor]:
    """The result, and its scale, which is empty unless the result is fp8."""
    a, b = Factor(*inputs[:3]).shape, Factor(*inputs[3:6]).shape
    batches = ([1] * (max(len(a), len(b)) - max(len(each), 2)) + each[:-2] for each in (a, b))
    batch = [second if first == 1 else first for first, second in zip(*batches, strict=True)]
    data = inputs[0].new_empty((*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ())), dtype=inputs[12])
    return data, data.new_empty(() if factors.is_fp8(data) else 0, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    a, b, (bias, c, _, *ctx.options) = Factor(*inputs[:3]), Factor(*inputs[3:6]), inputs[6:]
    if factors.is_fp8(output[0]):
        raise ValueError("matmul: an operand requires a gradient, which an fp8 result cannot pass on; detach it")
    a.check_gradient("matmul: a")
    b.check_gradient("matmul: b")
    ctx.blocks = a.block, b.block
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*a[:2], *b[:2], bias, c)


def _backward(ctx: Any, d_out: Tensor, d_scale: Tensor) -> tuple[Tensor | None, ...]:
    *saved, bias, c = ctx.saved_tensors
    a, b = Factor(saved[0], saved[1], ctx.blocks[0]), Factor(saved[2], saved[3], ctx.blocks[1])
    activation, alpha, beta, _, *choices = ctx.options
    if activation:  # Its input is computed again, and not kept.
        before = _op(*a, *b, bias, c, None, None, alpha, beta, d_out.dtype, *choices)[0]
        is_relu = activation.strip().lower() == "relu"
        aten = torch.ops.aten
        d_out = d_out.where(before > 0, 0) if is_relu else aten.gelu_backward(d_out, before, approximate="tanh")

    wanted = factors.product_type(a.data, b.data)
    incoming = d_out.float() if wanted is torch.float32 else d_out
    if b.data.ndim == 1:
        b, incoming = _as_row(b).mT, incoming.unsqueeze(-1)
    if a.data.ndim == 1:
        a, incoming = _as_row(a), incoming.unsqueeze(-2)

    def plain(left: Factor, right: Factor, dtype: torch.dtype) -> Tensor:
        return _op(*left, *right, None, None, None, None, _conjugate(alpha), 0, dtype, *choices)[0]

    def product(left: Factor, right: Factor, shape: Sequence[int]) -> Tensor:
        if incoming.dtype is not wanted:
            return factors.mixed_product(plain, left, right).sum_to_size(shape).to(wanted)
        is_summed = max(left.data.ndim, right.data.ndim) > 2 and incoming.shape[:-2] != shape[:-2]
        return plain(left, right, _sum_type(wanted) if is_summed else wanted).sum_to_size(shape).to(wanted)

    gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        gradients[0] = product(Factor(incoming), _adjoint(b), a.data.shape).view_as(saved[0])
    if ctx.needs_input_grad[3]:
        if b.data.ndim == 2 and a.scale is None and _can_merge_rows(a.data) and _can_merge_rows(incoming):
            # One product serves the whole batch.
            a, incoming = Factor(a.data.flatten(0, -2)), incoming.flatten(0, -2)
        gradients[3] = product(_adjoint(a), Factor(incoming), b.data.shape).view_as(saved[2])
    if ctx.needs_input_grad[6]:
        gradients[6] = _summed(d_out, bias.shape).to(bias.dtype)
    if ctx.needs_input_grad[7]:
        gradients[7] = (_summed(d_out, c.shape) * _conjugate(beta)).to(c.dtype)
    return tuple(gradients)


def _can_merge_rows(matrices: Any) -> bool:
    """A DTensor can merge its leading axes only if the first is split evenly and the others are whole."""
    placements = getattr(matrices, "placements", ())
    if any(each.is_shard(axis) for each in placements for axis in range(1, matrices.ndim - 1)):
        return False
    ranks = math.prod(matrices.device_mesh.size(i) for i, each in enumerate(placements) if each.is_shard(0))
    return bool(matrices.shape[0] % ranks == 0)


def _sum_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _summed(d_out: Tensor, shape: Sequence[int]) -> Tensor:
    """The gradient of an addend that was broadcast from ``shape``. Its type may have more range than ``d_out``'s."""
    padded = [1] * (d_out.ndim - len(shape)) + list(shape)
    axes = [axis for axis, extent in enumerate(padded) if extent == 1]
    wide = _sum_type(d_out.dtype)
    return (d_out.sum(axes, dtype=wide) if axes else d_out.to(wide)).reshape(shape)


def _as_row(vector: Factor) -> Factor:
    scale = vector.scale if vector.scale is None or vector.block is None else vector.scale[None]
    return Factor(vector.data[None], scale, vector.block and [1, *vector.block])


def _conjugate(number: complex) -> complex:
    return number.conjugate() if isinstance(number, complex) else number  # It may be symbolic.


def _adjoint(factor: Factor) -> Factor:
    return (Factor(factor.data.conj_physical()) if factor.data.is_complex() else factor).mT


_op.differentiate(_save, _backward)
