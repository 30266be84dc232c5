"""Learns kernels' parameter types from the compiler itself; see gpurt/signature.cuh."""

import enum
import itertools
import re
import struct
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from gpurt.backends import elf

_CODES = {"b": {1: "?"}, "i": {1: "b", 2: "h", 4: "i", 8: "q"}, "u": {1: "B", 2: "H", 4: "I", 8: "Q"}}
_CODES["f"] = {4: "f", 8: "d"}


class Passing(enum.IntEnum):
    BY_VALUE = 0
    POINTER = 1
    CONST_POINTER = 2


class Parameter(NamedTuple):
    """A parameter's type. For a pointer, the kind and size are those of what it points at."""

    passing: int
    kind: str  # NumPy's letter: b, i, u, f, or V for anything else
    size: int

    def __str__(self) -> str:
        names = {"b": "bool", "i": f"int{8 * self.size}", "u": f"uint{8 * self.size}", "f": f"float{8 * self.size}"}
        if self.passing == Passing.BY_VALUE:
            return names.get(self.kind, f"struct of {self.size} bytes")
        return f"{'const ' * (self.passing == Passing.CONST_POINTER)}{names.get(self.kind, 'void')}*"


Parameters: TypeAlias = tuple[Parameter, ...]


def code(parameter: Parameter) -> str:
    """The struct module's code for it."""
    if parameter.passing != Passing.BY_VALUE:
        return "Q"
    return _CODES.get(parameter.kind, {}).get(parameter.size, f"{parameter.size}s")


def starts(parameters: Parameters) -> tuple[int, ...]:
    """The offset of each when they are packed back to back, and then their total size."""
    return tuple(itertools.accumulate((struct.calcsize(code(each)) for each in parameters), initial=0))


def kernel_name(symbol: str) -> str:
    """The name as the source spells it: ``scale``, ``image::blur`` or ``add<float>``."""
    declaration = elf.demangle(symbol).replace("(anonymous namespace)::", "").removeprefix("void ")
    depth = 0
    for bracket in reversed(list(re.finditer(r"[()]", declaration))):
        depth += 1 if bracket[0] == ")" else -1
        if depth == 0:
            return declaration[: bracket.start()]
    return declaration


def describing(symbols: Iterable[str]) -> str:
    """Source to append to the kernels' own, which leaves a table of their parameters in the binary."""
    return "".join(f"\nGPURT_DESCRIBE({symbol}, ::{kernel_name(symbol)})" for symbol in symbols) + "\n"


def read(binary: bytes, symbols: Iterable[str]) -> dict[str, Parameters]:
    defined = elf.symbols(binary)

    def parameters(symbol: str) -> Parameters:
        *rows, _ = struct.iter_unpack("<3I", defined[f"gpurt_signature_{symbol}"].data)
        return tuple(Parameter(passing, chr(kind), size) for passing, kind, size in rows)

    return {symbol: parameters(symbol) for symbol in symbols}
