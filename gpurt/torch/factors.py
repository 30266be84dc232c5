"""An operand of a product as a custom op takes it: tensors for its data and scales, and their block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from gpurt.ops.scaled import Scaled
from gpurt.runtime import frameworks
from gpurt.runtime.arrays import Array
from gpurt.torch import calls

FactorLike: TypeAlias = Tensor | Scaled | tuple[Any, ...]  # (data, scale) or (data, scale, block)


class Factor(NamedTuple):
    data: Tensor
    scale: Tensor | None = None
    block: Sequence[int] | None = None

    @property
    def mT(self) -> Factor:  # noqa: N802
        scale = self.scale if self.scale is None or not self.scale.ndim else torch.atleast_2d(self.scale).mT
        return Factor(self.data.mT, scale, self.block and [*self.block[:-2], self.block[-1], self.block[-2]])

    def operand(self) -> Tensor | Scaled:
        return self.data if self.scale is None else Scaled(self.data, self.scale, self.block)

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


def is_fp8(data: Tensor) -> bool:
    return data.is_floating_point() and data.element_size() == 1


def product_type(first: Tensor, second: Tensor) -> torch.dtype:
    return next((each.dtype for each in (first, second) if not is_fp8(each)), torch.bfloat16)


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
    """Its rounding, and what that leaves out."""
    if factor.data.dtype is torch.bfloat16 or is_fp8(factor.data):
        return [factor]
    rounded = factor.data.bfloat16()
    remainder = (factor.data.float() - rounded).nan_to_num(0, 0, 0)
    return [Factor(rounded), Factor(remainder.bfloat16())]


def _as_tensor(array: Array) -> Tensor:
    """One that has come from a tensor keeps its need of a gradient, so that the need is refused and not lost."""
    source = frameworks.TORCH.source_of(array)
    return from_dlpack(array).requires_grad_(source is not None and source.requires_grad)
