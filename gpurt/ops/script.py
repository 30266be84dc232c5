"""A sequence of launches, worked out once on placeholders and then replayed on each call's arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpurt.dtypes import DType
from gpurt.jit.build import Variant
from gpurt.layout import Ints
from gpurt.ops.specs import Spec
from gpurt.runtime import buffers, copies, elementwise
from gpurt.runtime.arrays import Array
from gpurt.runtime.buffers import Buffer
from gpurt.runtime.devices import Device
from gpurt.runtime.ordering import Usage
from gpurt.runtime.streams import Stream

_NOWHERE = 1 << 60  # a placeholder's address: aligned, and in no memory


class _View(NamedTuple):
    slot: int
    offset: int
    shape: Ints
    strides: Ints
    dtype: DType

    def of(self, memory: Sequence[tuple[Buffer, int]]) -> Array:
        buffer, address = memory[self.slot]
        return Array(buffer, address + self.offset, self.shape, self.strides, self.dtype)


class Script:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.notes: dict[str, None] = {}  # for explain(), each once
        self._inputs: list[Array] = []
        self._scratch: list[Array] = []
        self._reused: dict[str, int] = {}  # places in that list
        self._steps: list[tuple[Callable[..., None], list[_View | None]]] = []

    def placeholder(self, spec: Spec) -> Array:
        buffer = Buffer(self.device, _NOWHERE, 0, self, Usage())
        return Array(buffer, _NOWHERE + spec.misalignment, spec.shape, spec.strides, spec.dtype)

    def take(self, inputs: Sequence[Array]) -> None:
        """These placeholders stand for the arrays that ``run`` will be given."""
        self._inputs = list(inputs)

    def scratch(self, shape: Ints, dtype: DType, zeroed: bool = False) -> Array:
        """An array in C order that lives for one run."""
        self._scratch.append(self.placeholder(Spec.dense(shape, dtype)))
        if zeroed:
            self.do(_zero, self._scratch[-1])
        return self._scratch[-1]

    def reused(self, name: str, shape: Ints, dtype: DType) -> Array:
        """Scratch in the same memory as all other of this name."""
        if name not in self._reused:
            self._reused[name] = len(self._scratch)
            self.scratch(shape, dtype)
        slot, spec = self._reused[name], Spec.dense(shape, dtype)
        array = Array(self._scratch[slot]._buffer, _NOWHERE, shape, spec.strides, dtype)
        self._scratch[slot] = max(self._scratch[slot], array, key=lambda each: each.nbytes)
        return array

    @property
    def scratch_bytes(self) -> int:
        return sum(array.nbytes for array in self._scratch)

    def do(self, step: Callable[..., None], *arrays: Array | None, note: str = "") -> None:
        """Each run calls ``step(*arrays, stream=stream)``, with the real views that these stand for."""
        self._steps.append((step, [None if array is None else self._locate(array) for array in arrays]))
        if note:
            self.notes[note] = None

    def elementwise(self, variant: Variant, *arrays: Array | None, reduces: bool = False) -> None:
        self.do(lambda *real, stream: elementwise.launch(variant, real, stream, reduces=reduces), *arrays)

    def fill(self, array: Array, number: float) -> None:
        self.do(lambda real, stream: copies.assign_number(real, number, stream), array)

    def run(self, inputs: Sequence[Array], stream: Stream) -> None:
        memory = [(array._buffer, array._ptr) for array in inputs]
        memory += [buffers.obtain(stream, each.nbytes, "scratch") for each in self._scratch]
        for step, views in self._steps:
            step(*[view and view.of(memory) for view in views], stream=stream)

    def _locate(self, array: Array) -> _View:
        slot, whole = next(pair for pair in enumerate(self._inputs + self._scratch) if pair[1]._buffer is array._buffer)
        return _View(slot, array._ptr - whole._ptr, array.shape, array.strides, array._type)


def _zero(dense: Array, stream: Stream) -> None:
    buffers.fill(stream, dense._buffer, dense._ptr, dense.nbytes)
