"""Builds a source for an architecture, or finds the result in the disk cache."""

import hashlib
import json
import numbers
import operator
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from typing import NamedTuple, Self, TypeAlias

from gpurt import backends, settings
from gpurt.backends.protocol import Compiled, Compiler, Program, Resources
from gpurt.dtypes import DType
from gpurt.errors import CompileError
from gpurt.jit import arguments, names, progress, signature, sources
from gpurt.jit.cache import DiskCache
from gpurt.jit.signature import Parameter, Parameters

Defines: TypeAlias = Mapping[str, str | int | float | None]

PREAMBLE = '#ifdef GPURT_CPU\n#include "gpurt/cpu/shim.h"\n#endif\n#include "gpurt/signature.cuh"\n'

_FORMAT = 2  # Raise it when the payload, or the way that it is built, changes.


class KernelInfo(NamedTuple):
    symbol: str
    parameters: Parameters
    resources: Resources
    aliases: tuple[str, ...] = ()  # the source's other names for it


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
    starts_early: bool = False  # See gpurt/hopper/dependent_launch.cuh.

    def also(self, **defines: DType | str | int) -> Self:
        """Add a macro ``GPURT_<NAME>`` for each keyword, less any trailing ``_``. A dtype becomes its C++ name."""
        values = (each.in_kernels if isinstance(each, DType) else each for each in defines.values())
        texts = (each if isinstance(each, str) else operator.index(each + 0) for each in values)  # True becomes 1.
        added = zip((f"GPURT_{name.upper().rstrip('_')}" for name in defines), texts, strict=True)
        return self._replace(defines=(*self.defines, *added))

    def build(self, arch: str) -> Build:
        source = f"{sources.read(self.path)}\n{arguments.describing(self.kernel, self.arguments)}"
        defines = dict(self.defines)
        before, source = PREAMBLE + as_directives(defines), f"{source}\n\n{undefining(defines)}"
        program = Program(source, sources.with_own_headers(before + source, {}), before)
        built = build(program, arch, f"{self.kernel} in {self}".rstrip(), [self.kernel])
        arguments.read(built.binary, self.kernel, self.arguments, built.kernels[self.kernel].parameters)
        return built

    def __str__(self) -> str:
        values = " ".join(f"{name.removeprefix('GPURT_').lower()}={value}" for name, value in self.defines)
        return f"{self.path} {values}"


def build(
    program: Program, arch: str, title: str, symbols: Sequence[str] | None = None, instances: Sequence[str] = ()
) -> Build:
    """Compile the program, or load it from the cache. Without ``symbols``, an extra compilation finds the kernels.

    ``instances`` are those that the program instantiates; see ``signature.instantiating``.
    """
    backend, target = backends.for_arch(arch)
    compiler = backend.COMPILER.identity(target.arch, program.uses_toolkit)
    identity = json.dumps([_FORMAT, compiler, target.arch, program], sort_keys=True)
    key = hashlib.sha256(identity.encode()).hexdigest()

    is_allowed = _may_compile()  # A bad value is an error even when the cache has the kernel.
    cache = DiskCache.from_environment()
    if payload := cache.load(key):
        return _decode(payload)
    if not is_allowed:
        raise CompileError(
            f"GPURT_COMPILE is never, and {cache.folder} does not have {title} for {target.arch}; "
            "run once without that variable, with the same versions of gpurt and the compiler, to fill it"
        )
    started = time.perf_counter()
    with progress.compiling():
        built = _compile(backend.COMPILER, program, target.arch, symbols, instances)
    seconds = time.perf_counter() - started
    settings.log().info("compiled %s for %s in %.2f s", ", ".join(built.kernels), target.arch, seconds)
    cache.store(key, _encode(built))
    return built


def _may_compile() -> bool:
    return settings.one_of(settings.read("GPURT_COMPILE") or "auto", ("auto", "never"), "GPURT_COMPILE") == "auto"


def is_one_line(text: str) -> bool:
    return not set(text) & set("\r\n\0") and not text.rstrip().endswith("\\")


def as_directives(defines: Defines) -> str:
    lines = []
    for name, value in defines.items():
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f"defines: {name!r} is not a macro name")
        if value is not None and not isinstance(value, str | numbers.Real):
            raise TypeError(f"defines: {name} must be a string, a number or None, not {type(value).__name__}")
        text = "1" if value is None else str(int(value) if isinstance(value, bool) else value)
        if not is_one_line(text):
            raise ValueError(f"defines: the value of {name} must be a single line, not {text!r}")
        lines.append(f"#define {name} {text}\n")
    return "".join(sorted(lines))


def undefining(macros: Iterable[str]) -> str:
    """The #undef lines that follow the source, so that its macros do not rewrite the appended signatures."""
    return "".join(f"#undef {name}\n" for name in sorted(macros))


def _compile(
    compiler: Compiler, program: Program, arch: str, symbols: Sequence[str] | None, instances: Sequence[str]
) -> Build:
    if symbols is None:
        spellings, compiled = _find_kernels(compiler, program, arch, len(instances))
    else:
        spellings = {symbol: symbol for symbol in symbols}
        compiled = compiler.compile(program._replace(source=program.source + signature.describing(spellings)), arch)
    aliases = {name: [spellings[symbol]] for name, symbol in _by_name(spellings).items()}
    for instance, index in zip(instances, signature.read_instances(compiled.binary) if instances else (), strict=True):
        if index is None:
            raise CompileError(f"names has {instance!r}, which is not a __global__ function")
        [*aliases.values()][index].append(instance)
    # A symbol in an unnamed namespace may differ from the first compilation's.
    parameters, final = signature.read(compiled.binary), _by_name(compiled.kernels)
    kernels = {
        name: KernelInfo(final[name], parameters[name], compiled.kernels[final[name]], (*aliases[name],))
        for name in sorted(aliases)
    }
    return Build(compiled.binary, compiled.log, kernels, from_cache=False)


def _find_kernels(compiler: Compiler, program: Program, arch: str, instances: int) -> tuple[dict[str, str], Compiled]:
    """Each symbol's qualified name, and the program compiled with its tables. The compiler checks the guessed names."""
    found, texts = _by_name(compiler.compile(program, arch).kernels), (program.source, *program.headers.values())
    guessed = {symbol: names.qualified(symbol, texts) for symbol in found.values()}
    plain, log = {symbol: name for name, symbol in found.items()}, ""
    for spellings in [guessed] if guessed == plain else [guessed, plain]:
        tables = signature.describing(spellings) + signature.identifying(spellings, instances)
        try:
            compiled = compiler.compile(program._replace(source=program.source + tables), arch)
        except CompileError as error:
            log = log or error.log
        else:
            if signature.has_true_names(compiled.binary, spellings):
                return spellings, compiled
    raise CompileError(
        f"the source compiles, but gpurt cannot refer to its kernels as {', '.join(guessed.values())}; "
        'if macros hide the namespace of an extern "C" one, move it out or drop the extern "C"',
        log,
    )


def _by_name(symbols: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for symbol in symbols:
        if found.setdefault(name := names.of(symbol), symbol) != symbol:
            raise CompileError(f"several kernels are named {name}; give each its own name")
    return found


def _encode(built: Build) -> bytes:
    """A line of JSON, then the binary."""
    return json.dumps([built.log, built.kernels], default=astuple).encode() + b"\n" + built.binary


def _decode(payload: bytes) -> Build:
    header, _, binary = payload.partition(b"\n")
    log, described = json.loads(header)
    kernels = {
        name: KernelInfo(symbol, tuple(Parameter(*row) for row in rows), Resources(*resources), tuple(aliases))
        for name, (symbol, rows, resources, aliases) in described.items()
    }
    return Build(binary, log, kernels, from_cache=True)
