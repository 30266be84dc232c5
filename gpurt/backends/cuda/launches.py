"""Launches that are ready to repeat. They go through ctypes, since the bindings would convert every argument anew."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gpurt.backends.arguments import pointers_into
from gpurt.backends.cuda.loading import check
from gpurt.backends.protocol import Launch, Step
from gpurt.errors import UnsupportedError

if TYPE_CHECKING:
    from gpurt.backends.cuda.driver import CudaDriver

_LAUNCH_CONFIG = struct.Struct("7IQQI4x")  # CUlaunchConfig
_ATTRIBUTE = struct.Struct("i4x64s")  # CUlaunchAttribute
# Those that a kernel's result can depend on, by their values' sizes. Each is off if it is zero.
_ATTRIBUTES = {"COOPERATIVE": 4, "CLUSTER_DIMENSION": 12, "CLUSTER_SCHEDULING_POLICY_PREFERENCE": 4}
_LAST_ARCH = 90  # later ones have more such attributes
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2  # the keys of a launch's `extra`


def bind(
    driver: CudaDriver,
    function: int,
    shape: Sequence[int],
    offsets: Sequence[int] | None,
    attributes: bytes,
    stream: int,
    arguments: bytearray,
) -> Launch:
    """``shape`` is the grid, the block and the shared bytes. With no offsets, the arguments are one buffer."""
    submit, pointers = driver.raw.cuLaunchKernelEx, pointers_into(arguments, [0] if offsets is None else offsets)
    listed, size = ctypes.create_string_buffer(attributes), ctypes.c_size_t(len(arguments))
    count = len(attributes) // _ATTRIBUTE.size
    config = ctypes.create_string_buffer(_LAUNCH_CONFIG.pack(*shape, stream, ctypes.addressof(listed), count))
    config.points_at = listed, size, pointers  # type: ignore[attr-defined]
    # References, which ctypes passes with no conversion.
    given: list[Any] = [*map(ctypes.byref, (config, ctypes.c_char.from_address(function), pointers)), None]
    if offsets is None:
        extra = (ctypes.c_uint64 * 5)(_BUFFER_POINTER, pointers[0], _BUFFER_SIZE, ctypes.addressof(size))
        given[2:] = None, ctypes.byref(extra)
    call, was_current = tuple(given), False

    def launch() -> None:
        nonlocal was_current
        # If the context has changed since the last time, it fails and does no harm. That is quicker than asking.
        if was_current and not submit(*call):
            return
        was_current = driver.is_current()
        if status := submit(*call) if was_current else driver.on_device(submit, *call):
            check((driver.api.CUresult(status),))

    return launch


def of_graph(driver: CudaDriver, graph: Any) -> Step:
    """Its only node, which a driver could itself launch again and again."""
    api = driver.api
    if int(driver.info.arch.removeprefix("sm_").rstrip("af")) > _LAST_ARCH:
        raise UnsupportedError(f"its kernels may have launch attributes that only {driver.info.arch} has")
    nodes = api.cuGraphGetNodes(graph, check(api.cuGraphGetNodes(graph)))[1]
    if len(nodes) != 1 or check(api.cuGraphNodeGetType(nodes[0])) != api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
        raise UnsupportedError("it is not a single kernel")
    return _of_node(driver, nodes[0])


def _of_node(driver: CudaDriver, node: Any) -> Step:
    api, attributes = driver.api, b""
    for name, size in _ATTRIBUTES.items():
        which = getattr(api.CUkernelNodeAttrID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        found = driver.call(api.cuGraphKernelNodeGetAttribute, node, which)
        if any(value := ctypes.string_at(found.getPtr(), size)):
            attributes += _ATTRIBUTE.pack(which, value)

    kernel = driver.call(api.cuGraphKernelNodeGetParams, node)
    function = int(kernel.func) or int(driver.call(api.cuKernelGetFunction, kernel.kern))
    grid, block = ([getattr(kernel, f"{name}Dim{axis}") for axis in "XYZ"] for name in ("grid", "block"))
    arguments = _gathered(driver, function, int(kernel.kernelParams)) if kernel.kernelParams else _buffer(kernel.extra)
    return functools.partial(
        bind, driver, function, (*grid, *block, kernel.sharedMemBytes), None, attributes
    ), arguments


def _gathered(driver: CudaDriver, function: int, pointers: int) -> bytes:
    """Arguments that are given one by one, laid out as the kernel reads them."""
    arguments = b""
    for index in itertools.count():
        status, offset, size = driver.on_device(driver.api.cuFuncGetParamInfo, function, index)
        if status == driver.api.CUresult.CUDA_ERROR_INVALID_VALUE:  # it is past the last
            break
        check((status,))
        arguments = arguments.ljust(offset, b"\0") + ctypes.string_at(_word(pointers, index), size)
    if not arguments:
        raise UnsupportedError("its kernel's parameters are unknown")
    return arguments


def _buffer(extra: int) -> bytes:
    """``extra`` points at keys and values, up to a key of zero."""
    found: dict[int, int] = {}
    while extra and (key := _word(extra, 2 * len(found))) and key not in found:
        found[key] = _word(extra, 2 * len(found) + 1)
    if found.keys() != {_BUFFER_POINTER, _BUFFER_SIZE}:
        raise UnsupportedError(f"its launch has the options {list(found)}")
    return ctypes.string_at(found[_BUFFER_POINTER], _word(found[_BUFFER_SIZE], 0))


def _word(address: int, index: int) -> int:
    return ctypes.c_uint64.from_address(address + 8 * index).value
