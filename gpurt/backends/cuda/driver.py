"""One NVIDIA GPU, in the primary context that PyTorch, CuPy and JAX use too."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from gpurt.backends.cuda import loading, targets
from gpurt.backends.cuda.functions import CudaFunction
from gpurt.backends.cuda.loading import check
from gpurt.backends.loading import AfterFork
from gpurt.backends.protocol import POOL_SHARE, DeviceInfo, Dim3, Entry, Packing, Resources
from gpurt.errors import UnsupportedError

_NON_BLOCKING = 1  # a stream that does not wait for the default one
_DISABLE_TIMING = 2
_INVALID_VALUE, _NOT_FOUND, _NOT_READY, _ALREADY_ENABLED = 1, 500, 600, 704
_PER_THREAD_STREAM = 2
_LISTS_KERNELS = 12040  # the first driver that can say what a module holds
_MOST_IDLE_EVENTS = 256


class CudaDriver:
    def __init__(self, index: int) -> None:
        self.api = api = loading.driver_api()
        self.raw = loading.driver_library()  # The bindings would convert every argument of a launch anew.
        self._device = check(api.cuDeviceGet(index))
        self._context = check(api.cuDevicePrimaryCtxRetain(self._device))
        self._context_handle = int(self._context)
        self._relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.info = self._describe()
        self.has_tensor_maps = self.attribute("COMPUTE_CAPABILITY_MAJOR") >= 9
        self.pool = self._create_pool(index)
        self._untimed: set[int] = set()  # Making and destroying an event takes four times as long as recording it.
        self._idle_events: list[int] = []
        os.register_at_fork(after_in_child=lambda: setattr(self, "api", AfterFork("CUDA")))

    def call(self, function: Any, *args: Any) -> Any:
        """Call the driver with this device's context current."""
        return check(self.on_device(function, *args))

    def is_current(self) -> bool:
        return int(self.api.cuCtxGetCurrent()[1] or 0) == self._context_handle

    def on_device(self, function: Any, *args: Any) -> Any:
        if self.is_current():
            return function(*args)
        api = self.api
        check(api.cuCtxPushCurrent(self._context))
        try:
            return function(*args)
        finally:
            api.cuCtxPopCurrent()

    def _on_stream(self, stream: int, function: Any, *args: Any) -> Any:
        """A stream of its own knows its context, and the default ones do not."""
        return check(function(*args) if stream > _PER_THREAD_STREAM else self.on_device(function, *args))

    def _beside_captures(self, function: Any, *args: Any) -> Any:
        """Make a call that would otherwise abort any capture that PyTorch has under way."""
        mode = check(self.api.cuThreadExchangeStreamCaptureMode(self._relaxed))
        try:
            return self.on_device(function, *args)
        finally:
            self.api.cuThreadExchangeStreamCaptureMode(mode)

    def _try_call(self, expected: int, function: Any, *args: Any) -> Any:
        """The call's whole result, or None if it fails with that status."""
        result = self._beside_captures(function, *args)
        if result[0] == expected:
            return None
        check(result)
        return result

    def attribute(self, name: str) -> int:
        which = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(self.api.cuDeviceGetAttribute(which, self._device)))

    def _describe(self) -> DeviceInfo:
        api, attribute = self.api, self.attribute

        def limits(name: str) -> Dim3:
            return attribute(f"MAX_{name}_DIM_X"), attribute(f"MAX_{name}_DIM_Y"), attribute(f"MAX_{name}_DIM_Z")

        capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        target = targets.target(f"sm_{capability}")
        assert target is not None
        domain, bus, slot = (attribute(f"PCI_{part}_ID") for part in ("DOMAIN", "BUS", "DEVICE"))
        return DeviceInfo(
            **asdict(replace(target, shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))),
            name=check(api.cuDeviceGetName(256, self._device)).partition(b"\0")[0].decode(),
            memory_bytes=int(check(api.cuDeviceTotalMem(self._device))),
            multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
            max_threads=attribute("MAX_THREADS_PER_BLOCK"),
            max_block=limits("BLOCK"),
            max_grid=limits("GRID"),
            uuid=str(uuid.UUID(bytes=check(api.cuDeviceGetUuid(self._device)).bytes)),
            pci_bus_id=f"{domain:04x}:{bus:02x}:{slot:02x}.0",
        )

    def _create_pool(self, index: int) -> Any:
        api = self.api
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = index
        pool = check(self._beside_captures(api.cuMemPoolCreate, properties))
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        kept = api.cuuint64_t(self.info.memory_bytes // POOL_SHARE)
        check(self._beside_captures(api.cuMemPoolSetAttribute, pool, threshold, kept))
        return pool

    def synchronize(self) -> None:
        self.call(self.api.cuCtxSynchronize)

    def call_library(self, function: Callable[..., int], *args: Any) -> int:
        return int(self._beside_captures(function, *args))

    def allocate(self, nbytes: int, stream: int) -> int:
        return int(check(self._beside_captures(self.api.cuMemAllocFromPoolAsync, nbytes, self.pool, stream)))

    def free(self, address: int, stream: int) -> None:
        check(self._beside_captures(self.api.cuMemFreeAsync, address, stream))

    def allocate_pinned(self, nbytes: int) -> int:
        return int(check(self._beside_captures(self.api.cuMemAllocHost, nbytes)))

    def free_pinned(self, address: int) -> None:
        check(self._beside_captures(self.api.cuMemFreeHost, address))

    def trim(self) -> None:
        check(self._beside_captures(self.api.cuMemPoolTrimTo, self.pool, 0))

    def memory_info(self) -> tuple[int, int]:
        check(result := self._beside_captures(self.api.cuMemGetInfo))
        return int(result[1]), int(result[2])

    def reaches(self, peer: CudaDriver) -> bool:
        return bool(check(self.api.cuDeviceCanAccessPeer(self._device, peer._device)))

    def copy_from_peer(self, target: int, source: int, nbytes: int, stream: int, peer: CudaDriver) -> None:
        self.call(self.api.cuMemcpyPeerAsync, target, self._context, source, peer._context, nbytes, stream)

    def enable_peer(self, peer: CudaDriver) -> None:
        """A context's peer access does not cover pools, so the peer's is opened too."""
        api = self.api
        self._try_call(_ALREADY_ENABLED, api.cuCtxEnablePeerAccess, peer._context, 0)
        access = api.CUmemAccessDesc()
        access.location.type, access.location.id = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, int(self._device)
        access.flags = api.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        check(self._beside_captures(api.cuMemPoolSetAccess, peer.pool, [access], 1))

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self.call(self.api.cuMemcpyAsync, target, source, nbytes, stream)

    def fill(self, target: int, byte: int, nbytes: int, stream: int) -> None:
        self.call(self.api.cuMemsetD8Async, target, byte, nbytes, stream)

    def create_stream(self, priority: int) -> int:
        return int(self.call(self.api.cuStreamCreateWithPriority, _NON_BLOCKING, priority))

    def destroy_stream(self, stream: int) -> None:
        self.call(self.api.cuStreamDestroy, stream)

    def synchronize_stream(self, stream: int) -> None:
        check(self._beside_captures(self.api.cuStreamSynchronize, stream))

    def is_idle(self, stream: int) -> bool:
        return self._try_call(_NOT_READY, self.api.cuStreamQuery, stream) is not None

    def owns_stream(self, stream: int) -> bool:
        return int(self.call(self.api.cuStreamGetCtx, stream)) == self._context_handle

    def wait(self, stream: int, event: int) -> None:
        self._on_stream(stream, self.api.cuStreamWaitEvent, stream, event, 0)

    def record(self, stream: int, timed: bool) -> int:
        event = int(self.call(self.api.cuEventCreate, 0)) if timed else self._untimed_event()
        self._on_stream(stream, self.api.cuEventRecord, event, stream)
        return event

    def _untimed_event(self) -> int:
        try:
            return self._idle_events.pop()
        except IndexError:
            self._untimed.add(event := int(self.call(self.api.cuEventCreate, _DISABLE_TIMING)))
            return event

    def destroy_event(self, event: int) -> None:
        if event in self._untimed and len(self._idle_events) < _MOST_IDLE_EVENTS:
            self._idle_events.append(event)
        else:
            self._untimed.discard(event)
            self.call(self.api.cuEventDestroy, event)

    def synchronize_event(self, event: int) -> None:
        check(self._beside_captures(self.api.cuEventSynchronize, event))

    def has_passed(self, event: int) -> bool:
        return self._try_call(_NOT_READY, self.api.cuEventQuery, event) is not None

    def elapsed_ms(self, start: int, end: int) -> float:
        return float(self.call(self.api.cuEventElapsedTime, start, end))

    def is_capturing(self, stream: int) -> bool:
        return stream != 0 and bool(self._on_stream(stream, self.api.cuStreamIsCapturing, stream))

    def begin_capture(self, stream: int) -> None:
        self.call(self.api.cuStreamBeginCapture, stream, self._relaxed)

    def end_capture(self, stream: int) -> int:
        graph = self.call(self.api.cuStreamEndCapture, stream)
        try:
            return int(self.call(self.api.cuGraphInstantiate, graph, 0))
        finally:
            self.call(self.api.cuGraphDestroy, graph)

    def launch_graph(self, graph: int, stream: int) -> None:
        self.call(self.api.cuGraphLaunch, graph, stream)

    def destroy_graph(self, graph: int) -> None:
        check(self._beside_captures(self.api.cuGraphExecDestroy, graph))

    def load_module(self, binary: bytes) -> int:
        return int(check(self._beside_captures(self.api.cuModuleLoadData, binary)))

    def unload_module(self, module: int) -> None:
        check(self._beside_captures(self.api.cuModuleUnload, module))

    def function(self, module: int, symbol: str, packing: Packing) -> CudaFunction:
        return CudaFunction(self, self._function(module, symbol), packing)

    def _function(self, module: int, symbol: str) -> Any:
        return check(self._beside_captures(self.api.cuModuleGetFunction, module, symbol.encode()))

    def entries(self, module: int) -> dict[str, Entry]:
        if loading.driver_version() < _LISTS_KERNELS:
            raise UnsupportedError("listing a binary's kernels needs NVIDIA's driver, version 550 or later")
        api = self.api
        count = self.call(api.cuModuleGetFunctionCount, module)
        listed = self.call(api.cuModuleEnumerateFunctions, count, module) if count else []
        symbols = [self.call(api.cuFuncGetName, each).decode() for each in listed]
        # The listed handles may not be loaded yet, unlike those that are asked for by name.
        return {symbol: self._entry(self._function(module, symbol)) for symbol in symbols}

    def _entry(self, function: Any) -> Entry:
        api, sizes = self.api, list[int]()
        while found := self._try_call(_INVALID_VALUE, api.cuFuncGetParamInfo, function, len(sizes)):
            sizes.append(int(found[2]))
        names = ("NUM_REGS", "LOCAL_SIZE_BYTES", "SHARED_SIZE_BYTES")
        attributes = (getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}") for name in names)
        return Entry(Resources(*(self.call(api.cuFuncGetAttribute, each, function) for each in attributes)), (*sizes,))

    def variable(self, module: int, symbol: str) -> tuple[int, int] | None:
        found = self._beside_captures(self.api.cuModuleGetGlobal, module, symbol.encode())
        if found[0] in (_NOT_FOUND, _INVALID_VALUE):  # The second is the answer for a kernel's name.
            return None
        check(found)
        return int(found[1]), int(found[2])
