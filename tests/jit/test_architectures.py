"""Every kernel's default variants, through the real compiler."""

import pytest

from gpurt import backends
from gpurt.ops import default_variants

NVIDIA = ["sm_75", "sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]


def cases():
    for arch in NVIDIA:
        seen = set()
        for variant in default_variants(backends.for_arch(arch)[1]):
            quick = arch == "sm_90a" and variant.path not in seen
            seen.add(variant.path)
            yield pytest.param(arch, variant, id=f"{arch} {variant}", marks=[] if quick else [pytest.mark.full])


@pytest.mark.parametrize(("arch", "variant"), list(cases()))
def test_it_compiles_without_spills_or_warnings_and_fits(arch, variant):
    built = variant.build(arch)
    resources = built.kernels[variant.kernel].resources
    assert resources.registers > 0
    assert resources.spills == 0
    assert "warning" not in built.log
    assert "Performance Loss" not in built.log  # how ptxas says that it serialised wgmma
    dynamic = dict(variant.defines).get("GPURT_SHARED_BYTES", 0)
    assert resources.shared_bytes + dynamic <= backends.for_arch(arch)[1].shared_bytes
