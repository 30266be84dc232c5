"""A kernel of a user's module, and its launch."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gpurt import layout
from gpurt.backends.protocol import Dim3, Function, Grouping, Packing, Resources
from gpurt.bounded import Bounded
from gpurt.errors import UnsupportedError
from gpurt.jit import signature
from gpurt.jit.build import KernelInfo
from gpurt.layout import Ints
from gpurt.runtime.core import captures, current, ordering
from gpurt.runtime.core.current import ENTERED, StreamLike
from gpurt.runtime.core.devices import Device
from gpurt.runtime.kernels import parameters
from gpurt.runtime.launch.code import Code

Sizes: TypeAlias = int | Sequence[int]
_Configuration: TypeAlias = tuple[Callable[..., None], Ints]  # what launches, and the grid, block and shared bytes

_KEPT_CONFIGURATIONS = 256


class Kernel:
    """One kernel of a Module, from ``module[name]``. It has its ``name``, and the ``resources`` that it uses."""

    def __init__(self, name: str, info: KernelInfo, device: Device | None, load: Callable[[], Code]) -> None:
        self.name = name
        self.resources: Resources = info.resources
        self._info, self._device, self._load = info, device, load
        is_untyped = any(each.kind == signature.UNKNOWN for each in info.parameters)
        quick = parameters.UntypedArguments if is_untyped else parameters.UsualArguments
        self._usual_values = quick(info.parameters).values
        self._configurations: Bounded[Any, _Configuration] = Bounded(_KEPT_CONFIGURATIONS)

    @functools.cached_property
    def _loaded(self) -> tuple[Function, Code]:
        code, declared = self._load(), self._info.parameters
        packing = Packing("".join(map(signature.code, declared)), signature.starts(declared)[:-1])
        return code.function(self._info.symbol, packing), code

    def launch(
        self,
        grid: Sizes,
        block: Sizes,
        *args: Any,
        shared: int = 0,
        stream: StreamLike = None,
        cluster: Sizes | None = None,
        cooperative: bool = False,
    ) -> None:
        """Run ``grid`` blocks of ``block`` threads, with ``shared`` bytes of dynamic shared memory.

        ``grid`` and ``block`` each have one to three extents. Each of ``args`` is checked against its parameter and
        converted to it. A pointer takes an array or a tensor on the kernel's device, a Buffer, an address or None. A
        struct takes bytes, a ``ctypes.Structure``, a NumPy scalar or a tensor map. The launch is ordered after other
        streams' work on its arrays, and an array that is passed as a const pointer counts as only read.

        ``cluster`` gives the blocks in a cluster, and must divide the grid. With ``cooperative`` all the blocks run at
        once, so they must fit on the device.

        It raises TypeError or ValueError for bad arguments or sizes, and UnsupportedError if the device lacks clusters
        or cooperative launches and one is asked for.
        """
        device = self._device or self._refuse()
        key: Any = grid, block, shared
        # The key must hold nothing that can change, and no 2.0, which would find the entry for 2.
        if not type(grid) is type(block) is type(shared) is int and not _are_ints(key):
            sizes = (layout.as_ints(each, f"{self.name}: {what}") for each, what in ((grid, "grid"), (block, "block")))
            key = *sizes, layout.as_int(shared, "shared")
        if cluster is not None or cooperative:
            key += None if cluster is None else layout.as_ints(cluster, f"{self.name}: cluster"), bool(cooperative)
        enqueue, configuration = self._configurations.get(key) or self._configure(device, key)
        keeper = (code := self._loaded[1]).keeper
        is_default = stream is None and not ENTERED.get()
        chosen = device.internal.default_stream if is_default else current.resolve(stream, device)
        is_settled = ordering.is_settled(chosen, (), [keeper]) if code.is_written else chosen in keeper.usage.readers
        if is_settled and (is_default or chosen.is_plain()) and not captures.PENDING_WRITES:
            try:
                if (values := self._usual_values(args, chosen)) is not None:
                    return enqueue(*configuration, chosen.handle, *values)
            except (IndexError, TypeError, ValueError, OverflowError, struct.error):
                pass  # Fall back to the checked path, which reports the real error.

        values, reads, writes = parameters.bind(self.name, self._info.parameters, args, device)
        chosen = current.resolve(stream, device, reads + writes)
        (writes if code.is_written else reads).append(keeper)
        return chosen.submit(enqueue, (*configuration, chosen.handle, *values), reads, writes)

    def occupancy(self, block: Sizes, shared: int = 0) -> int:
        """Return how many blocks of ``block`` threads and ``shared`` dynamic bytes fit on one multiprocessor.

        It raises ValueError if such a block cannot be launched.
        """
        shared = layout.as_int(shared, "shared")
        threads = self._check_block(self._device or self._refuse(), block, shared)
        return self._loaded[0].resident_blocks(math.prod(threads), shared)

    def _refuse(self) -> Device:
        raise UnsupportedError(f"{self.name} was compiled with arch= and no device; pass device= to launch it")

    def _check_block(self, device: Device, block: Sizes, shared: int) -> Dim3:
        threads, most = _dim3(block, device.info.max_block, f"{self.name}: block"), self._loaded[0].max_threads
        if math.prod(threads) > most:
            raise ValueError(f"{self.name}: block {threads} has more than the {most} threads it allows")
        if not 0 <= shared <= (room := device.info.shared_bytes - self.resources.shared_bytes):
            raise ValueError(f"{self.name}: shared is {shared}, and {device} has room for 0 to {room} bytes")
        return threads

    def _configure(self, device: Device, key: tuple[Any, ...]) -> _Configuration:
        grid, block, shared, *grouping = key
        blocks = _dim3(grid, device.info.max_grid, f"{self.name}: grid")
        sizes = *blocks, *self._check_block(device, block, shared), shared
        enqueue = self._grouped(device, blocks, block, shared, *grouping) if grouping else self._loaded[0].launch
        self._configurations[key] = configuration = enqueue, sizes
        return configuration

    def _grouped(
        self, device: Device, grid: Dim3, block: Sizes, shared: int, cluster: Ints | None, cooperative: bool
    ) -> Callable[..., None]:
        sizes = None if cluster is None else _dim3(cluster, device.info.max_grid, f"{self.name}: cluster")
        enqueue = self._loaded[0].grouped(Grouping(sizes, cooperative))
        if sizes and any(blocks % size for blocks, size in zip(grid, sizes, strict=True)):
            raise ValueError(f"{self.name}: grid {grid} must be a multiple of cluster {sizes} along each axis")
        if cooperative and math.prod(grid) > (each := self.occupancy(block, shared)) * device.info.multiprocessors:
            raise ValueError(
                f"{self.name}: a cooperative grid must fit on the device at once, but it has {math.prod(grid)} blocks, "
                f"and {device} holds {each} on each of its {device.info.multiprocessors} multiprocessors"
            )
        return enqueue

    def __repr__(self) -> str:
        return f"Kernel({self.name}({', '.join(map(str, self._info.parameters))}))"


def _are_ints(key: tuple[Any, Any, Any]) -> bool:
    grid, block, shared = key
    sizes = *(grid if type(grid) is tuple else [grid]), *(block if type(block) is tuple else [block]), shared
    return set(map(type, sizes)) == {int}


def _dim3(value: Sizes, limits: Dim3, what: str) -> Dim3:
    given = layout.as_ints(value, what)
    if not 1 <= len(given) <= 3 or not all(0 < size <= limit for size, limit in zip(given, limits, strict=False)):
        raise ValueError(f"{what} is {value}; use one to three sizes, from 1 up to {limits}")
    x, y, z, *_ = (*given, 1, 1)
    return x, y, z
