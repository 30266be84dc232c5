"""Runs an implementation's host code without a GPU, to learn its scratch, its copies and its kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gpurt import symbols
from gpurt.jit.build import Variant
from gpurt.operands import Spec
from gpurt.operands.outputs import Output
from gpurt.runtime import Device, Queue, View
from gpurt.runtime.core.allocation import REDZONES
from gpurt.runtime.core.memory import ALIGNMENT, Memory
from gpurt.runtime.core.ordering import UNTRACKED
from gpurt.runtime.core.queue import NUMBERS


class Address:
    """Stands for an address. It can be added to, compared for equality, and asked how it is aligned."""

    __slots__ = ("base", "misalignment", "offset")

    def __init__(self, base: str, misalignment: int = 0, offset: int = 0) -> None:
        self.base, self.misalignment, self.offset = base, misalignment, offset

    def __add__(self, offset: int) -> Address:
        return Address(self.base, self.misalignment, self.offset + offset)

    def __mod__(self, divisor: int) -> int:
        assert ALIGNMENT % divisor == 0, "a script knows no more of an address"
        return (self.misalignment + self.offset) % divisor

    def __eq__(self, other: object) -> bool:
        """Operands that start at the same address share a base."""
        return type(other) is Address and self.base == other.base and self.offset == other.offset


class _Lease:
    """Frees a slot of scratch when the last View of it is dropped, as a real block would be."""

    def __init__(self, slot: int, free: list[int]) -> None:
        self._slot, self._free = slot, free

    def __del__(self) -> None:
        self._free.append(self._slot)


class DryRun(Queue):
    is_dry = True

    def __init__(self, device: Device) -> None:
        self.device, self.handle = device, self.address("handle")
        self.notes: dict[str, None] = {}
        self.variants: dict[Variant, None] = {}
        self.slots: list[int] = []  # the bytes in each piece of scratch
        self._free: list[int] = []
        self._placeholders = self._for_numbers = self._for_libraries = 0

    @staticmethod
    def address(base: str, misalignment: int = 0) -> Any:
        """An Address, which type checkers must take for an integer."""
        return Address(base, misalignment)

    def placeholder(self, spec: Spec) -> View:
        """An array that is laid out so, and has no memory."""
        self._placeholders += 1
        return self.view(f"placeholder{self._placeholders}", spec)

    def result(self, output: Output) -> Any:
        """Placeholders for a result that gpurt allocates, joined as a runner takes them."""
        return output.join([self.placeholder(part.spec) for part in output.parts])

    def view(self, base: str, spec: Spec, writable: bool = True) -> View:
        address = self.address(base, spec.misalignment)
        return View(Memory(self.device, address, 0, self.handle, UNTRACKED), address, *spec[:3], writable)

    @property
    def workspace_bytes(self) -> int:
        return sum(self.slots) - self._for_numbers + self._for_libraries

    def obtain(self, nbytes: int, purpose: str = "scratch") -> Memory:
        """The slot that was freed last, whatever its size, so that every size of call shares its slots alike."""
        if purpose == NUMBERS:  # A Plan does not know which operands will be on the host.
            self._for_numbers += nbytes
        if self._free and purpose != NUMBERS and (self.is_dry or not REDZONES.get()):  # Each piece needs its own bands.
            slot = self._free.pop()
            self.slots[slot] = symbols.maximum(self.slots[slot], nbytes)
        else:
            slot = len(self.slots)
            self.slots.append(nbytes)
        lease = _Lease(slot, [] if purpose == NUMBERS else self._free)
        return Memory(self.device, self.address(f"s{slot}"), nbytes, lease, UNTRACKED)

    def counters(self) -> Memory:
        return Memory(self.device, self.address("counters"), 0, self.handle, UNTRACKED)

    def submit(
        self,
        function: Callable[..., object],
        arguments: Sequence[Any],
        reads: Sequence[Memory],
        writes: Sequence[Memory],
    ) -> None:
        pass

    def evaluate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return None

    def is_capturing(self) -> bool:
        return False

    def note(self, text: str) -> None:
        self.notes[text] = None

    def note_variant(self, variant: Variant) -> None:
        self.variants[variant] = None

    def note_workspace(self, nbytes: int) -> None:
        self._for_libraries = symbols.maximum(self._for_libraries, nbytes)
