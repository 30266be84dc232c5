"""The default kernel variants as test cases."""

import pytest

from gpurt import backends
from gpurt.dispatch.registry import default_variants


def cases(architectures, quick):
    """All for the architecture ``quick``, and each file's first for the others. Without --full, only what is both."""
    found = []
    for arch in architectures:
        seen = set()
        for variant in default_variants(backends.for_arch(arch)[1]):
            marks = [] if arch == quick and variant.path not in seen else [pytest.mark.full]
            if arch == quick or variant.path not in seen:
                found.append(pytest.param(arch, variant, id=f"{arch} {variant}", marks=marks))
            seen.add(variant.path)
    return found


def assert_fits(arch, variant, resources):
    assert resources.registers > 0 or variant.path == "timing/stall.cu"  # On AMD it needs only scalar ones.
    dynamic = dict(variant.defines).get("GPURT_SHARED_BYTES", 0)  # only matrix kernels have any
    # A compiler may trade a word or two for occupancy, and attention's accumulators leave it next to no registers.
    most = 32 if variant.path.startswith("attention/") else 0 if dynamic else 16
    if (arch, variant.path) == ("sm_90a", "conv3d/portable.cu"):
        most = 44  # NVRTC 12.8 and 13.0 spill that much, and it is still faster than without prefetching.
    assert resources.spills <= most
    assert resources.shared_bytes + dynamic <= backends.for_arch(arch)[1].shared_bytes
