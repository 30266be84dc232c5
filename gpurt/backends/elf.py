"""Reads symbols and notes from the 64-bit ELF files that all the compilers produce."""

import ctypes
import struct
from typing import NamedTuple

from gpurt.layout import round_up

MAGIC = b"\x7fELF\x02\x01"  # with 64 bits, little-endian

_PROGRAM_BITS, _SYMBOL_TABLE, _STRINGS, _NOTES, _NO_BITS = 1, 2, 3, 7, 8
_STORED = (_PROGRAM_BITS, _SYMBOL_TABLE, _STRINGS, _NOTES)  # A vendor's own kinds may take no room in the file.
_FUNCTION = 2
_WRITABLE = 1


class _Section(NamedTuple):
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


class Symbol(NamedTuple):
    is_function: bool
    is_writable: bool
    address: int
    size: int
    data: memoryview


def machine(binary: bytes) -> int:
    return int.from_bytes(binary[18:20], "little")


def is_whole(binary: bytes) -> bool:
    """Whether the file holds all that its headers list. A driver is given no length, and would read past the end."""
    try:
        start, entry_size, count = struct.unpack_from("<32xQ14xHH", binary)  # the program headers
        ends = [each.offset + each.size for each in _sections(binary) if each.kind in _STORED]
    except (struct.error, OverflowError):
        return False
    return bool(ends) and max(start + entry_size * count, *ends) <= len(binary)


def symbols(binary: bytes) -> dict[str, Symbol]:
    """The symbols that the file defines. Any other kind of file has none."""
    sections = _sections(binary) if binary.startswith(MAGIC) else []
    if not (table := next((section for section in sections if section.kind == _SYMBOL_TABLE), None)):
        return {}
    names, view = sections[table.link].offset, memoryview(binary)
    found = {}
    for name, info, index, value, size in struct.iter_unpack("<IBxHQQ", view[table.offset :][: table.size]):
        if 0 < index < len(sections):
            section = sections[index]
            data = view[section.offset + value - section.address :][: 0 if section.kind == _NO_BITS else size]
            text = binary[names + name : binary.index(0, names + name)].decode()
            found[text] = Symbol(info & 15 == _FUNCTION, bool(section.flags & _WRITABLE), value, size, data)
    return found


def note(binary: bytes, owner: bytes, kind: int) -> bytes | None:
    for section in _sections(binary):
        at = section.offset
        while section.kind == _NOTES and at < section.offset + section.size:
            name_size, size, its_kind = struct.unpack_from("<3I", binary, at)
            start = at + 12 + round_up(name_size, 4)
            if (binary[at + 12 : start].rstrip(b"\0"), its_kind) == (owner, kind):
                return binary[start : start + size]
            at = start + round_up(size, 4)
    return None


def _sections(binary: bytes) -> list[_Section]:
    start, entry_size, count = struct.unpack_from("<40xQ10xHH", binary)
    return [_Section(*struct.unpack_from("<4xIQQQQI20x", binary, start + i * entry_size)) for i in range(count)]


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
