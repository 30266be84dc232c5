"""Modules: users' sources that gpurt compiles, and binaries that it loads."""

import collections
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from gpurt import backends
from gpurt.backends.loading import BadImageError
from gpurt.errors import UnsupportedError
from gpurt.jit import names as kernel_names, programs, signature
from gpurt.jit.build import Build, Defines, KernelInfo
from gpurt.jit.programs import PathLike
from gpurt.jit.signature import Parameter, Passing
from gpurt.runtime.core import current, devices
from gpurt.runtime.core.devices import Device, DeviceLike
from gpurt.runtime.core.memory import Buffer
from gpurt.runtime.core.ordering import Ordered
from gpurt.runtime.kernels.kernels import Kernel
from gpurt.runtime.launch.code import Code


class Module(Mapping[str, Kernel]):
    """A read-only mapping from names to the kernels of one source or binary. ``compile`` and ``load`` make it.

    A name is written as in C++, such as ``"image::blur"`` or ``"add<float, 4>"``, and an unknown one raises KeyError.
    ``binary`` is the compiled code as bytes, which ``load`` takes, and ``log`` is the compiler's output. ``from_cache``
    says whether the code came from the disk cache.
    """

    def __init__(self, built: Build, device: Device | None, code: Code | None = None) -> None:
        self.binary, self.log, self.from_cache = built.binary, built.log, built.from_cache
        self._device = device
        loaded = [code] if code else []

        def load() -> Code:  # It does not refer to the module, or the kernels and the module would keep each other.
            if not loaded:
                loaded.append(Code(devices.device(device), built.binary))
            return loaded[0]  # Threads that race must all get the same copy, and so the same variables.

        self._load = load
        self._kernels = {name: Kernel(name, info, device, self._load) for name, info in built.kernels.items()}
        self._spellings: dict[str, set[str]] = {}
        for name, info in built.kernels.items():
            for spelling in (name, info.symbol, *info.aliases):
                self._spellings.setdefault(kernel_names.comparable(spelling), set()).add(name)

    def __getitem__(self, name: str) -> Kernel:
        if kernel := self._kernels.get(name):
            return kernel
        matches = self._spellings.get(kernel_names.comparable(name), set()) if isinstance(name, str) else set()
        if len(matches) != 1:
            hint = "; pass a template's instance in names=" * ("<" in str(name) and not matches)
            raise KeyError(f"no kernel is named {name!r}; the module has {', '.join(self) or 'none'}{hint}")
        return self._kernels[min(matches)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    def symbol(self, name: str) -> Buffer:
        """Return the memory of the ``__device__`` or ``__constant__`` variable called ``name``.

        From then on, each launch of this module's kernels is ordered as a write to its variables. It raises KeyError if
        there is no such variable, or if it is static.
        """
        if (device := self._device) is None:
            raise UnsupportedError("this module was compiled with arch= and no device; pass device= to load it")
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        code, symbol = self._load(), kernel_names.of_variable(name)
        if not symbol.isidentifier() or not (found := device.internal.driver.variable(code.module.handle, symbol)):
            raise KeyError(f"the module has no __device__ or __constant__ variable named {name!r}, or it is static")
        if not code.is_written:
            with Ordered(current.resolve(None, device), writes=[code.keeper], runs=False):
                code.is_written = True  # Earlier launches were ordered as reads, but may have written too.
        return Buffer(code.keeper.part(*found))


def compile(
    source: PathLike,
    *,
    device: DeviceLike = None,
    arch: str | None = None,
    defines: Defines | None = None,
    headers: Mapping[str, str] | None = None,
    options: Iterable[str] = (),
    include_dirs: Iterable[PathLike] = (),
    names: Iterable[str] = (),
) -> Module:
    """Compile CUDA C++ for ``gpurt.device(device)``, or take it from the disk cache, and return its Module.

    - ``source`` is the text, or a ``pathlib.Path``, whose folder is searched for includes, as ``include_dirs`` are.
    - ``defines`` maps macros to their values, and ``headers`` maps the names of includes to their text.
    - ``options`` are compiler flags. "--use_fast_math", "-lineinfo" and "-std=c++20" work on every device.
    - ``names`` are the instances of templates to build, such as ``"sum<float, 4>"``.
    - ``arch``, such as "sm_90a" or "gfx942", compiles without a device. Unless ``device`` is also given, the kernels
      can then be inspected but not launched.

    It raises CompileError, with the compiler's log, if the source does not compile.
    """
    for name, mapping in (("defines", defines), ("headers", headers)):
        if not isinstance(mapping, Mapping | None):
            raise TypeError(f"{name} must be a mapping from names to values, not {type(mapping).__name__}")
    chosen = None
    if arch is None or device is not None:
        chosen = devices.device(device)
        if arch is not None and backends.for_arch(arch)[1].arch != chosen.info.arch:
            raise ValueError(f"arch is {arch!r}, but {chosen} is {chosen.info.arch}; pass only one of them")
        arch = chosen.info.arch
    return Module(programs.compile(source, arch, defines or {}, headers or {}, options, include_dirs, names), chosen)


def load(binary: bytes | os.PathLike[str], *, device: DeviceLike = None) -> Module:
    """Load a cubin, a fatbin, PTX or an AMD code object on ``gpurt.device(device)``, and return its Module.

    ``binary`` is bytes or a ``pathlib.Path``. Unless it is the ``binary`` of a Module, only the sizes of the kernels'
    parameters are known, so each argument's own type decides how it is passed: give 2.0, not 2, for a float. It raises
    ValueError if the binary is truncated, or is not for that device.
    """
    if not isinstance(binary, bytes | bytearray | memoryview | os.PathLike):
        raise TypeError(f"binary must be bytes or a pathlib.Path, not {type(binary).__name__}; encode PTX text first")
    what, data = (binary, Path(binary).read_bytes()) if isinstance(binary, os.PathLike) else ("it", bytes(binary))
    chosen = devices.device(device)
    try:
        code = Code(chosen, image := chosen.internal.backend.image(data, chosen.info.arch))
    except (ValueError, BadImageError) as error:
        raise ValueError(f"{chosen} ({chosen.info.arch}) cannot load {what}: {error}") from None
    entries, typed, kernels = chosen.internal.driver.entries(code.module.handle), signature.read(image), {}
    names = {symbol: kernel_names.of(symbol) for symbol in sorted(entries)}
    overloads = collections.Counter(names.values())
    for symbol, name in names.items():
        resources, sizes = entries[symbol]
        untyped = tuple(Parameter(Passing.BY_VALUE, signature.UNKNOWN, size) for size in sizes)
        kernels[name if overloads[name] == 1 else symbol] = KernelInfo(symbol, typed.get(name, untyped), resources)
    return Module(Build(image, "", kernels, from_cache=False), chosen, code)
