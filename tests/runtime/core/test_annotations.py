import os
import shlex
import subprocess

import pytest
from support import run_python

import gpurt as rt

ROCTX = """
#include <cstdio>
extern "C" int roctxRangePushA(const char* name) { return printf("push %s\\n", name); }
extern "C" int roctxRangePop() { return printf("pop\\n"); }
"""

USE = """
    import contextlib, gpurt as rt

    @rt.annotate("größer")
    def fail():
        raise KeyError

    with rt.annotate("outer"):
        for _ in range(2):
            with contextlib.suppress(KeyError):
                fail()
"""
RANGES = ["push outer", "push größer", "pop", "push größer", "pop", "pop"]


def test_ranges_reach_roctx_and_close_after_an_exception(stand_in, tmp_path):
    (tmp_path / "lib").mkdir()
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    command = [*compiler, "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "lib" / "libroctx64.so"]
    subprocess.run(command, input=ROCTX, text=True, check=True)
    assert run_python(USE, ROCM_PATH=tmp_path).splitlines() == RANGES


def test_ranges_reach_nvtx():
    pytest.importorskip("nvtx", reason="needs the nvtx package, which --full installs")
    watch = """
    import nvtx
    push, pop = nvtx.push_range, nvtx.pop_range
    nvtx.push_range, nvtx.pop_range = lambda name: print("push", name) or push(name), lambda: print("pop") or pop()
    """
    assert run_python(watch + USE).splitlines() == RANGES


def test_without_a_profilers_library_it_does_nothing():
    assert run_python("\n    import sys; sys.modules['nvtx'] = None" + USE, ROCM_PATH=None) == ""
    with pytest.raises(TypeError, match="string"), rt.annotate(3):
        pass
