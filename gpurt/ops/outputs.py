"""An op's result: how it is allocated, and how the caller's ``out`` is checked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.layout import Ints
from gpurt.ops.operands import Operand
from gpurt.ops.scaled import Scaled
from gpurt.ops.specs import Spec
from gpurt.runtime import arrays, copies, frameworks, importing
from gpurt.runtime.arrays import Array
from gpurt.runtime.devices import Device
from gpurt.runtime.streams import Stream


class Output(Protocol):
    @property
    def is_empty(self) -> bool: ...

    def check(self, op: str, out: Any, device: Device, inputs: Mapping[str, Array]) -> list[Array]:
        """The arrays that ``out`` supplies."""

    def complete(self, given: Sequence[Array], stream: Stream) -> Any:
        """The result, from those arrays and new ones."""


class ArrayOutput(NamedTuple):
    shape: Ints
    dtype: DType
    order: Ints | None = None  # of the axes in memory
    may_be: str | None = None  # an input that it may replace in place
    has_type_option: bool = False

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def spec(self) -> Spec:
        """If gpurt allocates it."""
        return Spec.dense(self.shape, self.dtype, self.order)

    def check(
        self, op: str, out: Operand, device: Device, inputs: Mapping[str, Array], name: str = "out"
    ) -> list[Array]:
        what = f"{op}: {name}"
        array = importing.view(out, what)
        if array.device is not device:
            raise ValueError(f"{what} is on {array.device}, but the operands are on {device}")
        if array.shape != self.shape:
            raise ValueError(f"{what} has shape {array.shape}, but the result has shape {self.shape}")
        if array._type is not self.dtype:
            hint = "; change out, or pass out_dtype=" * self.has_type_option
            raise TypeError(f"{what} is {array._type}, but the result is {self.dtype}{hint}")
        array._check_writable(what)
        if frameworks.TORCH.tracks_gradient(out):
            raise ValueError(f"{what} requires a gradient, and autograd would not see this write; detach it")
        for other, operand in inputs.items():
            in_place = other == self.may_be and operand._ptr == array._ptr and Spec.of(operand) == Spec.of(array)
            if not in_place and copies.overlap(array, operand):
                raise ValueError(f"{what} overlaps {other}; give the result memory of its own")
        return [array]

    def complete(self, given: Sequence[Array], stream: Stream) -> Array:
        return given[0] if given else arrays.new(stream, self.shape, self.dtype, self.order, "a result")


class ScaledOutput(NamedTuple):
    """``out`` is a Scaled, whose scale is overwritten too, or an array for the data alone."""

    data: ArrayOutput
    scale_shape: Ints
    block: Ints | None

    @property
    def _scale(self) -> ArrayOutput:
        return ArrayOutput(self.scale_shape, dtypes.FLOAT32, self.scale_order, may_be="scale")

    @property
    def scale_order(self) -> Ints | None:
        """Products read the scales of many rows at one k, so for blocks within a row those are adjacent."""
        in_rows = self.block and len(self.block) == 2 and self.block[0] == 1 and self.scale_shape[1] > 1
        return (1, 0) if in_rows else None

    @property
    def is_empty(self) -> bool:
        return self.data.is_empty and self._scale.is_empty

    def check(self, op: str, out: Operand | Scaled, device: Device, inputs: Mapping[str, Array]) -> list[Array]:
        if not isinstance(out, Scaled):
            return self.data.check(op, out, device, inputs)
        if out.block != self.block:
            raise ValueError(f"{op}: out has blocks of {out.block}, but the result has blocks of {self.block}")
        data = self.data.check(op, out.data, device, inputs)
        return data + self._scale.check(op, out.scale, device, {**inputs, "out": out.data}, "out's scale")

    def complete(self, given: Sequence[Array], stream: Stream) -> Scaled:
        return Scaled._unchecked(self.data.complete(given, stream), self._scale.complete(given[1:], stream), self.block)


class TupleOutput(NamedTuple):
    """Several arrays, and ``out`` is a tuple of as many."""

    names: tuple[str, ...]
    parts: tuple[ArrayOutput, ...]

    @property
    def is_empty(self) -> bool:
        return all(part.is_empty for part in self.parts)

    def check(self, op: str, out: Any, device: Device, inputs: Mapping[str, Array]) -> list[Array]:
        if not isinstance(out, tuple | list) or len(out) != len(self.parts):
            raise TypeError(f"{op}: out must be a tuple of ({', '.join(self.names)})")
        found: dict[str, Array] = {}
        for name, part, given in zip(self.names, self.parts, out, strict=True):
            (found[f"out's {name}"],) = part.check(op, given, device, {**inputs, **found}, f"out's {name}")
        return list(found.values())

    def complete(self, given: Sequence[Array], stream: Stream) -> tuple[Array, ...]:
        return tuple(given or [part.complete((), stream) for part in self.parts])


def arrays_of(result: Array | Scaled | tuple[Array, ...]) -> list[Array]:
    if isinstance(result, tuple):
        return list(result)
    return [result.data, result.scale] if isinstance(result, Scaled) else [result]
