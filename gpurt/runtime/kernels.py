"""Compiled modules, and the launch of their kernels."""

from __future__ import annotations

import functools
import math
import numbers
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from threading import get_ident
from typing import TYPE_CHECKING, Any, TypeAlias

from gpurt import backends, layout
from gpurt.backends.protocol import Dim3, Function, Launch, Resources
from gpurt.bounded import Bounded
from gpurt.errors import UnsupportedError
from gpurt.jit import build
from gpurt.jit.build import Build, Defines, KernelInfo, Variant
from gpurt.runtime import buffers, captures, devices, parameters, streams
from gpurt.runtime.ordering import Ordered, Usage
from gpurt.runtime.resource import Resource
from gpurt.runtime.streams import entered_streams

if TYPE_CHECKING:
    from gpurt.runtime.buffers import Buffer
    from gpurt.runtime.devices import Device, DeviceLike
    from gpurt.runtime.streams import Stream, StreamLike

_KEPT_LAUNCHES = 256  # of a kernel, each with its own grid, block, stream and thread

# A launch, what packs its arguments, and the streams that are known to use the code. Each thread has its own.
_Ready: TypeAlias = "tuple[Launch, Callable[..., None], set[Stream]]"


class _Loaded(Resource):
    def __init__(self, device: Device, binary: bytes) -> None:
        self._driver = device._driver
        self.handle = self._driver.load_module(binary)
        self._opened()

    def _release(self) -> None:
        self._driver.unload_module(self.handle)


class _Code:
    """A binary on a device, loaded at the first launch."""

    def __init__(self, binary: bytes, device: Device | None) -> None:
        self.binary, self.device = binary, device

    @functools.cached_property
    def buffer(self) -> Buffer:
        """Code is memory that launches read, so streams and graphs keep it as they do any other."""
        assert self.device is not None
        loaded, usage = _Loaded(self.device, self.binary), Usage(is_internal=True)
        return buffers.Buffer(self.device, loaded.handle, 0, buffers.Loan(self.device, loaded, usage), usage)


class Kernel:
    """One kernel of a Module."""

    def __init__(self, name: str, info: KernelInfo, code: _Code) -> None:
        self.name = name
        self.resources: Resources = info.resources
        self._info, self._code = info, code
        self._packer, self._offsets = parameters.packer(info.parameters)
        self._usual_values = parameters.UsualArguments(info.parameters).values
        self._ready: Bounded[Any, _Ready] = Bounded(_KEPT_LAUNCHES)

    @functools.cached_property
    def _loaded(self) -> tuple[Function, Buffer]:
        code = self._code.buffer
        return code.device._driver.function(code.ptr, self._info.symbol, self._offsets), code

    def launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *args: Any,
        shared: int = 0,
        stream: StreamLike = None,
    ) -> None:
        """Run ``grid`` blocks of ``block`` threads, with ``shared`` bytes of dynamic shared memory.

        Each argument is checked against its parameter, and converted to it. The launch is ordered
        after other streams' work on its arrays; one passed as a const pointer counts as only read.
        """
        device = self._code.device
        if device is None:
            raise UnsupportedError(f"{self.name} was compiled with arch= and no device; pass device= to launch it")
        try:
            is_default = stream is None and not entered_streams()
            chosen = device._default_stream if is_default else streams.resolve(stream, device)
            launch, pack, users = self._ready[grid, block, shared, chosen._handle, get_ident()]
            if not type(grid) is type(block) is type(shared) is int:  # As a key, 2.0 is the same as 2.
                layout.as_ints(grid, "grid"), layout.as_ints(block, "block"), layout.as_int(shared, "shared")
            values = self._usual_values(args, chosen)
            is_plain = (is_default or chosen._is_plain()) and not captures.PENDING_WRITES
            if values is not None and chosen in users and is_plain:
                pack(*values)
                return launch()
        except (LookupError, TypeError, OverflowError, struct.error):  # it is new, or the checks have more to say
            pass

        values, reads, writes = parameters.bind(self.name, self._info.parameters, args, device)
        chosen = streams.resolve(stream, device, reads + writes)
        launch, pack, _ = self._prepare(grid, block, shared, chosen)
        with Ordered(chosen, [*reads, self._loaded[1]], writes):
            pack(*values)
            return launch()

    def _prepare(self, grid: Any, block: Any, shared: int, stream: Stream) -> _Ready:
        device = stream.device
        blocks = _dim3(grid, device.info.max_grid, f"{self.name}: grid")
        threads = _dim3(block, device.info.max_block, f"{self.name}: block")
        function, code = self._loaded
        if math.prod(threads) > function.max_threads:
            raise ValueError(f"{self.name}: block {threads} has more than the {function.max_threads} threads it allows")
        room = device.info.shared_bytes - self.resources.shared_bytes
        if not 0 <= (shared := layout.as_int(shared, "shared")) <= room:
            raise ValueError(f"{self.name}: shared is {shared}, and {device} has room for 0 to {room} bytes")
        key = _as_given(blocks, grid), _as_given(threads, block), shared, stream.handle, get_ident()
        if not (ready := self._ready.get(key)):
            memory = bytearray(self._packer.size)
            launch = function.bind(blocks, threads, shared, stream.handle, memory)
            pack = functools.partial(self._packer.pack_into, memory, 0)
            ready = self._ready[key] = launch, pack, code._usage.readers
        return ready

    def _submit(
        self,
        stream: Stream,
        blocks: int,
        threads: int,
        shared: int,
        values: Sequence[Any],
        reads: Sequence[Buffer],
        writes: Sequence[Buffer],
    ) -> None:
        """A launch by gpurt itself, of values that need no checking."""
        work = functools.partial(self._loaded[0].bind, (blocks, 1, 1), (threads, 1, 1), shared)
        stream._submit(work, self._packer.pack(*values), reads, writes)

    def __repr__(self) -> str:
        return f"Kernel({self.name}({', '.join(map(str, self._info.parameters))}))"


def _dim3(value: int | Sequence[int], limits: Dim3, what: str) -> Dim3:
    given = layout.as_ints(value, what)
    if not 1 <= len(given) <= 3 or not all(0 < size <= limit for size, limit in zip(given, limits, strict=False)):
        raise ValueError(f"{what} is {value}; use one to three sizes, from 1 up to {limits}")
    x, y, z, *_ = (*given, 1, 1)
    return x, y, z


def _as_given(sizes: Dim3, given: Any) -> int | tuple[int, ...]:
    """Equal to ``given`` if that is an integer or a tuple, and never something that can change."""
    return sizes[0] if isinstance(given, numbers.Integral) else sizes[: len(layout.as_ints(given, "a size"))]


class Module(Mapping[str, Kernel]):
    """The kernels of one compiled source, by name."""

    def __init__(self, built: Build, device: Device | None) -> None:
        self.binary, self.log, self.from_cache = built.binary, built.log, built.from_cache
        code = _Code(built.binary, device)
        self._kernels = {name: Kernel(name, info, code) for name, info in built.kernels.items()}

    def __getitem__(self, name: str) -> Kernel:
        if name not in self._kernels:
            raise KeyError(f"no kernel is named {name!r}; the module has {', '.join(self) or 'none'}")
        return self._kernels[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)


def compile(
    source: str,
    *,
    device: DeviceLike = None,
    arch: str | None = None,
    defines: Defines | None = None,
    headers: Mapping[str, str] | None = None,
) -> Module:
    """Compile CUDA C++ for ``gpurt.device(device)``, or load it from the disk cache.

    With ``arch`` alone no device is needed, and the kernels can be inspected but not launched.
    ``defines`` maps macros to values, and ``headers`` maps include names to their text.
    """
    if not isinstance(source, str):
        raise TypeError(f"source must be the text of a kernel, not {type(source).__name__}")
    for name, mapping in (("defines", defines), ("headers", headers)):
        if not isinstance(mapping, Mapping | None):
            raise TypeError(f"{name} must be a mapping from names to values, not {type(mapping).__name__}")
    if arch is not None and device is None:
        return Module(build.build(source, arch, defines or {}, headers or {}), None)
    chosen = devices.device(device)
    if arch is not None and backends.for_arch(arch)[1].arch != chosen.info.arch:
        raise ValueError(f"arch is {arch!r}, but {chosen} is {chosen.info.arch}; pass only one of them")
    return Module(build.build(source, chosen.info.arch, defines or {}, headers or {}), chosen)


_own: dict[tuple[Device, Variant], Kernel] = {}


def own(device: Device, variant: Variant) -> Kernel:
    """One of gpurt's kernels. They stay loaded, since another library's graph may hold any of them."""
    kernel = _own.get((device, variant))
    if kernel is None:
        loaded = Module(variant.build(device.info.arch), device)[variant.kernel]
        kernel = _own.setdefault((device, variant), loaded)
    return kernel
