"""The manual's examples run, and print what their comments say."""

import re

import pytest
from support import ROOT, finish, run_python, start_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, raw=False):
    """Those that call a vendor's library are raw. They need a GPU, and stand alone."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return "".join(block for block in blocks if bool(re.search(r"\.blas(lt)?\(", block)) == raw)


def check(code, device):
    printed = run_python(code, GPURT_DEVICE=device, XLA_PYTHON_CLIENT_PREALLOCATE="false").splitlines()
    for promised in re.findall(r"print\(.*\)  # (.*)", code):
        assert promised in printed
    return printed


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples(page, device, request):
    code = examples(page)
    if "import torch" in code:
        request.getfixturevalue("torch_device")
    if "import jax" in code:
        pytest.importorskip("jax.numpy", reason="needs JAX, which --full installs")
    if "import transformers" in code or "from transformers" in code:
        pytest.importorskip("transformers", reason="needs transformers, which --full installs")
    if ".autotune(" in code:  # a stored winner would change other tests' plans
        request.getfixturevalue("cache_dir")
    check(code, device)


def test_the_raw_library_call(gpu):
    assert check(examples(ROOT / "docs" / "matmul.md", raw=True), gpu)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


def test_the_demo(device):
    out, _ = finish(start_python(str(ROOT / "scripts" / "demo.py"), GPURT_DEVICE=device))
    assert "Both match float64" in out
