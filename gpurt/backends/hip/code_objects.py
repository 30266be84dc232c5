"""Reads AMD's code objects, and the bundles of them that hipcc writes."""

import importlib
import struct
from collections.abc import Iterator
from typing import Any

from gpurt.backends import binaries
from gpurt.backends.loading import install_extra
from gpurt.backends.protocol import Entry, Resources
from gpurt.errors import CompileError


def image(binary: bytes, arch: str) -> bytes:
    is_bundle = binaries.identify(binary, "hip") is binaries.BUNDLE
    parts = [part for part in _unbundled(binary) if part] if is_bundle else [binary]  # The host's part is empty.
    if not (matches := [part for part in parts if _arch(part) == arch]):
        raise ValueError(f"it was compiled for {', '.join(map(_arch, parts)) or 'no GPU'}")
    if matches[1:]:
        raise ValueError(f"it has {len(matches)} builds for {arch}; compile it without features such as xnack")
    return matches[0]


def entries(code_object: bytes) -> dict[str, Entry]:
    return {kernel[".name"]: _entry(kernel) for kernel in _metadata(code_object)["amdhsa.kernels"]}


def _entry(kernel: dict[str, Any]) -> Entry:
    spills = 4 * kernel.get(".vgpr_spill_count", 0)  # Scalar registers spill into vector registers, not into memory.
    given = [each for each in kernel.get(".args", []) if not each[".value_kind"].startswith("hidden")]
    resources = Resources(kernel[".vgpr_count"], spills, kernel[".group_segment_fixed_size"])
    return Entry(resources, tuple(each[".size"] for each in given))


def _arch(code_object: bytes) -> str:
    binaries.identify(code_object, "hip")
    target: str = _metadata(code_object)["amdhsa.target"]  # such as amdgcn-amd-amdhsa--gfx942:xnack-
    return target.partition("--")[2].partition(":")[0]


def _metadata(code_object: bytes) -> Any:
    try:
        msgpack = importlib.import_module("msgpack")
    except ImportError:
        raise CompileError(f"reading AMD code objects needs msgpack: {install_extra('hip')}") from None
    return msgpack.unpackb(binaries.amd_metadata(code_object))


def _unbundled(bundle: bytes) -> Iterator[bytes]:
    """After the magic comes a count, and then each part's offset, its size, and its name after the name's length."""
    at = len(binaries.BUNDLE_MAGIC) + 8
    try:
        for _ in range(*struct.unpack_from("<Q", bundle, at - 8)):
            offset, size, name_length = struct.unpack_from("<3Q", bundle, at)
            yield from struct.unpack_from(f"{size}s", bundle, offset)
            at += 24 + name_length
    except (struct.error, OverflowError):
        raise binaries.cut_short(bundle) from None
