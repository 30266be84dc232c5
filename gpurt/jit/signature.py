"""Learns kernels' parameter types from the compiler itself; see gpurt/signature.cuh."""

import enum
import itertools
import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gpurt.backends import elf
from gpurt.jit import names

_CODES = {"b": {1: "?"}, "i": {1: "b", 2: "h", 4: "i", 8: "q"}, "u": {1: "B", 2: "H", 4: "I", 8: "Q"}}
_CODES["f"] = {4: "f", 8: "d"}
_TABLE, _LINKAGE = "gpurt_signature_", "gpurt_linkage"

_FP8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
SMALL_FLOATS = {"e": "float16", "E": "bfloat16", **{str(at): f"float8_{name}" for at, name in enumerate(_FP8, 1)}}
UNKNOWN = "?"  # the kind of every parameter in a binary that gpurt did not compile


class Passing(enum.IntEnum):
    BY_VALUE = 0
    POINTER = 1
    CONST_POINTER = 2


class Parameter(NamedTuple):
    """A parameter's type. For a pointer, the kind and size are those of what it points at."""

    passing: int
    kind: str  # NumPy's b, i, u or f, a letter of SMALL_FLOATS for one or several of them, or V for anything else
    size: int

    def __str__(self) -> str:
        bits = 8 * self.size
        name = {"b": "bool", "i": f"int{bits}", "u": f"uint{bits}", "f": f"float{bits}", **SMALL_FLOATS}.get(self.kind)
        if self.passing != Passing.BY_VALUE:
            return f"{'const ' * (self.passing == Passing.CONST_POINTER)}{name or 'void'}*"
        if self.kind == UNKNOWN:
            return f"parameter of {self.size} bytes"
        return name if name and not self.is_struct else f"struct of {self.size} bytes"

    @property
    def is_struct(self) -> bool:
        """A pair or a vector of small floats is one too."""
        if name := SMALL_FLOATS.get(self.kind):
            return self.size > (1 if name.startswith("float8") else 2)
        return self.kind == "V"


Parameters: TypeAlias = tuple[Parameter, ...]


def code(parameter: Parameter) -> str:
    """The struct module's code for it."""
    if parameter.passing != Passing.BY_VALUE:
        return "Q"
    return _CODES.get(parameter.kind, {}).get(parameter.size, f"{parameter.size}s")


def starts(parameters: Parameters) -> tuple[int, ...]:
    """The offset of each when they are packed back to back, and then their total size."""
    return tuple(itertools.accumulate((struct.calcsize(code(each)) for each in parameters), initial=0))


def instantiating(instances: Sequence[str]) -> str:
    """Source that makes the compiler build these instances of templates."""
    return "".join(f"using gpurt_instance_{at} = {_as_type(name)};\n" for at, name in enumerate(instances))


def describing(spellings: Mapping[str, str]) -> str:
    """Source to append, which leaves each kernel's parameters in the binary. It takes each symbol's qualified name."""
    return "".join(f"\nGPURT_DESCRIBE({symbol}, ::{spelling})" for symbol, spelling in spellings.items()) + "\n"


def identifying(spellings: Mapping[str, str], instances: int) -> str:
    """More to append to a user's source, for ``read_instances`` and ``has_true_names``."""
    kernels = "".join(f", {_as_type(f'::{spelling}')}" for spelling in spellings.values())
    positions = "".join(f"gpurt_signature::position<gpurt_instance_{at}{kernels}>(), " for at in range(instances))
    in_c = (spelling for symbol, spelling in spellings.items() if names.is_c(symbol))
    linkages = "".join(f"&gpurt_signature::{_LINKAGE}<&::{spelling}>, " for spelling in in_c)
    tables = f"unsigned gpurt_instances[] = {{{positions}1}}", f"char* gpurt_in_c[] = {{{linkages}nullptr}}"
    return "".join(f'extern "C" {{ __device__ __attribute__((used)) {table}; }}\n' for table in tables)


def has_true_names(binary: bytes, symbols: Iterable[str]) -> bool:
    """Whether each C kernel's spelling led to that kernel. A C++ function's symbol has parameters after its name."""
    marks = [symbol for symbol in elf.symbols(binary) if _LINKAGE in symbol]
    in_c = (symbol for symbol in symbols if names.is_c(symbol))
    return all(any(re.search(rf"{len(symbol)}{re.escape(symbol)}E+$", mark) for mark in marks) for symbol in in_c)


def _as_type(kernel: str) -> str:
    return f"gpurt_signature::Instance<&{kernel}>"


def read(binary: bytes) -> dict[str, Parameters]:
    """The parameters of each kernel that the binary has a table for, by the kernel's name."""

    def parameters(table: memoryview) -> Parameters:
        *rows, _ = struct.iter_unpack("<3I", table)
        return tuple(Parameter(passing, chr(kind), size) for passing, kind, size in rows)

    tables = {name: symbol.data for name, symbol in elf.symbols(binary).items() if name.startswith(_TABLE)}
    return {names.of(name.removeprefix(_TABLE)): parameters(table) for name, table in tables.items()}


def read_instances(binary: bytes) -> list[int | None]:
    """For each instance, its index among the spellings, if it is a kernel."""
    *positions, _ = elf.symbols(binary)["gpurt_instances"].data.cast("I")
    return [position - 1 if position else None for position in positions]
