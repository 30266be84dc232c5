"""Compiled modules, and the launch of their kernels."""

import functools
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gpurt import backends, layout
from gpurt.backends.protocol import Dim3, Function, Packing, Resources
from gpurt.bounded import Bounded
from gpurt.errors import UnsupportedError
from gpurt.jit import build, signature
from gpurt.jit.build import Build, Defines, KernelInfo
from gpurt.layout import Ints
from gpurt.runtime.core import captures, current, devices
from gpurt.runtime.core.current import ENTERED, StreamLike
from gpurt.runtime.core.devices import Device, DeviceLike
from gpurt.runtime.core.memory import Memory
from gpurt.runtime.kernels import parameters
from gpurt.runtime.launch.code import Code

_KEPT_CONFIGURATIONS = 256


class Kernel:
    """One kernel of a Module."""

    def __init__(self, name: str, info: KernelInfo, device: Device | None, load: Callable[[], Code]) -> None:
        self.name = name
        self.resources: Resources = info.resources
        self._info, self._device, self._load = info, device, load
        self._usual_values = parameters.UsualArguments(info.parameters).values
        self._configurations: Bounded[Any, Ints] = Bounded(_KEPT_CONFIGURATIONS)

    @functools.cached_property
    def _loaded(self) -> tuple[Function, Memory]:
        code, declared = self._load(), self._info.parameters
        packing = Packing("".join(map(signature.code, declared)), signature.starts(declared)[:-1])
        return code.function(self._info.symbol, packing), code.keeper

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
        if (device := self._device) is None:
            raise UnsupportedError(f"{self.name} was compiled with arch= and no device; pass device= to launch it")
        key: Any = grid, block, shared
        # The key must hold nothing that can change, and no 2.0, which would find the entry for 2.
        if not type(grid) is type(block) is type(shared) is int and not _are_ints(key):
            sizes = (layout.as_ints(each, f"{self.name}: {what}") for each, what in ((grid, "grid"), (block, "block")))
            key = *sizes, layout.as_int(shared, "shared")
        configuration = self._configurations.get(key) or self._configure(device, key)
        function, keeper = self._loaded
        is_default = stream is None and not ENTERED.get()
        chosen = device.internal.default_stream if is_default else current.resolve(stream, device)
        if chosen in keeper.usage.readers and (is_default or chosen.is_plain()) and not captures.PENDING_WRITES:
            try:
                if (values := self._usual_values(args, chosen)) is not None:
                    return function.launch(*configuration, chosen.handle, *values)
            except (IndexError, TypeError, OverflowError, struct.error):
                pass  # Fall back to the checked path, which reports the real error.

        values, reads, writes = parameters.bind(self.name, self._info.parameters, args, device)
        chosen = current.resolve(stream, device, reads + writes)
        return chosen.submit(function.launch, (*configuration, chosen.handle, *values), [*reads, keeper], writes)

    def _configure(self, device: Device, key: tuple[Any, Any, int]) -> Ints:
        """Check a grid, a block and shared bytes, and return their seven numbers."""
        blocks = _dim3(key[0], device.info.max_grid, f"{self.name}: grid")
        threads, most = _dim3(key[1], device.info.max_block, f"{self.name}: block"), self._loaded[0].max_threads
        if math.prod(threads) > most:
            raise ValueError(f"{self.name}: block {threads} has more than the {most} threads it allows")
        if not 0 <= key[2] <= (room := device.info.shared_bytes - self.resources.shared_bytes):
            raise ValueError(f"{self.name}: shared is {key[2]}, and {device} has room for 0 to {room} bytes")
        self._configurations[key] = configuration = *blocks, *threads, key[2]
        return configuration

    def __repr__(self) -> str:
        return f"Kernel({self.name}({', '.join(map(str, self._info.parameters))}))"


def _are_ints(key: tuple[Any, Any, Any]) -> bool:
    grid, block, shared = key
    sizes = *(grid if type(grid) is tuple else [grid]), *(block if type(block) is tuple else [block]), shared
    return set(map(type, sizes)) == {int}


def _dim3(value: int | Sequence[int], limits: Dim3, what: str) -> Dim3:
    given = layout.as_ints(value, what)
    if not 1 <= len(given) <= 3 or not all(0 < size <= limit for size, limit in zip(given, limits, strict=False)):
        raise ValueError(f"{what} is {value}; use one to three sizes, from 1 up to {limits}")
    x, y, z, *_ = (*given, 1, 1)
    return x, y, z


class Module(Mapping[str, Kernel]):
    """The kernels of one compiled source, by name."""

    def __init__(self, built: Build, device: Device | None) -> None:
        self.binary, self.log, self.from_cache = built.binary, built.log, built.from_cache
        load = functools.cache(lambda: Code(devices.device(device), built.binary))  # at the first launch
        self._kernels = {name: Kernel(name, info, device, load) for name, info in built.kernels.items()}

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
