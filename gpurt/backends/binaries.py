"""Tells which back end a user's binary is for, and whether it is whole."""

import re
from typing import NamedTuple

from gpurt.backends import elf

_CUDA_MACHINE = 190
_FATBIN = b"\x50\xed\x55\xba"
_PTX = re.compile(rb"^\s*\.version\s+\d", re.MULTILINE)
_METADATA_NOTE = 32


class Format(NamedTuple):
    name: str
    backend: str


CUBIN, FATBIN, PTX = (Format(name, "cuda") for name in ("a cubin", "a fatbin", "PTX"))
CODE_OBJECT, BUNDLE = Format("an AMD code object", "hip"), Format("a bundle of AMD code objects", "hip")
HOST_LIBRARY = Format("a library for the host", "cpu")

BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"


def amd_metadata(binary: bytes) -> bytes | None:
    return elf.note(binary, b"AMDGPU", _METADATA_NOTE)


def identify(binary: bytes, backend: str) -> Format:
    """Raises ValueError unless the binary is whole, and is for that back end."""
    found = _format(binary)
    if found.backend != backend:
        raise ValueError(f"it is {found.name}, which only a {found.backend} device can load")
    return found


def cut_short(binary: bytes) -> ValueError:
    return ValueError(f"it is truncated or damaged, at {len(binary):,} bytes")


def _format(binary: bytes) -> Format:
    if binary.startswith(elf.MAGIC):
        if not elf.is_whole(binary):
            raise cut_short(binary)
        return CUBIN if elf.machine(binary) == _CUDA_MACHINE else CODE_OBJECT if amd_metadata(binary) else HOST_LIBRARY
    if binary.startswith(_FATBIN):
        header, rest = int.from_bytes(binary[6:8], "little"), int.from_bytes(binary[8:16], "little")
        if len(binary) < max(16, header + rest):
            raise cut_short(binary)
        return FATBIN
    if binary.startswith(BUNDLE_MAGIC):
        return BUNDLE
    if b"\0" not in binary.rstrip(b"\0") and _PTX.search(binary):
        return PTX
    raise ValueError("it is not a cubin, a fatbin, PTX or an uncompressed AMD code object")
