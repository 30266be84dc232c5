"""Reads the shared libraries that kernels are built into; see gpurt_anchor in gpurt/cpu/shim.h."""

from collections.abc import Mapping

from gpurt.backends import binaries, elf

_MARK_BYTES = 8


def anchor(warp_size: int) -> str:
    return f"gpurt_anchor_{warp_size}"


def kernels(symbols: Mapping[str, elf.Symbol], warp_size: int) -> list[str]:
    """The functions that start as the anchor does. A name with a dot is a piece that the optimiser split off."""
    mark = symbols[anchor(warp_size)].data[:_MARK_BYTES]
    marked = (name for name, symbol in symbols.items() if symbol.is_function and symbol.data[:_MARK_BYTES] == mark)
    return [name for name in marked if name != anchor(warp_size) and "." not in name]


def check(binary: bytes, warp_size: int) -> None:
    binaries.identify(binary, "cpu")
    if anchor(warp_size) not in elf.symbols(binary):
        raise ValueError("it is a library for the host, but gpurt.compile did not build it for this device")
