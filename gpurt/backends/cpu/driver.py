"""The cpu device's driver. Work runs as it is submitted, unless its stream is capturing."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import platform
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeAlias

from gpurt.backends import elf
from gpurt.backends.arguments import ArgumentBuffer
from gpurt.backends.cpu import host_libraries
from gpurt.backends.protocol import DeviceInfo, Entry, Grouping, Packing, Resources, Target
from gpurt.errors import DeviceError, OutOfMemoryError, UnsupportedError

Work: TypeAlias = Callable[[], object]

_ALIGNMENT = 256  # as on a GPU
_MAPPED_FROM = 1 << 20
_MAX_THREADS = 1024

_libc = ctypes.CDLL(None)
_libc.aligned_alloc.restype = ctypes.c_void_p
_libc.aligned_alloc.argtypes = (ctypes.c_size_t, ctypes.c_size_t)
_libc.free.argtypes = _libc.dlclose.argtypes = (ctypes.c_void_p,)

_handles = itertools.count(1 << 8)  # They start above the small numbers that mean default streams.
_one_launch = threading.Lock()  # A kernel's fibers and shared memory are static.
os.register_at_fork(before=_one_launch.acquire, after_in_parent=_one_launch.release, after_in_child=_one_launch.release)


class CpuDriver:
    has_tensor_maps = False

    def __init__(self, target: Target) -> None:
        self.info = DeviceInfo(
            **asdict(target),
            name=f"{platform.machine()} host",
            memory_bytes=os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE,
            multiprocessors=3,  # a few, so that persistent kernels share out their tiles
            max_threads=_MAX_THREADS,
            max_block=(1024, 1024, 64),
            max_grid=(2**31 - 1, 65535, 65535),
        )
        self._mappings: dict[int, mmap.mmap] = {}
        self._streams = {0}
        self._captures: dict[int, list[Work]] = {}  # by stream
        self._events: dict[int, tuple[float, list[Work] | None]] = {}  # the time, and the capture it is in
        self._graphs: dict[int, list[Work]] = {}
        self._modules: dict[int, ctypes.CDLL] = {}  # by file descriptor

    def submit(self, stream: int, work: Work) -> None:
        """Run ``work`` in the stream's order."""
        if stream in self._captures:
            self._captures[stream].append(work)
        else:
            work()

    def _do_nothing(self, *args: Any, **kwargs: Any) -> None:
        """There is never work to wait for, a pool to empty, or a peer to open."""

    synchronize = synchronize_stream = synchronize_event = trim = enable_peer = _do_nothing

    def on_device(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    call_library = on_device

    def allocate(self, nbytes: int, stream: int = 0) -> int:
        if nbytes < _MAPPED_FROM:
            if address := _libc.aligned_alloc(_ALIGNMENT, nbytes + -nbytes % _ALIGNMENT):
                return int(address)
            raise OutOfMemoryError("the host is out of memory")
        try:
            mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)  # Pages cost nothing until they are touched.
        except (OSError, OverflowError) as error:
            raise OutOfMemoryError(str(error)) from None
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        self._mappings[address] = mapping
        return address

    def free(self, address: int, stream: int = 0) -> None:
        if self._mappings.pop(address, None) is None:
            _libc.free(address)

    allocate_pinned, free_pinned = allocate, free

    def memory_info(self) -> tuple[int, int]:
        return os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE, self.info.memory_bytes

    def reaches(self, peer: CpuDriver) -> bool:
        return True

    def copy_from_peer(self, target: int, source: int, nbytes: int, stream: int, peer: CpuDriver) -> None:
        self.copy(target, source, nbytes, stream)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self.submit(stream, lambda: ctypes.memmove(target, source, nbytes))

    def fill(self, target: int, byte: int, nbytes: int, stream: int) -> None:
        self.submit(stream, lambda: ctypes.memset(target, byte, nbytes))

    def create_stream(self, priority: int) -> int:
        self._streams.add(stream := next(_handles))
        return stream

    def destroy_stream(self, stream: int) -> None:
        self._streams.remove(stream)

    def is_idle(self, stream: int) -> bool:
        return True

    def owns_stream(self, stream: int) -> bool:
        return stream in self._streams

    def wait(self, stream: int, event: int) -> None:
        if (capture := self._events[event][1]) is not None:
            self._captures[stream] = capture

    def record(self, stream: int, timed: bool) -> int:
        self._events[event := next(_handles)] = time.perf_counter(), self._captures.get(stream)
        return event

    def destroy_event(self, event: int) -> None:
        del self._events[event]

    def has_passed(self, event: int) -> bool:
        return True

    def elapsed_ms(self, start: int, end: int) -> float:
        return 1e3 * (self._events[end][0] - self._events[start][0])

    def is_capturing(self, stream: int) -> bool:
        return stream in self._captures

    def begin_capture(self, stream: int) -> None:
        self._captures[stream] = []

    def end_capture(self, stream: int) -> int:
        capture = self._captures[stream]
        for joined, its_capture in list(self._captures.items()):
            if its_capture is capture:
                del self._captures[joined]
        self._graphs[graph := next(_handles)] = capture
        return graph

    def launch_graph(self, graph: int, stream: int) -> None:
        for work in self._graphs[graph]:
            self.submit(stream, work)

    def destroy_graph(self, graph: int) -> None:
        del self._graphs[graph]

    def load_module(self, binary: bytes) -> int:
        # The file is in memory, because the disk may be full, read-only or mounted noexec.
        if (file := _libc.memfd_create(b"gpurt-kernel", 1)) < 0:  # 1 is MFD_CLOEXEC. conda's Python lacks os's own.
            raise DeviceError("cannot load a kernel, since no file could be made in memory")
        with open(file, "wb", closefd=False) as writer:
            writer.write(binary)
        self._modules[file] = ctypes.CDLL(f"/proc/self/fd/{file}")
        return int(file)

    def unload_module(self, module: int) -> None:
        _libc.dlclose(self._modules.pop(module)._handle)  # ctypes documents this attribute as public.
        # The loader knows libraries by path, so this descriptor must not be reused while it keeps the library.
        if not _libc.dlopen(f"/proc/self/fd/{module}".encode(), os.RTLD_NOLOAD | os.RTLD_LAZY):
            os.close(module)

    def function(self, module: int, symbol: str, packing: Packing) -> CpuFunction:
        return CpuFunction(self, self._modules[module], symbol, packing)

    def entries(self, module: int) -> dict[str, Entry]:
        """List the kernels, without sizes. Only gpurt builds such a library, and it holds the parameters' types."""
        return dict.fromkeys(host_libraries.kernels(_symbols(module), self.info.warp_size), Entry(Resources(), ()))

    def variable(self, module: int, symbol: str) -> tuple[int, int] | None:
        symbols, anchor = _symbols(module), host_libraries.anchor(self.info.warp_size)
        if not (found := symbols.get(symbol)) or not found.is_writable:
            return None
        loaded_at = ctypes.cast(self._modules[module][anchor], ctypes.c_void_p).value or 0
        return loaded_at - symbols[anchor].address + found.address, found.size


def _symbols(module: int) -> dict[str, elf.Symbol]:
    return elf.symbols(Path(f"/proc/self/fd/{module}").read_bytes())


class CpuFunction:
    max_threads = _MAX_THREADS

    def __init__(self, driver: CpuDriver, library: ctypes.CDLL, symbol: str, packing: Packing) -> None:
        self._driver, self._symbol, self._packing = driver, symbol, packing
        self._entry = library[f"gpurt_launch_{symbol}"]
        self._entry.argtypes = (ctypes.c_void_p, ctypes.c_void_p)
        self._entry.restype = ctypes.c_char_p

    def launch(self, *values: Any) -> None:
        arguments = ArgumentBuffer(self._packing, header="7I4xQ")
        arguments.pack(*values)

        def run() -> None:
            with _one_launch:
                failure = self._entry(arguments.memory, arguments.pointers)
            if failure:
                raise DeviceError(f"kernel {self._symbol} failed: {failure.decode()}")

        self._driver.submit(values[7], run)

    def resident_blocks(self, threads: int, shared: int) -> int:
        return 1

    def grouped(self, grouping: Grouping) -> Callable[..., None]:
        raise UnsupportedError("the cpu device runs one block at a time, so it has no clusters or cooperative launches")
