"""An op's result: its arrays, and how the caller's ``out`` is checked."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.layout import Ints
from gpurt.operands import scaled
from gpurt.operands.scaled import ScaledView
from gpurt.operands.specs import Spec
from gpurt.runtime import Array, Device, Queue, View, copies, importing, views
from gpurt.runtime.arrays import tensors


class Output(Protocol):
    @property
    def parts(self) -> tuple[ArrayOutput, ...]: ...

    def split(self, op: str, out: Any) -> dict[str, Any]:
        """The first parts, or all of them, that ``out`` supplies, by the names that errors give them."""

    def join(self, parts: Sequence[View]) -> Any:
        """The result as a runner takes it."""

    def publisher(self) -> Callable[[Sequence[Array]], Any]:
        """A function that gives the result as the caller gets it."""


class ArrayOutput(NamedTuple):
    shape: Ints
    dtype: DType
    order: Ints | None = None  # of the axes in memory
    may_be: str | None = None  # an input that it may replace in place
    has_type_option: bool = False

    @property
    def spec(self) -> Spec:
        """Its layout when gpurt allocates it."""
        return Spec.dense(self.shape, self.dtype, self.order)

    @property
    def parts(self) -> tuple[ArrayOutput, ...]:
        return (self,)

    def split(self, op: str, out: Any) -> dict[str, Any]:
        return {"out": out}

    def join(self, parts: Sequence[View]) -> View:
        return parts[0]

    def publisher(self) -> Callable[[Sequence[Array]], Any]:
        return operator.itemgetter(0)


class ScaledOutput(NamedTuple):
    """``out`` is a Scaled, whose scale is overwritten too, or an array for the data alone."""

    data: ArrayOutput
    scale_shape: Ints
    block: Ints | None

    @property
    def parts(self) -> tuple[ArrayOutput, ...]:
        if self.data.dtype is dtypes.UINT8:  # MXFP4
            return self.data, ArrayOutput(self.scale_shape, dtypes.UINT8)
        # Products read the scales of many rows at one k, so for blocks within a row those are adjacent.
        in_rows = self.block and len(self.block) == 2 and self.block[0] == 1 and self.scale_shape[1] > 1
        return self.data, ArrayOutput(self.scale_shape, dtypes.FLOAT32, (1, 0) if in_rows else None, may_be="scale")

    def split(self, op: str, out: Any) -> dict[str, Any]:
        out = out.checked(f"{op}: out") if isinstance(out, scaled.ScaledParts) else out
        if not isinstance(out, scaled.Scaled | ScaledView):
            return {"out": out}
        if out.block != self.block:
            raise ValueError(f"{op}: out has blocks of {out.block}, but the result has blocks of {self.block}")
        if scaled.as_factor(out, f"{op}: out").data.dtype is dtypes.FP4_PREPACKED:
            raise TypeError(f"{op}: out is prepacked, and cannot be written; prepack the result afterwards")
        return {"out": out.data, "out's scale": out.scale}

    def join(self, parts: Sequence[View]) -> ScaledView:
        return ScaledView(parts[0], parts[1], self.block)

    def publisher(self) -> Callable[[Sequence[Array]], Any]:
        return scaled.Assembler(self.block)  # type: ignore[return-value]


class TupleOutput(NamedTuple):
    """Several arrays, and ``out`` is a tuple of as many."""

    names: tuple[str, ...]
    parts: tuple[ArrayOutput, ...]

    def split(self, op: str, out: Any) -> dict[str, Any]:
        if not isinstance(out, tuple | list) or len(out) != len(self.parts):
            raise TypeError(f"{op}: out must be a tuple of ({', '.join(self.names)})")
        return {f"out's {name}": each for name, each in zip(self.names, out, strict=True)}

    def join(self, parts: Sequence[View]) -> tuple[View, ...]:
        return tuple(parts)

    def publisher(self) -> Callable[[Sequence[Array]], Any]:
        return tuple


def is_empty(output: Output) -> bool:
    return all(0 in part.shape for part in output.parts)


def checked(op: str, output: Output, out: Any, device: Device) -> dict[str, View]:
    """The parts that ``out`` supplies. Whether they overlap the inputs is left to ``check_overlaps``."""
    found = {}
    for part, (name, given) in zip(output.parts, () if out is None else output.split(op, out).items(), strict=False):
        what = f"{op}: {name}"
        found[name] = array = importing.view(given, what)
        if array.device is not device:
            raise ValueError(f"{what} is on {array.device}, but the operands are on {device}")
        if array.shape != part.shape:
            raise ValueError(f"{what} has shape {array.shape}, but the result has shape {part.shape}")
        if array.dtype is not part.dtype:
            hint = "; change out, or pass out_dtype=" * part.has_type_option
            raise TypeError(f"{what} is {array.dtype}, but the result is {part.dtype}{hint}")
        array.check_writable(what)
        if tensors.tracks_gradient(given):
            raise ValueError(f"{what} requires a gradient, and autograd would not see this write; detach it")
    return found


class Pair(NamedTuple):
    """A given result, and an array that it must not overlap."""

    names: tuple[str, str]
    result: View
    other: View
    is_in_place: bool  # Then they are the same elements, which the op permits.


def pairs(output: Output, given: Mapping[str, View], inputs: Mapping[str, View]) -> Iterator[Pair]:
    others = dict(inputs)
    for part, (name, result) in zip(output.parts, given.items(), strict=False):
        for key, other in others.items():
            may_coincide = key == part.may_be and result.address == other.address
            yield Pair((name, key), result, other, may_coincide and Spec.of(other) == Spec.of(result))
        others[name] = result


def check_overlaps(op: str, output: Output, given: Mapping[str, View], inputs: Mapping[str, View]) -> None:
    for names, result, other, is_in_place in pairs(output, given, inputs):
        if not is_in_place and copies.overlap(result, other):
            raise ValueError(f"{op}: {names[0]} overlaps {names[1]}; give the result memory of its own")


def allocated(output: Output, stream: Queue, given: Sequence[View] = (), purpose: str = "a result") -> list[View]:
    """All the parts: those that are given, and then new ones."""
    missing = output.parts[len(given) :]
    return [*given, *(views.new(stream, part.shape, part.dtype, part.order, purpose) for part in missing)]
