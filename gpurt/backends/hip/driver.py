"""One AMD GPU, through the HIP runtime that PyTorch and JAX use too."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import uuid
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from gpurt.backends.arguments import ArgumentBuffer
from gpurt.backends.hip import code_objects, loading, targets
from gpurt.backends.hip.loading import check
from gpurt.backends.hip.pool import Pool
from gpurt.backends.hip.relays import Relays
from gpurt.backends.loading import AfterFork
from gpurt.backends.protocol import DeviceInfo, Entry, Grouping, Packing
from gpurt.errors import DeviceError, UnsupportedError

_NOT_FOUND, _NOT_READY, _ALREADY_ENABLED = 500, 600, 704


class HipDriver:
    has_tensor_maps = False

    def __init__(self, index: int) -> None:
        self.api = api = loading.runtime_api()
        self._index = index
        self._relaxed = api.hipStreamCaptureMode.hipStreamCaptureModeRelaxed
        # hip-python's wrapper of this one takes no argument, and passes an uninitialised mode.
        self._exchange_capture_mode = loading.library("amdhip64").hipThreadExchangeStreamCaptureMode
        self._images: dict[int, bytes] = {}  # The runtime may read a module's image after loading it.
        self._relays = Relays(lambda: self.create_stream(0))
        self._originals: dict[int, int] = {}  # For each relayed event, the original, which has the true time.
        properties = check(api.hipGetDeviceProperties(index))
        self.info, self.has_cooperative_launch = self._describe(properties), bool(properties.cooperativeLaunch)
        self.blocks = Pool(self, self._hip_malloc, self._hip_free)
        os.register_at_fork(after_in_child=lambda: setattr(self, "api", AfterFork("HIP")))

    def call(self, function: Any, *args: Any) -> Any:
        """Call the runtime with this device current."""
        return check(self.on_device(function, *args))

    def on_device(self, function: Any, *args: Any) -> Any:
        api = self.api
        if (previous := check(api.hipGetDevice())) == self._index:
            return function(*args)
        check(api.hipSetDevice(self._index))
        try:
            return function(*args)
        finally:
            api.hipSetDevice(previous)

    def _beside_captures(self, function: Any, *args: Any) -> Any:
        """Make a call that would otherwise abort any capture that PyTorch has under way."""
        mode = ctypes.c_int(self._relaxed)
        self._exchange_capture_mode(ctypes.byref(mode))
        try:
            return self.on_device(function, *args)
        finally:
            self._exchange_capture_mode(ctypes.byref(mode))

    def _try_call(self, expected: int, function: Any, *args: Any) -> Any:
        """The call's whole result, or None if it fails with that status."""
        result = self._beside_captures(function, *args)
        if result[0] == expected:
            self.api.hipGetLastError()  # Some releases keep any status as the thread's last error.
            return None
        check(result)
        return result

    def _describe(self, found: Any) -> DeviceInfo:
        if (target := targets.target(arch := _text(found.gcnArchName))) is None:
            raise DeviceError(f"hip:{self._index} has the architecture {arch!r}, which gpurt cannot read")
        return DeviceInfo(
            **asdict(replace(target, warp_size=found.warpSize, shared_bytes=found.sharedMemPerBlock)),
            name=_text(found.name),
            memory_bytes=found.totalGlobalMem,
            multiprocessors=found.multiProcessorCount,
            max_threads=found.maxThreadsPerBlock,
            max_block=tuple(found.maxThreadsDim),
            max_grid=tuple(found.maxGridSize),
            uuid=str(uuid.UUID(bytes=ctypes.string_at(int(found.uuid), 16))),
            pci_bus_id=f"{found.pciDomainID:04x}:{found.pciBusID:02x}:{found.pciDeviceID:02x}.0",
        )

    def _hip_malloc(self, nbytes: int) -> int:
        return int(check(self._beside_captures(self.api.hipMalloc, nbytes)))

    def _hip_free(self, address: int) -> None:
        check(self._beside_captures(self.api.hipFree, address))

    def synchronize(self) -> None:
        self.call(self.api.hipDeviceSynchronize)

    def call_library(self, function: Callable[..., int], *args: Any) -> int:
        return int(self._beside_captures(function, *args))

    def allocate(self, nbytes: int, stream: int) -> int:
        return self.blocks.allocate(nbytes, stream)

    def free(self, address: int, stream: int) -> None:
        self.blocks.free(address, stream)

    def allocate_pinned(self, nbytes: int) -> int:
        return int(check(self._beside_captures(self.api.hipHostMalloc, nbytes, self.api.hipHostMallocDefault)))

    def free_pinned(self, address: int) -> None:
        check(self._beside_captures(self.api.hipHostFree, address))

    def trim(self) -> None:
        self.blocks.trim()

    def memory_info(self) -> tuple[int, int]:
        check(result := self._beside_captures(self.api.hipMemGetInfo))
        return int(result[1]), int(result[2])

    def reaches(self, peer: HipDriver) -> bool:
        return bool(check(self.api.hipDeviceCanAccessPeer(self._index, peer._index)))

    def enable_peer(self, peer: HipDriver) -> None:
        self._try_call(_ALREADY_ENABLED, self.api.hipDeviceEnablePeerAccess, peer._index, 0)

    def copy_from_peer(self, target: int, source: int, nbytes: int, stream: int, peer: HipDriver) -> None:
        self.call(self.api.hipMemcpyPeerAsync, target, self._index, source, peer._index, nbytes, stream)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self.call(self.api.hipMemcpyAsync, target, source, nbytes, self.api.hipMemcpyKind.hipMemcpyDefault, stream)

    def fill(self, target: int, byte: int, nbytes: int, stream: int) -> None:
        self.call(self.api.hipMemsetAsync, target, byte, nbytes, stream)

    def create_stream(self, priority: int) -> int:
        return int(self.call(self.api.hipStreamCreateWithPriority, self.api.hipStreamNonBlocking, priority))

    def destroy_stream(self, stream: int) -> None:
        self.call(self.api.hipStreamDestroy, stream)

    def synchronize_stream(self, stream: int) -> None:
        check(self._beside_captures(self.api.hipStreamSynchronize, stream))
        if relay := self._relays.existing(stream):  # The stream's events pass only once its relay has run.
            check(self._beside_captures(self.api.hipStreamSynchronize, relay))

    def is_idle(self, stream: int) -> bool:
        return self._try_call(_NOT_READY, self.api.hipStreamQuery, stream) is not None

    def owns_stream(self, stream: int) -> bool:
        loading.check_one_runtime()  # A framework may have loaded its own since we started.
        return bool(self.call(self.api.hipStreamGetDevice, stream) == self._index)

    def wait(self, stream: int, event: int) -> None:
        self.call(self.api.hipStreamWaitEvent, stream, event, 0)

    def record(self, stream: int, timed: bool) -> int:
        original = self._record(stream, timed)
        if not stream or self.is_capturing(stream):
            return original
        self.wait(relay := self._relays.of(stream), original)
        self._originals[relayed := self._record(relay, timed=False)] = original
        return relayed

    def _record(self, stream: int, timed: bool) -> int:
        event = self.call(self.api.hipEventCreateWithFlags, 0 if timed else self.api.hipEventDisableTiming)
        self.call(self.api.hipEventRecord, event, stream)
        return int(event)

    def destroy_event(self, event: int) -> None:
        for each in filter(None, (self._originals.pop(event, 0), event)):
            self.call(self.api.hipEventDestroy, each)

    def synchronize_event(self, event: int) -> None:
        check(self._beside_captures(self.api.hipEventSynchronize, event))

    def has_passed(self, event: int) -> bool:
        return self._try_call(_NOT_READY, self.api.hipEventQuery, event) is not None

    def elapsed_ms(self, start: int, end: int) -> float:
        return float(self.call(self.api.hipEventElapsedTime, *(self._originals.get(at, at) for at in (start, end))))

    def is_capturing(self, stream: int) -> bool:
        return stream != 0 and bool(self.call(self.api.hipStreamIsCapturing, stream))

    def begin_capture(self, stream: int) -> None:
        self.call(self.api.hipStreamBeginCapture, stream, self._relaxed)
        self.blocks.capture_began(stream)

    def end_capture(self, stream: int) -> int:
        try:
            graph = self.call(self.api.hipStreamEndCapture, stream)
        except DeviceError:
            with contextlib.suppress(DeviceError):  # The stream stays invalid until a capture of it succeeds.
                self.begin_capture(stream)
                self.call(self.api.hipGraphDestroy, self.call(self.api.hipStreamEndCapture, stream))
            raise
        finally:
            self.blocks.capture_ended(stream)
        try:
            return int(self.call(self.api.hipGraphInstantiateWithFlags, graph, 0))
        finally:
            self.call(self.api.hipGraphDestroy, graph)

    def launch_graph(self, graph: int, stream: int) -> None:
        self.call(self.api.hipGraphLaunch, graph, stream)

    def destroy_graph(self, graph: int) -> None:
        check(self._beside_captures(self.api.hipGraphExecDestroy, graph))

    def load_module(self, binary: bytes) -> int:
        module = int(check(self._beside_captures(self.api.hipModuleLoadData, binary)))
        self._images[module] = binary
        return module

    def unload_module(self, module: int) -> None:
        image = self._images.pop(module)  # This comes first, since another thread may get the same handle next.
        check(self._beside_captures(self.api.hipModuleUnload, module))
        del image

    def function(self, module: int, symbol: str, packing: Packing) -> HipFunction:
        handle = check(self._beside_captures(self.api.hipModuleGetFunction, module, symbol.encode()))
        return HipFunction(self, handle, packing)

    def entries(self, module: int) -> dict[str, Entry]:
        return code_objects.entries(self._images[module])

    def variable(self, module: int, symbol: str) -> tuple[int, int] | None:
        found = self._try_call(_NOT_FOUND, self.api.hipModuleGetGlobal, module, symbol.encode())
        return (int(found[1]), int(found[2])) if found else None


class HipFunction:
    def __init__(self, driver: HipDriver, handle: Any, packing: Packing) -> None:
        self._driver, self._handle, self._packing = driver, handle, packing
        most = driver.api.hipFunction_attribute.HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        self.max_threads = int(driver.call(driver.api.hipFuncGetAttribute, most, handle))

    def launch(self, *values: Any, cooperative: bool = False) -> None:
        grid, block = values[:3], values[3:6]
        if max(blocks * threads for blocks, threads in zip(grid, block, strict=True)) >= 2**32:
            raise ValueError(f"grid {grid} of block {block} has 2^32 threads or more along one axis, which HIP forbids")
        driver, arguments = self._driver, ArgumentBuffer(self._packing)
        arguments.pack(*values[8:])
        pointers = ctypes.addressof(arguments.pointers)
        if cooperative:
            driver.call(driver.api.hipModuleLaunchCooperativeKernel, self._handle, *values[:8], pointers)
        else:
            driver.call(driver.api.hipModuleLaunchKernel, self._handle, *values[:8], pointers, None)

    def grouped(self, grouping: Grouping) -> Callable[..., None]:
        if grouping.cluster:
            raise UnsupportedError("AMD GPUs have no clusters of blocks")
        if not self._driver.has_cooperative_launch:
            raise UnsupportedError(f"the {self._driver.info.name} has no cooperative launches")
        return functools.partial(self.launch, cooperative=True)

    def resident_blocks(self, threads: int, shared: int) -> int:
        occupancy = self._driver.api.hipModuleOccupancyMaxActiveBlocksPerMultiprocessor
        return max(1, int(self._driver.call(occupancy, self._handle, threads, shared)))


def _text(field: bytes | str) -> str:
    return (field.decode(errors="replace") if isinstance(field, bytes) else field).partition("\0")[0]
