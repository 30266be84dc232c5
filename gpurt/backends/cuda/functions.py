"""A kernel that is loaded on an NVIDIA GPU, and its launches."""

from __future__ import annotations

import copy
import ctypes
import functools
import math
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpurt.backends.arguments import ArgumentBuffer
from gpurt.backends.cuda.loading import check, driver_version
from gpurt.backends.protocol import Grouping, Packing
from gpurt.errors import UnsupportedError

if TYPE_CHECKING:
    from gpurt.backends.cuda.driver import CudaDriver

_PLAIN_CONFIG, _CONFIG = "7I4xQ16x", "7I4xQQI4x"  # CUlaunchConfig, which ends with its attributes and their count
_ATTRIBUTE = struct.Struct("I4x3I52x")  # CUlaunchAttribute
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 2, 4, 6
_CAPTURES_EARLY_STARTS = 12030  # the first driver whose graphs can hold them
_PORTABLE_CLUSTER, _LARGEST_CLUSTER = 8, 16


class CudaFunction:
    def __init__(self, driver: CudaDriver, handle: Any, packing: Packing) -> None:
        self._driver, self._handle, self._packing = driver, handle, packing
        self._idle: list[tuple[Callable[..., None], tuple[Any, ...]]] = []  # argument buffers that no thread is using
        self._attributes: Any = None
        api, names = driver.api, driver.api.CUfunction_attribute
        read = functools.partial(driver.call, api.cuFuncGetAttribute)
        self.max_threads = int(read(names.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle))
        # Without this a launch is limited to 48 KiB of shared memory.
        dynamic = driver.info.shared_bytes - read(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle)
        driver.call(api.cuFuncSetAttribute, handle, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)

    def launch(self, *values: Any) -> None:
        try:
            pack, references = prepared = self._idle.pop()
        except IndexError:
            pack, references = prepared = self._prepare()
        pack(*values)
        driver = self._driver
        submit = driver.raw.cuLaunchKernelEx
        status = submit(*references) if driver.is_current() else driver.on_device(submit, *references)
        self._idle.append(prepared)
        if status:
            check((driver.api.CUresult(status),))

    def _prepare(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        """What packs a launch, and cuLaunchKernelEx's arguments as references, which ctypes need not convert."""
        arguments = ArgumentBuffer(self._packing, _CONFIG if self._attributes else _PLAIN_CONFIG)
        function = ctypes.c_char.from_address(int(self._handle))
        references = *map(ctypes.byref, (arguments.memory, function, arguments.pointers)), None
        if not self._attributes:
            return arguments.pack, references
        listed = ctypes.addressof(self._attributes), len(self._attributes) // _ATTRIBUTE.size
        return lambda *values: arguments.pack(*values[:8], *listed, *values[8:]), references

    def grouped(self, grouping: Grouping) -> Callable[..., None]:
        attributes = b""
        if grouping.cluster:
            self._allow_clusters(math.prod(grouping.cluster))
            attributes += _ATTRIBUTE.pack(_CLUSTER_DIMENSION, *grouping.cluster)
        if grouping.cooperative:
            self._require("COOPERATIVE_LAUNCH", "cooperative launches")
            attributes += _ATTRIBUTE.pack(_COOPERATIVE, 1, 0, 0)
        if grouping.starts_early and driver_version() >= _CAPTURES_EARLY_STARTS:
            attributes += _ATTRIBUTE.pack(_PROGRAMMATIC_SERIALIZATION, 1, 0, 0)
        twin = copy.copy(self)
        twin._idle, twin._attributes = [], ctypes.create_string_buffer(attributes, len(attributes))
        return twin.launch

    def _allow_clusters(self, blocks: int) -> None:
        self._require("CLUSTER_LAUNCH", "clusters of blocks")
        if blocks > _LARGEST_CLUSTER:
            raise ValueError(f"a cluster has at most {_LARGEST_CLUSTER} blocks, and this one has {blocks}")
        if blocks > _PORTABLE_CLUSTER:
            api = self._driver.api
            allowed = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            self._driver.call(api.cuFuncSetAttribute, self._handle, allowed, 1)

    def _require(self, attribute: str, what: str) -> None:
        if not self._driver.attribute(attribute):
            raise UnsupportedError(f"the {self._driver.info.name} has no {what}")

    def resident_blocks(self, threads: int, shared: int) -> int:
        driver = self._driver
        return int(driver.call(driver.api.cuOccupancyMaxActiveBlocksPerMultiprocessor, self._handle, threads, shared))
