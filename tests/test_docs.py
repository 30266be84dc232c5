"""The manual's examples run, and print what their comments say."""

import re

import pytest
from support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDE = ROOT / "CONTRIBUTING.md"
FRAMEWORKS = ["transformers", "torch", "jax.numpy"]


def examples(page, raw=False):
    """Those that call a vendor's library are raw. They need a GPU, and stand alone."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [block for block in blocks if bool(re.search(r"\.blas(lt)?\(", block)) == raw]


def check(code, device):
    printed = run_python(code, GPURT_DEVICE=device, XLA_PYTHON_CLIENT_PREALLOCATE="false").splitlines()
    for promised in re.findall(r"print\(.*\)  # (.*)", code):
        assert promised in printed
    return printed


# A page's examples are one program, but each of the README's stands alone.
PROGRAMS = {page.name: "".join(examples(page)) for page in [*PAGES[1:], GUIDE] if examples(page)}
PROGRAMS |= {f"README.md-{number}": block for number, block in enumerate(examples(PAGES[0]))}


@pytest.mark.parametrize("code", PROGRAMS.values(), ids=PROGRAMS)
def test_examples(code, real_device, request):
    for module in FRAMEWORKS:
        if re.search(rf"^import .*\b{module}\b", code, re.MULTILINE):
            if real_device.backend != "cpu":
                pytest.skip("the framework chooses the device, so one run is enough")
            pytest.importorskip(module, reason=f"needs {module}, which --full installs")
    if ".autotune(" in code:  # a stored winner would change other tests' plans
        request.getfixturevalue("cache_dir")
    check(code, real_device)


def test_the_raw_library_call(gpu):
    assert check(*examples(ROOT / "docs" / "matmul.md", raw=True), gpu)


@pytest.mark.parametrize("page", [*PAGES, GUIDE], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()
