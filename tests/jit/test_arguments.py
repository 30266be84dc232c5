"""The host's declaration of a kernel's arguments is held against the compiled kernel."""

import struct
from typing import Annotated, NamedTuple

import pytest
import rocm_setup

import gpurt as rt
from gpurt.jit import arguments, sources
from gpurt.jit.build import Variant
from gpurt.jit.signature import Passing
from gpurt.runtime import View

SOURCE = """
struct Pair { char tag; double weight; };
struct Problem { int rows; const float* in; Pair pair; unsigned short steps[3]; bool flag; };
struct alignas(16) Opaque { char bytes[16]; };
struct Mixed { int first, second; Opaque opaque; int last, other; };
struct Tail { int values[2]; };
extern "C" __global__ void plain(float* out, Problem problem, float scale) {}
extern "C" __global__ void mixed(Mixed mixed) {}
extern "C" __global__ void tail(Tail tail, int next) {}
"""


def declare(name, /, **fields):
    return NamedTuple(name, list(fields.items()))


def array(length):
    return Annotated[tuple[int, ...], length]


def without(fields, name):
    return {key: value for key, value in fields.items() if key != name}


PAIR = {"tag": int, "weight": float}
PROBLEM = {"rows": int, "in_": View, "pair": declare("Pair", **PAIR), "steps": array(3), "flag": bool}
MIXED = {"first": int, "second": int, "opaque": bytes, "last": int, "other": int}


def plain(fields=PROBLEM, **changes):
    parameters = {"out": View, "problem": declare("Problem", **fields), "scale": float} | changes
    return "plain", declare("Arguments", **{name: hint for name, hint in parameters.items() if hint})


def mixed(fields=MIXED):
    return "mixed", declare("Arguments", mixed=declare("Mixed", **fields))


@pytest.fixture(params=["cpu", "sm_90a", pytest.param("gfx942", marks=rocm_setup.needs_real)])
def read(request, monkeypatch):
    """Builds a kernel of SOURCE with these arguments, and returns what was learnt of them."""
    monkeypatch.setenv("ROCM_PATH", str(rocm_setup.REAL))
    monkeypatch.setattr(sources, "read", lambda name, read=sources.read: SOURCE if name == "test.cu" else read(name))

    def build(kernel, declared):
        built = Variant("test.cu", kernel, declared).build(request.param)
        return arguments.read(built.binary, kernel, declared, built.kernels[kernel].parameters)

    return build


def test_the_compiler_supplies_widths_offsets_and_constness(read):
    packing, fields = read(*plain())
    assert list(map(str, fields)) == [
        *("float32*", "int32", "const float32*", "int8", "float64"),
        *("uint16", "uint16", "uint16", "bool", "float32"),
    ]
    assert [field.passing for field in fields[:3]] == [Passing.POINTER, Passing.BY_VALUE, Passing.CONST_POINTER]
    values = 1, 2, 3, 4, 5.0, 6, 7, 8, True, 9.0
    assert struct.pack(f"={packing.codes}", *values) == struct.pack("=Q i4xQ b7xd 3H?x f", *values)
    assert packing.offsets == (0, 8, 48)


def test_bytes_stand_for_a_whole_struct(read):
    packing, _ = read(*mixed())
    values = 1, 2, bytes(range(16)), 3, 4
    assert struct.pack(f"={packing.codes}", *values) == struct.pack("=2i8x16s2i8x", *values)


WRONG = {
    "a field's name": (plain({"count": int} | without(PROBLEM, "rows")), "count"),
    "a float for an integer": (plain(PROBLEM | {"rows": float}), r"problem rows does not have the type .* int32"),
    "an integer for a pointer": (plain(PROBLEM | {"in_": int}), r"problem in does not have the type .* const float32"),
    "a pointer for an integer": (plain(PROBLEM | {"rows": View}), "problem rows does not have the type"),
    "a parameter's type": (plain(scale=int), r"Arguments\.scale does not have the type .* float32"),
    "a number for a struct": (plain(problem=int), "which is a struct of 40 bytes"),
    "the order of fields": (plain(without(PROBLEM, "rows") | {"rows": int}), "problem rows comes earlier"),
    "the order of parameters": (("tail", declare("Arguments", next=int, tail=bytes)), "next does not have the type"),
    "a missing first field": (plain(without(PROBLEM, "rows")), r"Arguments\.problem lacks a field"),
    "a missing last field": (plain(without(PROBLEM, "flag")), "lacks a field"),
    "a missing inner field": (plain(PROBLEM | {"pair": declare("Pair", weight=float)}), "lacks a field"),
    "a missing field before bytes": (mixed(without(MIXED, "second")), "lacks a field"),
    "a missing field after bytes": (mixed(without(MIXED, "other")), "lacks a field"),
    "missing bytes": (mixed(without(MIXED, "opaque")), "lacks a field"),
    "a short array": (plain(PROBLEM | {"steps": array(2)}), "lacks a field"),
    "a long array": (plain(PROBLEM | {"steps": array(4)}), "flag comes earlier|steps"),
    "a long last array": (("tail", declare("A", tail=declare("Tail", values=array(3)), next=int)), "past the end"),
    "an extra field": (plain(PROBLEM | {"columns": int}), "columns"),
    "a missing parameter": (plain(scale=None), "plain has 3 parameters, but Arguments has 2"),
    "an extra parameter": (plain(shift=float), "Nth|incomplete"),
}


@pytest.mark.parametrize("mistake", WRONG)
def test_a_mismatch_is_an_error_at_build(read, mistake):
    declaration, message = WRONG[mistake]
    for _ in range(2):  # The second may find the binary in the cache.
        with pytest.raises(rt.CompileError, match=message):
            read(*declaration)
