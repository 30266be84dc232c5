"""An operand of a product as a custom op takes it: tensors for its data and scales, and their block."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from gpurt.operands import Scaled, mxfp4
from gpurt.operands.scaled import ScaledParts
from gpurt.runtime import Array
from gpurt.runtime.core.memory import TensorOwner
from gpurt.torch import calls
from gpurt.torch.operations import is_direct

FactorLike: TypeAlias = Tensor | Scaled | tuple[Any, ...]  # (data, scale[, block]) or (blocks, scales, "mxfp4")

MXFP4_NAMES = {torch.uint8: mxfp4.NAME, torch.int8: mxfp4.PREPACKED_NAME}  # by the type of the bytes


class Factor(NamedTuple):
    """MXFP4 is held as a Scaled holds it: the data is bytes, packed along the axis on which the block is 32."""

    data: Tensor
    scale: Tensor | None = None
    block: Sequence[int] | None = None

    @property
    def mT(self) -> "Factor":  # noqa: N802
        scale = self.scale if self.scale is None or not self.scale.ndim else torch.atleast_2d(self.scale).mT
        return Factor(self.data.mT, scale, self.block and [*self.block[:-2], self.block[-1], self.block[-2]])

    @property
    def shape(self) -> list[int]:
        """The shape of the values, of which MXFP4 has two in each byte."""
        shape = [*self.data.shape]
        if axis := _packed_axis(self.data, self.block):
            shape[axis] *= 2
        return shape

    def check_gradient(self, what: str) -> None:
        if is_quantized(self.data):
            calls.refuse_gradient(self.data, f"{what}, in fp8,")
            calls.refuse_gradient(self.scale, f"{what}'s scale")


def as_factor(given: FactorLike, what: str) -> Factor:
    if isinstance(given, Scaled):
        return Factor(_as_tensor(given.data), _as_tensor(given.scale), given.block)
    if not isinstance(given, tuple):
        return Factor(calls.autocast(given, what))
    if len(given) not in (2, 3):
        raise TypeError(f"{what} has {len(given)} parts; pass (data, scale) or (data, scale, block)")
    data, scale = calls.tensor(given[0], f"{what}'s data"), calls.tensor(given[1], f"{what}'s scale")
    block = given[2] if len(given) == 3 else None
    if isinstance(block, str):
        return _mxfp4_weights(data, scale, block, what)
    if data.dtype in MXFP4_NAMES:  # A Factor of these bytes would be read as MXFP4.
        raise TypeError(f'{what}: data is {data.dtype}; pass fp8, or (blocks, scales, "mxfp4") in uint8')
    return Factor(data, scale, block)


def direct_operands(given: tuple[FactorLike, ...], *others: Tensor | None) -> Sequence[Any] | None:
    """The operands as gpurt's ops take them, or None if they or the ``others`` need a dispatch, cast or gradient."""
    if tuple not in map(type, given):
        return given if is_direct(given, *others) else None
    operands: list[Any] = []
    tensors: tuple[Any, ...] = ()
    for each in given:
        if type(each) is tuple and len(each) in (2, 3):
            data, scale, block = (*each, None)[:3]
            if type(block) is str and block not in mxfp4.BYTE_TYPES:
                return None  # The longer path reports it.
            operands.append(ScaledParts(data, scale, tuple(block) if type(block) is list else block))
            tensors += data, scale
        else:
            operands.append(each)
            tensors += (each,)
    return operands if is_direct(tensors, *others) else None


def operand(data: Tensor, scale: Tensor | None, block: Sequence[int] | None) -> Any:
    """A Factor's parts, as gpurt's ops take them."""
    if scale is None:
        return data
    if axis := _packed_axis(data, block):
        name = MXFP4_NAMES[data.dtype]
        return ScaledParts(data, scale, f"{name}.mT") if axis == -1 else ScaledParts(data.mT, scale.mT, name)
    return ScaledParts(data, scale, None if block is None else tuple(block))


def is_quantized(data: Tensor) -> bool:
    return data.itemsize == 1


def is_fp8(data: Tensor) -> bool:
    return data.itemsize == 1 and data.is_floating_point()


def product_type(first: Any, second: Any) -> torch.dtype:
    return first.dtype if not is_quantized(first) else torch.bfloat16 if is_quantized(second) else second.dtype


def mixed_product(product: Callable[..., Tensor], left: Factor, right: Factor) -> Tensor:
    """``product(left, right, float32)`` of a 16-bit operand and an incoming gradient of another type.

    Narrowing the gradient could overflow, vanish or cancel. So each factor is split into bfloat16 terms, which have
    the range of float32, keep 16 bits, and still run on the matrix unit.
    """
    (first, *first_rest), (second, *second_rest) = _bfloat16_terms(left), _bfloat16_terms(right)
    total = product(first, second, torch.float32)
    for pair in [(each, second) for each in first_rest] + [(first, each) for each in second_rest]:
        total = total + product(*pair, torch.float32)
    return total


def _bfloat16_terms(factor: Factor) -> list[Factor]:
    """The factor rounded to bfloat16, and what that rounding leaves out."""
    if factor.data.dtype is torch.bfloat16 or is_quantized(factor.data):
        return [factor]
    rounded = factor.data.bfloat16()
    remainder = (factor.data.float() - rounded).nan_to_num(0, 0, 0)
    return [Factor(rounded), Factor(remainder.bfloat16())]


def _mxfp4_weights(blocks: Tensor, scales: Tensor, name: str, what: str) -> Factor:
    """The [..., k, n] weights that a checkpoint's two tensors stand for."""
    if name not in mxfp4.BYTE_TYPES:
        raise ValueError(f'{what} has the format {name!r}; pass "mxfp4", or the extents of a block')
    if MXFP4_NAMES.get(blocks.dtype) != name:
        raise TypeError(f"{what}'s blocks are {blocks.dtype}, but {name}'s are {mxfp4.BYTE_TYPES[name]}")
    if min(blocks.ndim, scales.ndim) < 2:
        raise ValueError(f"{what} has blocks {tuple(blocks.shape)} and scales {tuple(scales.shape)}; each needs rows")
    if blocks.ndim > scales.ndim and blocks.shape[-1] == mxfp4.BLOCK_BYTES:
        blocks = blocks.flatten(-2)
    return Factor(blocks, scales, mxfp4.block(scales.ndim)).mT


def _packed_axis(data: Tensor, block: Sequence[int] | None) -> int | None:
    """The axis along which MXFP4 is packed, -1 or -2, or None for any other type."""
    if data.dtype not in MXFP4_NAMES or not block or mxfp4.BLOCK not in block[-2:]:
        return None
    return -1 if block[-1] == mxfp4.BLOCK else -2


def _as_tensor(array: Array) -> Tensor:
    """A view of a tensor that requires a gradient requires one too, so that it is refused and not lost."""
    owner = array.internal.memory.owner
    return from_dlpack(array).requires_grad_(type(owner) is TensorOwner and owner.tensor.requires_grad)
