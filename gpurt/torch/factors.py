"""An operand of a product as a custom op takes it: tensors for its data and scales, and their block."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from gpurt.operands import Scaled
from gpurt.runtime import Array
from gpurt.runtime.core.memory import TensorOwner
from gpurt.torch import calls

FactorLike: TypeAlias = Tensor | Scaled | tuple[Any, ...]  # (data, scale) or (data, scale, block)


class Factor(NamedTuple):
    data: Tensor
    scale: Tensor | None = None
    block: Sequence[int] | None = None

    @property
    def mT(self) -> "Factor":  # noqa: N802
        scale = self.scale if self.scale is None or not self.scale.ndim else torch.atleast_2d(self.scale).mT
        return Factor(self.data.mT, scale, self.block and [*self.block[:-2], self.block[-1], self.block[-2]])

    def check_gradient(self, what: str) -> None:
        if is_fp8(self.data):
            calls.refuse_gradient(self.data, f"{what}, in fp8,")
            calls.refuse_gradient(self.scale, f"{what}'s scale")


def as_factor(given: FactorLike, what: str) -> Factor:
    if isinstance(given, Scaled):
        return Factor(_as_tensor(given.data), _as_tensor(given.scale), given.block)
    if not isinstance(given, tuple):
        return Factor(calls.autocast(given, what))
    if len(given) not in (2, 3):
        raise TypeError(f"{what} has {len(given)} parts; pass (data, scale) or (data, scale, block)")
    return Factor(calls.tensor(given[0], f"{what}'s data"), calls.tensor(given[1], f"{what}'s scale"), *given[2:])


def operand(data: Tensor, scale: Tensor | None, block: Sequence[int] | None) -> Tensor | Scaled:
    """A Factor's parts, as gpurt's ops take them."""
    return data if scale is None else Scaled(data, scale, block)


def is_fp8(data: Tensor) -> bool:
    return data.itemsize == 1 and data.is_floating_point()


def product_type(first: Any, second: Any) -> torch.dtype:
    return first.dtype if not is_fp8(first) else torch.bfloat16 if is_fp8(second) else second.dtype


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
    if factor.data.dtype is torch.bfloat16 or is_fp8(factor.data):
        return [factor]
    rounded = factor.data.bfloat16()
    remainder = (factor.data.float() - rounded).nan_to_num(0, 0, 0)
    return [Factor(rounded), Factor(remainder.bfloat16())]


def _as_tensor(array: Array) -> Tensor:
    """A view of a tensor that requires a gradient requires one too, so that it is refused and not lost."""
    owner = array.internal.memory.owner
    return from_dlpack(array).requires_grad_(type(owner) is TensorOwner and owner.tensor.requires_grad)
