"""Every kernel's default variants, through the real NVRTC."""

import pytest
from support import ROOT
from variants import assert_fits, cases


@pytest.mark.parametrize(
    ("arch", "variant"), cases(["sm_75", "sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"], "sm_90a")
)
def test_it_compiles_without_spills_or_warnings_and_fits(arch, variant):
    built = variant.build(arch)
    assert_fits(arch, variant, built.kernels[variant.kernel].resources)
    assert "warning" not in built.log
    assert "Performance Loss" not in built.log  # how ptxas says that it serialised wgmma


def test_every_kernel_file_has_a_default_variant():
    """A file without one would never meet the other architectures' compilers."""
    files = {str(path.relative_to(ROOT / "kernels_src")) for path in (ROOT / "kernels_src").rglob("*.cu")}
    assert {case.values[1].path for case in cases(["sm_90a"], "sm_90a")} == files
