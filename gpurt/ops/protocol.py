"""What an op provides: a problem, its operands, and implementations that make runners for it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol, TypeVar

from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.ops.outputs import Output
from gpurt.ops.specs import Spec
from gpurt.runtime.arrays import Array
from gpurt.runtime.devices import Device
from gpurt.runtime.streams import Stream


class Operands(Protocol):
    def arrays(self) -> dict[str, Array]:
        """Those on the problem's device, by name."""


class Problem(Hashable, Protocol):
    """All that shapes a plan, and so its key."""

    @property
    def device(self) -> Device: ...
    @property
    def output(self) -> Output: ...

    def options(self) -> dict[str, Any]:
        """The op's arguments other than its arrays."""

    def fixed(self) -> dict[str, Any]:
        """What every call of one plan must share, by names that a user knows."""

    def bucket(self) -> object:
        """Problems whose buckets print alike share their tuning."""

    def operands(self, make: Callable[[Spec], Array]) -> Operands:
        """Operands that it describes."""


P = TypeVar("P", bound=Problem)
A = TypeVar("A", bound=Operands)
P_contra = TypeVar("P_contra", contravariant=True)
A_contra = TypeVar("A_contra", contravariant=True)


class Runner(Protocol[A_contra]):
    """One way to compute one problem. It compiles nothing until it is called."""

    name: str  # tells it from the implementation's other runners, in any process
    description: str
    workspace_bytes: int

    def __call__(self, operands: A_contra, out: Any, stream: Stream) -> None: ...


class Implementation(Hashable, Protocol[P_contra, A_contra]):
    """A module or object that can compute an op."""

    NAME: str

    def refusal(self, problem: P_contra) -> str | None:
        """Why it cannot serve this problem, in words that a user can act on."""

    def runners(self, problem: P_contra) -> Iterator[Runner[A_contra]]:
        """Its best guess, and then the autotuner's other candidates."""

    def default_variants(self, target: Target) -> list[Variant]:
        """The kernels that common problems need."""
