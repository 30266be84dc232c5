"""Builds a source for an architecture, or finds the result in the disk cache."""

import hashlib
import json
import numbers
import operator
import time
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import NamedTuple, Self, TypeAlias

from gpurt import backends, settings
from gpurt.backends.protocol import Compiler, Resources
from gpurt.dtypes import DType
from gpurt.errors import CompileError
from gpurt.jit import arguments, progress, signature, sources
from gpurt.jit.cache import DiskCache
from gpurt.jit.signature import Parameter, Parameters

Defines: TypeAlias = Mapping[str, str | int | float | None]

_FORMAT = 1  # Raise it when the payload, or the way that it is built, changes.


class KernelInfo(NamedTuple):
    symbol: str
    parameters: Parameters
    resources: Resources


class Build(NamedTuple):
    binary: bytes
    log: str
    kernels: Mapping[str, KernelInfo]  # by name
    from_cache: bool


class Variant(NamedTuple):
    """One of gpurt's own kernels, specialised."""

    path: str  # under kernels_src/
    kernel: str
    arguments: type  # a NamedTuple with a field for each parameter; see arguments.py
    defines: tuple[tuple[str, str | int], ...] = ()

    def also(self, **defines: DType | str | int) -> Self:
        """Add a macro ``GPURT_<NAME>`` for each keyword, less any trailing ``_``. A dtype becomes its C++ name."""
        values = (each.in_kernels if isinstance(each, DType) else each for each in defines.values())
        texts = (each if isinstance(each, str) else operator.index(each + 0) for each in values)  # True becomes 1.
        added = zip((f"GPURT_{name.upper().rstrip('_')}" for name in defines), texts, strict=True)
        return self._replace(defines=(*self.defines, *added))

    def build(self, arch: str) -> Build:
        source = f"{sources.read(self.path)}\n{arguments.describing(self.kernel, self.arguments)}"
        built = build(source, arch, dict(self.defines), {}, [self.kernel])
        arguments.read(built.binary, self.kernel, self.arguments, built.kernels[self.kernel].parameters)
        return built

    def __str__(self) -> str:
        values = " ".join(f"{name.removeprefix('GPURT_').lower()}={value}" for name, value in self.defines)
        return f"{self.path} {values}"


def build(
    source: str, arch: str, defines: Defines, headers: Mapping[str, str], symbols: Sequence[str] | None = None
) -> Build:
    """Compile the source, or load it from the cache. Without ``symbols``, an extra compilation finds the kernels."""
    backend, target = backends.for_arch(arch)
    if "\0" in source:
        raise ValueError("the source contains a NUL character")
    preamble = '#ifdef GPURT_CPU\n#include "gpurt/cpu/shim.h"\n#endif\n#include "gpurt/signature.cuh"\n'
    text = f"{preamble}{_as_directives(defines)}#line 1\n{source}\n\n"
    text += "".join(f"#undef {name}\n" for name in sorted(defines))  # They must not rewrite the signatures that follow.
    all_headers = sources.with_own_headers(text, headers)
    identity = [_FORMAT, backend.COMPILER.identity(target.arch), target.arch, text, sorted(all_headers.items())]
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()

    cache = DiskCache.from_environment()
    if payload := cache.load(key):
        return _decode(payload)
    started = time.perf_counter()
    with progress.compiling():
        built = _compile(backend.COMPILER, text, all_headers, target.arch, symbols)
    seconds = time.perf_counter() - started
    settings.log().info("compiled %s for %s in %.2f s", ", ".join(built.kernels), target.arch, seconds)
    cache.store(key, _encode(built))
    return built


def _as_directives(defines: Defines) -> str:
    lines = []
    for name, value in defines.items():
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f"defines: {name!r} is not a macro name")
        if value is not None and not isinstance(value, str | numbers.Real):
            raise TypeError(f"defines: {name} must be a string, a number or None, not {type(value).__name__}")
        text = "1" if value is None else str(int(value) if isinstance(value, bool) else value)
        if set(text) & set("\r\n\0") or text.rstrip().endswith("\\"):
            raise ValueError(f"defines: the value of {name} must be a single line, not {text!r}")
        lines.append(f"#define {name} {text}\n")
    return "".join(sorted(lines))


def _compile(
    compiler: Compiler, text: str, headers: Mapping[str, str], arch: str, symbols: Sequence[str] | None
) -> Build:
    if symbols is None:
        symbols = list(compiler.compile(text, headers, arch).kernels)
    names = [signature.kernel_name(symbol) for symbol in symbols]
    if overloaded := {name for name in names if names.count(name) > 1}:
        raise CompileError(f"several kernels are named {', '.join(sorted(overloaded))}; give each its own name")
    compiled = compiler.compile(text + signature.describing(symbols), headers, arch)
    parameters = signature.read(compiled.binary, symbols)
    kernels = {
        name: KernelInfo(symbol, parameters[symbol], compiled.kernels[symbol])
        for name, symbol in sorted(zip(names, symbols, strict=True))
    }
    return Build(compiled.binary, compiled.log, kernels, from_cache=False)


def _encode(built: Build) -> bytes:
    """A line of JSON, then the binary."""
    kernels = {name: (info.symbol, info.parameters, astuple(info.resources)) for name, info in built.kernels.items()}
    return json.dumps([built.log, kernels]).encode() + b"\n" + built.binary


def _decode(payload: bytes) -> Build:
    header, _, binary = payload.partition(b"\n")
    log, described = json.loads(header)
    kernels = {
        name: KernelInfo(symbol, tuple(Parameter(*row) for row in rows), Resources(*resources))
        for name, (symbol, rows, resources) in described.items()
    }
    return Build(binary, log, kernels, from_cache=True)
