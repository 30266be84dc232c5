"""The stand-in's compiler: hiprtc's options and files in, the code object out, and the log to standard error.

The code object is a host library with two more sections: the metadata note that a real one has, and a plain-text
manifest that runtime/code_object.h reads.
"""

import platform
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import msgpack

# These packages' own __init__ would import NumPy and every op, which takes as long as compiling a kernel.
for package in ("gpurt", "gpurt.backends", "gpurt.backends.cpu"):
    sys.modules[package] = ModuleType(package)
    sys.modules[package].__path__ = [str(Path(__file__).parents[3].joinpath(*package.split(".")))]
sys.modules["numpy"] = ModuleType("numpy")  # gpurt.layout imports it, for functions that no compiler calls.

from gpurt.backends import elf  # noqa: E402
from gpurt.backends.cpu import host_libraries  # noqa: E402
from gpurt.backends.cpu.compiler import HostCompiler  # noqa: E402
from gpurt.backends.protocol import Program  # noqa: E402
from gpurt.errors import CompileError  # noqa: E402
from gpurt.jit import names, signature, sources  # noqa: E402


class Chip(NamedTuple):
    family: str
    lanes: int
    shared_bytes: int


class Kernel(NamedTuple):
    symbol: str
    max_threads: int
    shared_bytes: int
    parameters: tuple | None  # None unless the source describes it, which makes it launchable


CHIPS = {
    "gfx908": Chip("GFX9", 64, 64 << 10),
    "gfx90a": Chip("GFX9", 64, 64 << 10),
    "gfx942": Chip("GFX9", 64, 64 << 10),
    "gfx950": Chip("GFX9", 64, 160 << 10),
    "gfx1100": Chip("GFX11", 32, 64 << 10),
    "gfx1201": Chip("GFX12", 32, 64 << 10),
}
MAX_THREADS = 1024
METADATA_NOTE = 32
SHIM_NOPS = 8
GPU_OPTIONS = re.compile(r"-O3|--offload-arch=.*|-fgpu-.*|-fno-hip-.*|-gline-tables-only")
NOP = b"\x1f\x20\x03\xd5" if platform.machine() == "aarch64" else b"\x90"


def chosen_arch(options):
    archs = [option.removeprefix("--offload-arch=") for option in options if "--offload-arch=" in option]
    if len(archs) != 1 or archs[0] not in CHIPS:
        sys.exit(f"error: the stand-in compiles for one of {', '.join(CHIPS)}, and cannot take {' '.join(archs)}")
    return archs[0]


def compile_for_host(name, source, headers, arch, options):
    chip = CHIPS[arch]
    text = (
        f"#undef GPURT_CPU_SHARED_BYTES\n#define GPURT_CPU_SHARED_BYTES {chip.shared_bytes}\n"
        f"#define __{arch}__ 1\n#define __{chip.family}__ 1\n"
        f'#include "stand_in/dialect.h"\n#line 1 "{name}"\n{source}'
    )
    dialect = {f"stand_in/{path.name}": path.read_text() for path in Path(__file__).parent.glob("*.h")}
    headers = {**sources.with_own_headers("", dialect), **headers}
    flags = tuple(option for option in options if not GPU_OPTIONS.fullmatch(option))
    return HostCompiler().compile(Program(text, headers, options=flags), "cpu64" if chip.lanes == 64 else "cpu")


def launch_bound(code):
    """dialect.h turns __launch_bounds__ into a run of NOPs."""
    return re.match(b"(?:%s)*" % re.escape(NOP), code).end() // len(NOP) - SHIM_NOPS or MAX_THREADS


def static_shared_bytes(symbol, symbol_table):
    """The shim makes __shared__ variables thread-local. This counts those in the kernel's own body."""
    scope = symbol.removeprefix("_Z") if symbol.startswith("_Z") else f"{len(symbol)}{symbol}"
    return sum(int(size, 0) for size in re.findall(rf"(\w+) TLS .* _ZZ{scope}E", symbol_table))


def size(parameter):
    return parameter.size if parameter.passing == signature.Passing.BY_VALUE else 8


def metadata_note(arch, kernels):
    unknown = (".vgpr_spill_count", ".sgpr_spill_count", ".private_segment_fixed_size")
    described = [
        {
            ".name": kernel.symbol,
            ".symbol": f"{kernel.symbol}.kd",
            ".max_flat_workgroup_size": kernel.max_threads,
            ".group_segment_fixed_size": kernel.shared_bytes,
            ".wavefront_size": CHIPS[arch].lanes,
            ".args": [{".size": size(each), ".value_kind": "by_value"} for each in kernel.parameters or ()],
            ".vgpr_count": 1,  # host code has no such figures
            ".sgpr_count": 1,
            **dict.fromkeys(unknown, 0),
        }
        for kernel in kernels
    ]
    body = msgpack.packb({"amdhsa.target": f"amdgcn-amd-amdhsa--{arch}", "amdhsa.kernels": described})
    return struct.pack("<3I8s", len(b"AMDGPU\0"), len(body), METADATA_NOTE, b"AMDGPU") + body + bytes(-len(body) % 4)


def manifest(arch, kernels, defined):
    """The architecture, the variables' offsets from an exported function, and the launchable kernels' parameters."""
    anchor = host_libraries.anchor(CHIPS[arch].lanes)
    variables = {name: each for name, each in defined.items() if each.is_writable and each.size}
    words = [arch, anchor, len(variables)]
    for name, variable in variables.items():
        words += name, variable.address - defined[anchor].address, variable.size
    for *head, parameters in kernels:
        if parameters is not None:
            words += *head, len(parameters)
            for parameter in parameters:
                words += size(parameter), int(parameter.passing != signature.Passing.BY_VALUE)
    return " ".join(map(str, words)).encode()


def code_object(compiled, arch, folder):
    library, defined = folder / "kernel.so", elf.symbols(compiled.binary)
    library.write_bytes(compiled.binary)
    symbol_table = subprocess.check_output(["readelf", "--syms", "--wide", library], text=True)
    tables = signature.read(compiled.binary)
    kernels = [
        Kernel(
            each, launch_bound(defined[each].data), static_shared_bytes(each, symbol_table), tables.get(names.of(each))
        )
        for each in compiled.kernels
    ]
    for kernel in kernels:
        if kernel.shared_bytes > CHIPS[arch].shared_bytes:
            sys.exit(f"error: {kernel.symbol} has {kernel.shared_bytes} bytes of local memory, too many for {arch}")

    (folder / "note").write_bytes(metadata_note(arch, kernels))
    (folder / "manifest").write_bytes(manifest(arch, kernels, defined))
    sections = ("--add-section", ".note=note", "--add-section", ".stand_in=manifest")
    subprocess.run(["objcopy", *sections, library], cwd=folder, check=True)
    return library.read_bytes()


def main():
    arch = chosen_arch(sys.argv[1:])
    name, source, *rest = sys.stdin.buffer.read().decode().split("\0")[:-1]
    try:
        compiled = compile_for_host(name, source, dict(zip(rest[::2], rest[1::2], strict=True)), arch, sys.argv[1:])
    except CompileError as error:
        sys.exit(error.log or str(error))
    sys.stderr.write(compiled.log)
    with tempfile.TemporaryDirectory(prefix="stand-in-") as folder:
        sys.stdout.buffer.write(code_object(compiled, arch, Path(folder)))


if __name__ == "__main__":
    main()
