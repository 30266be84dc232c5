"""What a back end provides. Streams, events and addresses cross this line as plain integers."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from gpurt.layout import Ints

Dim3: TypeAlias = tuple[int, int, int]

FAST_MATH, LINE_INFO = "--use_fast_math", "-lineinfo"  # Every compiler takes these options, and -std=.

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
    """A device's architecture, size and limits, from ``Device.info``.

    - ``name`` is the product's name, and ``arch`` is its architecture, such as "sm_90a" or "gfx942".
    - ``memory_bytes`` is the size of its memory, and ``multiprocessors`` counts its SMs or compute units.
    - ``warp_size`` is the number of threads in a warp.
    - ``max_threads`` and ``shared_bytes`` are the most threads and shared memory that a block can have.
    - ``max_block`` and ``max_grid`` are the largest extents of a block and of a grid, as (x, y, z).
    - ``fp8_types`` names the fp8 types that its matrix unit takes, and ``matrix_types`` names the input types for which
      the "portable" kernels use that unit.
    - ``async_copies`` says whether those kernels can copy asynchronously from global to shared memory.
    - ``uuid`` and ``pci_bus_id`` identify a GPU, and are None for ``cpu``.
    """

    name: str
    memory_bytes: int
    multiprocessors: int
    max_threads: int  # in a block
    max_block: Dim3
    max_grid: Dim3
    uuid: str | None = None  # The cpu device has neither.
    pci_bus_id: str | None = None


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
    """The resources that the compiler gave a kernel. On ``cpu`` all are zero.

    ``registers`` and ``spills``, in bytes, are for each thread. ``shared_bytes`` is a block's static shared memory.
    """

    registers: int = 0  # for each thread
    spills: int = 0  # bytes for each thread
    shared_bytes: int = 0  # declared statically


@dataclass(frozen=True)
class Compiled:
    binary: bytes  # an ELF file
    log: str
    kernels: Mapping[str, Resources]  # by symbol


class Program(NamedTuple):
    """All that a compiler is given. It reads no other file but the system's and the toolkit's headers."""

    source: str
    headers: Mapping[str, str]  # by the name that includes them
    preamble: str = ""  # It comes before the source's first line.
    file_name: str | None = None  # for messages
    options: tuple[str, ...] = ()
    uses_toolkit: bool = False

    @property
    def text(self) -> str:
        return f"{self.preamble}#line 1\n{self.source}"


class Entry(NamedTuple):
    """What a driver can tell of a kernel in any binary."""

    resources: Resources
    sizes: Ints  # of its parameters


class Grouping(NamedTuple):
    """Which of a launch's blocks must run at the same time, and whether they may run beside the previous kernel's."""

    cluster: Dim3 | None = None
    cooperative: bool = False
    starts_early: bool = False


class Ranges(NamedTuple):
    """Opens and closes this thread's named ranges in a vendor's profiler."""

    push: Callable[[str], object]
    pop: Callable[[], object]


class Packing(NamedTuple):
    """How a launch's values become a kernel's arguments."""

    codes: str  # for the struct module, with all padding spelled out
    offsets: Ints  # of each parameter among those bytes


class TensorMap(NamedTuple):
    """How TMA sees an array: up to five axes, innermost first, moved in boxes, by default swizzled for their width."""

    itemsize: int
    extents: Ints
    strides: Ints  # in bytes; the innermost axis is contiguous
    box: Ints  # the extents of one transfer, and 1 on any further axes
    steps: Ints = ()  # the traversal strides within a box, and 1 on any further axes
    # An im2col map has the lower and upper corners of its bounding box, as offsets from the first and the last pixel
    # on each spatial axis. Its box is then (channels, pixels).
    corners: tuple[Ints, Ints] | None = None
    swizzle: int | None = None  # in bytes, or 0 for none
    element: str = ""  # a dtype's name, or tf32 to round float32; plain bits by default
    # The bytes that L2 fetches on a miss. With 128, a kernel that only streams from memory is up to a tenth faster.
    promotion: int = 256


class Compiler(Protocol):
    has_toolkit: bool  # whether it can read the CUDA toolkit's headers

    def identity(self, arch: str, uses_toolkit: bool = False) -> str:
        """Its version, its options and the toolkit's version: all that decides its output besides the sources."""

    def compile(self, program: Program, arch: str) -> Compiled: ...


class Function(Protocol):
    """A loaded kernel."""

    max_threads: int

    def launch(self, *values: Any) -> None:
        """Takes the grid's three sizes, the block's three, the shared bytes, the stream, and what its Packing packs."""

    def resident_blocks(self, threads: int, shared: int) -> int:
        """How many blocks one multiprocessor runs at once."""

    def grouped(self, grouping: Grouping) -> Callable[..., None]:
        """Like ``launch``, for such launches. Raises UnsupportedError if the device has none."""


class Driver(Hashable, Protocol):
    """One device. Any thread may call it, and it leaves that thread's current device as it was."""

    info: DeviceInfo
    has_tensor_maps: bool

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

    def memory_info(self) -> tuple[int, int]:
        """The free bytes and the total."""

    def reaches(self, peer: Any) -> bool:
        """Whether it can read the memory of another device of its back end without the host."""

    def enable_peer(self, peer: Any) -> None:
        """The driver may refuse, as it does past some number of peers."""

    def copy_from_peer(self, target: int, source: int, nbytes: int, stream: int, peer: Any) -> None: ...

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None: ...
    def fill(self, target: int, byte: int, nbytes: int, stream: int) -> None: ...

    def create_stream(self, priority: int) -> int: ...
    def destroy_stream(self, stream: int) -> None: ...
    def synchronize_stream(self, stream: int) -> None: ...
    def is_idle(self, stream: int) -> bool: ...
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
    def entries(self, module: int) -> Mapping[str, Entry]:
        """The module's kernels, by symbol."""

    def variable(self, module: int, symbol: str) -> tuple[int, int] | None:
        """The address and size of a global variable, if the module has it."""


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

    def image(self, binary: bytes, arch: str) -> bytes:
        """What to load of a user's binary. Raises ValueError if it is cut short, or is not for this architecture."""

    def ranges(self) -> Ranges | None:
        """The profiler's functions that push and pop a range, or None if its library is not installed."""

    def library(self, name: str) -> Library:
        """Load one of the vendor's libraries, such as ``cublasLt``."""

    def libraries(self) -> list[Library]: ...

    def conflicts(self) -> list[str]:
        """What is installed that does not belong together, each with its remedy."""
