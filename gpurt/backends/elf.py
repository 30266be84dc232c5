"""Reads symbols and notes from the 64-bit ELF files that all the compilers produce."""

import ctypes
import struct
from typing import NamedTuple

from gpurt.errors import CompileError
from gpurt.layout import round_up

_SYMBOL_TABLE, _NOTES = 2, 7
_FUNCTION = 2
_PROTECTED = 3


class _Section(NamedTuple):
    kind: int
    address: int
    offset: int
    size: int
    link: int


class Symbol(NamedTuple):
    is_protected_function: bool
    data: memoryview


def symbols(binary: bytes) -> dict[str, Symbol]:
    """The symbols that the file defines."""
    sections = _sections(binary)
    table = next(section for section in sections if section.kind == _SYMBOL_TABLE)
    names, view = sections[table.link].offset, memoryview(binary)
    found = {}
    for name, info, other, index, value, size in struct.iter_unpack("<IBBHQQ", view[table.offset :][: table.size]):
        if 0 < index < len(sections):
            start = sections[index].offset + value - sections[index].address
            text = binary[names + name : binary.index(0, names + name)].decode()
            found[text] = Symbol(info & 15 == _FUNCTION and other & 3 == _PROTECTED, view[start : start + size])
    return found


def note(binary: bytes, owner: bytes, kind: int) -> bytes:
    for section in _sections(binary):
        at = section.offset
        while section.kind == _NOTES and at < section.offset + section.size:
            name_size, size, its_kind = struct.unpack_from("<3I", binary, at)
            start = at + 12 + round_up(name_size, 4)
            if (binary[at + 12 : start].rstrip(b"\0"), its_kind) == (owner, kind):
                return binary[start : start + size]
            at = start + round_up(size, 4)
    raise CompileError(f"the compiler's output has no {owner.decode()} note")


def _sections(binary: bytes) -> list[_Section]:
    start, entry_size, count = struct.unpack_from("<40xQ10xHH", binary)
    return [_Section(*struct.unpack_from("<4xI8xQQQI", binary, start + i * entry_size)) for i in range(count)]


def demangle(symbol: str) -> str:
    """A C++ function's declaration, from its symbol. A C function's symbol is just its name."""
    if not symbol.startswith("_Z"):
        return symbol
    demangler = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangler.restype = ctypes.c_void_p
    text = demangler(symbol.encode(), None, None, None)
    if not text:
        return symbol
    try:
        return ctypes.string_at(text).decode()
    finally:
        ctypes.CDLL(None).free(ctypes.c_void_p(text))
