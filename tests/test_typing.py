"""What a user's editor and type checker see."""

import importlib
import inspect
import re
import typing

import pytest
from support import ROOT, finish, start_python

import gpurt as rt

PROGRAM = """
import gpurt as rt

a = rt.zeros((2, 2), "float32")
kernel = rt.compile("")["k"]
"""
RESULTS = {
    "rt.matmul(a, a)": "Array",
    "rt.ragged_dot(a, a, [2])": "Array",
    "rt.conv3d(a, a)": "Array",
    "rt.group_norm(a, 1)": "Array",
    "rt.quantize(a, 'float8_e4m3fn')": "Scaled",
    "rt.top_k(a, 1)[0]": "Array",
    "rt.attention(a, a, a)": "Array",
    "rt.attention(a, a, a, return_stats=True)[1]": "Array",
    "a.view('int32')": "Array",
    "a.device.info": "DeviceInfo",
    "rt.Stream().record()": "Event",
    "rt.load(b'').symbol('x')": "Buffer",
    "rt.benchmark(print)[0].median_ms": "float",
    "kernel.occupancy(32)": "int",
}


@pytest.mark.full
def test_a_type_checker_sees_real_types(tmp_path):
    pytest.importorskip("mypy", reason="needs mypy, which the dev extra installs")
    expressions = [*RESULTS, *(f"rt.{name}" for name in rt.__all__)]
    (path := tmp_path / "use.py").write_text(PROGRAM + "".join(f"reveal_type({each})\n" for each in expressions))
    options = ["--config-file=", "--follow-imports=silent", f"--cache-dir={tmp_path}", "--no-site-packages"]
    out, _ = finish(start_python("-m", "mypy", *options, str(path), MYPYPATH=ROOT))
    revealed = dict(zip(expressions, re.findall(r'Revealed type is "(.*)"', out), strict=True))
    assert {each: re.sub(r"\w+\.", "", revealed[each]) for each in RESULTS} == RESULTS
    assert [each for each, seen in revealed.items() if seen == "Any" or seen.endswith("-> Any")] == []


@pytest.mark.parametrize("name", ["ops.matmul", "ops.attention", "torch.ops.matmul", "torch.ops.attention"])
def test_the_overloads_have_every_keyword(name, request):
    if name.startswith("torch"):
        request.getfixturevalue("torch")
    module = importlib.import_module(f"gpurt.{name}")
    function = getattr(module, name.rpartition(".")[2])
    for overload in typing.get_overloads(function):
        declared = {*inspect.signature(overload).parameters, *module._Options.__annotations__} - {"options"}
        assert declared == set(inspect.signature(function).parameters)
