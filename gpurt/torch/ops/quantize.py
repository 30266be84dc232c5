"""quantize on tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

import gpurt
from gpurt import layout
from gpurt.dtypes import DTypeLike
from gpurt.operands import mxfp4
from gpurt.operands.scaled import ScaledParts
from gpurt.torch import calls
from gpurt.torch.operations import is_direct, operation


def quantize(x: Tensor, dtype: DTypeLike, *, block: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
    """Run ``gpurt.quantize`` on ``x``, to an fp8 ``dtype`` or "mxfp4", and return the tensors (data, scale).

    In fp8 the data has ``x``'s shape, and there is a float32 scale for each ``block``, or just one. In MXFP4 both are
    uint8: [..., k/2] and [..., k/32] for ``x`` [..., k]. It raises what ``gpurt.quantize`` does, and ValueError if
    gradients are enabled and ``x`` requires one.
    """
    fp8_type = None if isinstance(dtype, str) and dtype == mxfp4.NAME else calls.as_dtype(dtype)
    if dtype is None:
        raise TypeError('quantize: dtype is None; pass an fp8 type or "mxfp4"')
    if is_direct((x,)):
        return calls.run(_quantize, x, fp8_type, block)
    calls.tensor(x, "quantize: x")
    if torch.is_grad_enabled():
        calls.refuse_gradient(x, "quantize: x")
    return _op(x, fp8_type, block)


def _quantize(x: Tensor, fp8_type: torch.dtype | None, block: Sequence[int] | None) -> tuple[Tensor, Tensor]:
    block = None if block is None else layout.as_ints(block, "quantize: block")
    data, scale = _results(x, fp8_type, block)
    out = ScaledParts(data, scale, block if fp8_type else "mxfp4.mT")
    gpurt.quantize(x, fp8_type or mxfp4.NAME, block=block, out=out)
    return data, scale


# Without an fp8 type, the result is MXFP4.
_op = operation("quantize", "(Tensor x, ScalarType? fp8_type, int[]? block) -> (Tensor, Tensor)")(_quantize)


@_op.fake
def _results(x: Tensor, fp8_type: torch.dtype | None, block: Sequence[int] | None) -> tuple[Tensor, Tensor]:
    if fp8_type is None:
        *rows, k = x.shape or (0,)
        data = x.new_empty((*rows, k // 2), dtype=torch.uint8)
        return data, data.new_empty((*rows, k // mxfp4.BLOCK))
    pairs = zip(x.shape, block or (), strict=False)
    grid = [layout.ceil_div(size, extent if extent > 0 else max(size, 1)) for size, extent in pairs]
    data = torch.empty_like(x, dtype=fp8_type)
    if block and len(grid) == 2 and block[0] == 1:  # ScaledOutput lays them out alike, and says why.
        return data, x.new_empty_strided(grid, (1, grid[0]), dtype=torch.float32)
    return data, x.new_empty(grid, dtype=torch.float32)
