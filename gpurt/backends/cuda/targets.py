"""What each NVIDIA architecture offers."""

import re

from gpurt.backends.protocol import Target
from gpurt.dtypes import OCP_FP8

# KiB of shared memory for a block, by compute capability. Later chips have at least the default.
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_DEFAULT_SHARED_KIB = 99


def target(arch: str) -> Target | None:
    """sm_90 means sm_90a, which runs on the same GPUs and which wgmma needs."""
    match = re.fullmatch(r"sm_(\d+)[af]?", arch)
    if not match:
        return None
    capability = int(match[1])
    fp8 = OCP_FP8 if capability >= 89 else ()
    return Target(
        "sm_90a" if arch == "sm_90" else arch,
        warp_size=32,
        shared_bytes=_SHARED_KIB.get(capability, _DEFAULT_SHARED_KIB) << 10,
        fp8_types=fp8,
        matrix_types=("bfloat16", "float16", "tf32", *fp8) if capability >= 80 else (),
        async_copies=capability >= 80,
    )
