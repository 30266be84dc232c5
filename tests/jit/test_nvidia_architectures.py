"""Every kernel's default variants, through the real NVRTC."""

import pytest
from variants import assert_fits, cases


@pytest.mark.parametrize(
    ("arch", "variant"), cases(["sm_75", "sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"], "sm_90a")
)
def test_it_compiles_without_spills_or_warnings_and_fits(arch, variant):
    built = variant.build(arch)
    assert_fits(arch, variant, built.kernels[variant.kernel].resources)
    assert "warning" not in built.log
    assert "Performance Loss" not in built.log  # how ptxas says that it serialised wgmma
