"""What an op provides: a problem, its operands, and implementations that make runners for it.

The same code plans a real call and a traced one, in which sizes are Symbols; see symbols.py and tracing.py.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.operands import Spec
from gpurt.operands.outputs import Output
from gpurt.runtime import Device, Queue, View


class Operands(Protocol):
    def arrays(self) -> dict[str, View]:
        """The operands that are on the problem's device, by name."""


class Problem(Hashable, Protocol):
    """All that shapes a plan. It is a NamedTuple of plain values and other tuples, so that it can hold Symbols."""

    @property
    def device(self) -> Device: ...
    @property
    def output(self) -> Output: ...

    def options(self) -> dict[str, Any]:
        """Every argument of ``describe`` but its arrays. A Plan passes them again on each call."""

    def fixed(self) -> dict[str, Any]:
        """What every call of one Plan must share, by names that a user knows."""

    def bucket(self) -> object:
        """Problems whose buckets print alike share their tuning."""

    def operands(self, make: Callable[[Spec], View]) -> Operands:
        """Operands that it describes, for the autotuner and for dry runs."""

    def __str__(self) -> str:
        """The problem in a few words, for ``Plan.explain`` and the log."""


P = TypeVar("P", bound=Problem)
A = TypeVar("A", bound=Operands)
A_contra = TypeVar("A_contra", contravariant=True)


class Runner(Protocol[A_contra]):
    """One way to compute one problem. It compiles nothing until it is called.

    Text that shows a size must be made on demand, since printing a Symbol pins it.
    """

    @property
    def name(self) -> str:
        """What tells it from the implementation's other runners, in any process."""

    @property
    def description(self) -> str:
        """What ``Plan.explain`` says of this runner, before the notes that a dry run collects."""

    def __call__(self, operands: A_contra, out: Any, stream: Queue) -> None: ...


@dataclass(frozen=True, eq=False)
class Implementation(Generic[P, A]):
    """One way to compute an op. Its reasons continue a sentence that starts with its name."""

    name: str
    runners: Callable[[P], Iterable[Runner[A]]]  # its best guess, and then the autotuner's other candidates
    refusal: Callable[[P], str | None] = lambda problem: None  # why it cannot serve, in words that a user can act on
    default_variants: Callable[[Target], list[Variant]] = lambda target: []  # the kernels that common problems need
    reservation: Callable[[P], str | None] = lambda problem: None  # why it should not serve unless it is asked for
    deferral: Callable[[P], str | None] = lambda problem: None  # why a later one is a better guess until it is tuned
    only_on_request: bool = False
    is_traceable: bool = True  # False if its runners need real memory or values, and so must run afresh on each call
    # Whether the vendor's library does the work. `gpurt check` gives such a time beside the others.
    is_vendor_library: bool = field(default=False, kw_only=True)
