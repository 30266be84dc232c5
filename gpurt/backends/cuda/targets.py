"""What each NVIDIA architecture offers."""

import re

from gpurt.backends.protocol import Target
from gpurt.dtypes import OCP_FP8

# KiB of shared memory for a block, by compute capability. Later chips have at least the default.
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_DEFAULT_SHARED_KIB = 99


def arch_of(capability: int) -> str:
    """The architecture to compile for. Hopper's is sm_90a, because wgmma needs it."""
    return "sm_90a" if capability == 90 else f"sm_{capability}"


def target(arch: str) -> Target | None:
    match = re.fullmatch(r"sm_(\d+)[af]?", arch)
    if not match:
        return None
    capability = int(match[1])
    fp8 = OCP_FP8 if capability >= 89 else ()
    return Target(
        arch,
        warp_size=32,
        shared_bytes=_SHARED_KIB.get(capability, _DEFAULT_SHARED_KIB) << 10,
        fp8_types=fp8,
        matrix_types=("bfloat16", "float16", "tf32", *fp8) if capability >= 80 else (),
        async_copies=capability >= 80,
    )
