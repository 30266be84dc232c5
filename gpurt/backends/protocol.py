"""What a back end provides. Streams, events and addresses cross this line as plain integers."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from gpurt.layout import Ints

Dim3: TypeAlias = tuple[int, int, int]

POOL_SHARE = 8  # A pool keeps up to an eighth of the memory idle, and leaves the rest to others.


@dataclass(frozen=True)
class Target:
    """What a kernel may assume of an architecture. It is known without a device."""

    arch: str
    warp_size: int
    shared_bytes: int  # the most that one block can have
    fp8_types: tuple[str, ...]  # those that its matrix unit takes
    matrix_types: tuple[str, ...]  # inputs for which `portable` kernels use its matrix unit
    async_copies: bool  # from global to shared memory


@dataclass(frozen=True)
class DeviceInfo(Target):
    """One device: its architecture, size and limits."""

    name: str
    memory_bytes: int
    multiprocessors: int
    max_threads: int  # in a block
    max_block: Dim3
    max_grid: Dim3


@dataclass(frozen=True)
class Library:
    """A library or compiler that a back end uses: where it is, or why it is not."""

    name: str
    version: str | None = None
    path: str | None = None
    problem: str | None = None
    install: str | None = None


@dataclass(frozen=True)
class Resources:
    """What the compiler gave a kernel. The cpu device reports zeros."""

    registers: int = 0  # for each thread
    spills: int = 0  # bytes for each thread
    shared_bytes: int = 0  # declared statically


@dataclass(frozen=True)
class Compiled:
    binary: bytes  # an ELF file
    log: str
    kernels: Mapping[str, Resources]  # by symbol


class Packing(NamedTuple):
    """How a launch's values become a kernel's arguments."""

    codes: str  # for the struct module, with all padding spelled out
    offsets: Ints  # of each parameter among those bytes


class TensorMap(NamedTuple):
    """How TMA sees an array: up to five axes, innermost first, moved in boxes that are swizzled for their width."""

    itemsize: int
    extents: Ints
    strides: Ints  # in bytes; the innermost axis is contiguous
    box: Ints  # the extents of one transfer, and 1 on any further axes
    steps: Ints = ()  # the traversal strides within a box, and 1 on any further axes
    # An im2col map has the lower and upper corners of its bounding box, as offsets from the first and the last pixel
    # on each spatial axis. Its box is then (channels, pixels).
    corners: tuple[Ints, Ints] | None = None
    swizzled: bool = True
    rounds_to_tf32: bool = False  # wgmma itself would truncate float32.


class Compiler(Protocol):
    def identity(self, arch: str) -> str:
        """Its version and options: all that decides its output besides the sources."""

    def compile(self, source: str, headers: Mapping[str, str], arch: str) -> Compiled: ...


class Function(Protocol):
    """A loaded kernel."""

    max_threads: int

    def launch(self, *values: Any) -> None:
        """Takes the grid's three sizes, the block's three, the shared bytes, the stream, and what its Packing packs."""

    def resident_blocks(self, threads: int, shared: int) -> int:
        """How many blocks one multiprocessor runs at once."""


class Driver(Hashable, Protocol):
    """One device. Any thread may call it, and it leaves that thread's current device as it was."""

    info: DeviceInfo

    def synchronize(self) -> None: ...

    def call_library(self, function: Callable[..., int], *args: Any) -> int:
        """Call into a vendor's library with this device current, in a way that aborts no capture."""

    def on_device(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function with this device current. It is quicker than ``call_library``, but only for launches."""

    def allocate(self, nbytes: int, stream: int) -> int: ...
    def free(self, address: int, stream: int) -> None: ...
    def allocate_pinned(self, nbytes: int) -> int: ...
    def free_pinned(self, address: int) -> None: ...
    def trim(self) -> None:
        """Return the pool's unused memory to the system."""

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None: ...
    def fill(self, target: int, byte: int, nbytes: int, stream: int) -> None: ...

    def create_stream(self, priority: int) -> int: ...
    def destroy_stream(self, stream: int) -> None: ...
    def synchronize_stream(self, stream: int) -> None: ...
    def owns_stream(self, stream: int) -> bool: ...
    def wait(self, stream: int, event: int) -> None: ...

    def record(self, stream: int, timed: bool) -> int:
        """Return a new event, recorded at the present end of the stream."""

    def destroy_event(self, event: int) -> None: ...
    def synchronize_event(self, event: int) -> None: ...
    def has_passed(self, event: int) -> bool: ...
    def elapsed_ms(self, start: int, end: int) -> float: ...

    def is_capturing(self, stream: int) -> bool: ...
    def begin_capture(self, stream: int) -> None: ...
    def end_capture(self, stream: int) -> int:
        """Return a graph that is ready to launch."""

    def launch_graph(self, graph: int, stream: int) -> None: ...
    def destroy_graph(self, graph: int) -> None: ...

    def load_module(self, binary: bytes) -> int: ...
    def unload_module(self, module: int) -> None: ...
    def function(self, module: int, symbol: str, packing: Packing) -> Function: ...


class Backend(Protocol):
    """A back end's package. Importing one loads no vendor library."""

    NAME: str
    DLPACK_DEVICE: int
    DLPACK_DEFAULT_STREAM: int | None  # how DLPack spells stream 0

    @property
    def COMPILER(self) -> Compiler: ...  # noqa: N802

    def target(self, arch: str) -> Target | None:
        """Return None if the name is not one of this vendor's."""

    def has_hardware(self) -> bool:
        """Whether the system shows such a device, usable or not."""

    def device_count(self) -> int:
        """Raises DeviceError, with the cause and the remedy, if the back end cannot start."""

    def open(self, index: int) -> Driver: ...

    def device_of(self, address: int) -> int | None:
        """The index of the device that holds this address, if one does."""

    def library(self, name: str) -> Library:
        """Load one of the vendor's libraries, such as ``cublasLt``."""

    def libraries(self) -> list[Library]: ...
