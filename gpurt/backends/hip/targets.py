"""What each AMD architecture offers. tile/atom.cuh and vendor/hip*.cuh in kernels_src/include/gpurt must agree."""

import re

from gpurt.backends.protocol import Target
from gpurt.dtypes import FNUZ_FP8, OCP_FP8

_MFMA = ("gfx90a", "gfx942", "gfx950")
# These are named one by one, because other chips of the same generations, such as gfx1250, have other instructions.
_WMMA = ("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153", "gfx1200", "gfx1201")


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
        matrix_types=("bfloat16", "float16", *fp8) if name in _MFMA + _WMMA else (),
        async_copies=False,
    )
