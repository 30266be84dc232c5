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
    offsets: Sequence[int],
    attributes: bytes,
    stream: int,
    arguments: bytearray,
) -> Launch:
    """``shape`` is the grid, the block and the shared bytes."""
    submit, pointers = driver.raw.cuLaunchKernelEx, pointers_into(arguments, offsets)
    pointers.attributes = ctypes.create_string_buffer(attributes)  # so that they live as long
    listed = ctypes.addressof(pointers.attributes), len(attributes) // _ATTRIBUTE.size
    config = ctypes.create_string_buffer(_LAUNCH_CONFIG.pack(*shape, stream, *listed))
    # References, which ctypes passes with no conversion.
    given = *map(ctypes.byref, (config, ctypes.c_char.from_address(function), pointers)), None

    def launch() -> None:
        # With another context current it fails and does no harm, which is quicker than asking first.
        if submit(*given) and (status := driver.on_device(submit, *given)):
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
    infos = (driver.on_device(api.cuFuncGetParamInfo, function, index) for index in itertools.count())
    places = [info[1:] for info in itertools.takewhile(lambda info: not info[0], infos)]  # offsets and sizes
    if not places:
        raise UnsupportedError("its kernel's parameters are unknown")
    arguments = bytearray(sum(places[-1]))
    for address, (offset, size) in zip(_addresses(kernel, places), places, strict=True):
        arguments[offset : offset + size] = ctypes.string_at(address, size)
    grid, block = ([getattr(kernel, f"{name}Dim{axis}") for axis in "XYZ"] for name in ("grid", "block"))
    shape, offsets = (*grid, *block, kernel.sharedMemBytes), [offset for offset, _ in places]
    return functools.partial(bind, driver, function, shape, offsets, attributes), bytes(arguments)


def _addresses(kernel: Any, places: Sequence[tuple[int, int]]) -> list[int]:
    """Of a node's arguments, which it holds one by one or in a single buffer."""
    if pointers := int(kernel.kernelParams):
        return list((ctypes.c_uint64 * len(places)).from_address(pointers))
    extra = (ctypes.c_uint64 * 4).from_address(int(kernel.extra))
    if (extra[0], extra[2]) != (_BUFFER_POINTER, _BUFFER_SIZE):
        raise UnsupportedError("its kernel's arguments are in an unknown form")
    return [extra[1] + offset for offset, _ in places]
