"""The host as a device. It runs real kernel source, slowly, so that kernels can be tested anywhere."""

from gpurt.backends.cpu import host_libraries
from gpurt.backends.cpu.compiler import TARGETS, HostCompiler
from gpurt.backends.cpu.driver import CpuDriver
from gpurt.backends.protocol import Library, Target

NAME = "cpu"
DLPACK_DEVICE = 1
DLPACK_DEFAULT_STREAM: int | None = None
COMPILER = HostCompiler()


def target(arch: str) -> Target | None:
    return TARGETS.get(arch)


def has_hardware() -> bool:
    return True


def device_count() -> int:
    """The same host twice: cpu:0 has warps of 32 lanes, and cpu:1 of 64."""
    return len(TARGETS)


def open(index: int) -> CpuDriver:
    return CpuDriver(list(TARGETS.values())[index])


def device_of(address: int) -> int | None:
    return None


def image(binary: bytes, arch: str) -> bytes:
    host_libraries.check(binary, TARGETS[arch].warp_size)
    return binary


def ranges() -> None:
    return None


def library(name: str) -> Library:
    return Library(name, problem="the cpu device uses none", install="use a GPU")


def libraries() -> list[Library]:
    return [COMPILER.describe()]


def conflicts() -> list[str]:
    return []
