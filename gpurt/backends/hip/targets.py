"""What each AMD architecture offers. kernels_src/include/gpurt/vendor/hip*.cuh must agree."""

import re

from gpurt.backends.protocol import Target
from gpurt.dtypes import FNUZ_FP8, OCP_FP8

_MFMA = ("gfx90a", "gfx942", "gfx950")


def target(arch: str) -> Target | None:
    """Features such as ``:xnack-`` are dropped: code built without them runs with either setting."""
    match = re.fullmatch(r"(gfx([0-9]+)[0-9a-f]{2})(:[a-z]+[+-])*", arch)
    if not match:
        return None
    name, generation = match[1], int(match[2])
    fp8 = FNUZ_FP8 if name == "gfx942" else OCP_FP8 if name == "gfx950" or generation >= 12 else ()
    return Target(
        name,
        warp_size=64 if generation < 10 else 32,
        shared_bytes=(160 if name == "gfx950" else 64) << 10,
        fp8_types=fp8,
        matrix_types=("bfloat16", "float16", *fp8) if name in _MFMA else (),
        async_copies=False,
    )
