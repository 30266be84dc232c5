"""Launches of gpurt's own kernels, from typed arguments."""

import struct
from typing import Annotated, NamedTuple

import numpy as np
import pytest
from support import fill, stall

import gpurt as rt
from gpurt.backends.cuda import tensor_map
from gpurt.jit import sources
from gpurt.jit.build import Variant
from gpurt.runtime import Tma, View, launch

SOURCE = """
struct Opaque { int value; };
struct Map { char bytes[128]; };
struct Problem { char tag; const float* in; double weight; short steps[2]; float* total; Opaque opaque; bool flag; };
extern "C" __global__ void echo(double* out, Problem p, unsigned long long big) {
  double all[] = {double(p.tag), p.in ? *p.in : -1.0, p.weight, double(p.steps[0]), double(p.steps[1]),
                  double(p.opaque.value), double(p.flag), double(big), double(blockDim.x), double(gridDim.x)};
  for (int i = 0; i < 10; ++i) out[i] = all[i];
}
extern "C" __global__ void mapped(const Map in, const Map out) {}
"""


class Problem(NamedTuple):
    tag: int = 0
    in_: View | None = None
    weight: float = 0.0
    steps: Annotated[tuple[int, ...], 2] = (0, 0)
    total: View | None = None
    opaque: bytes = bytes(4)
    flag: bool = False


class EchoArguments(NamedTuple):
    out: View
    problem: Problem
    big: int = 0


class MapArguments(NamedTuple):
    in_: Tma
    out: Tma


ECHO, MAPPED = Variant("test.cu", "echo", EchoArguments), Variant("test.cu", "mapped", MapArguments)


@pytest.fixture(autouse=True)
def _source(monkeypatch):
    monkeypatch.setattr(sources, "read", lambda name, read=sources.read: SOURCE if name == "test.cu" else read(name))


@pytest.fixture
def out(device):
    return rt.zeros(10, "float64", device)


def echo(out, problem, big=0, stream=None):
    chosen = stream.internal if stream else out.device.internal.default_stream
    launch(chosen, ECHO, 2, 3, EchoArguments(out.internal, problem, big))


def test_every_field_arrives_in_the_kernels_own_type(device, out):
    source = rt.asarray(np.float32([1, 2.5]), device=device)
    echo(out, Problem(7, source[1:].internal, 0.1, (-4, 5), None, struct.pack("i", -6), True), 2**63)
    assert out.numpy().tolist() == [7, 2.5, 0.1, -4, 5, -6, 1, 2**63, 3, 2]
    echo(out, Problem())
    assert out.numpy()[1] == -1


def test_a_const_pointer_is_a_read_and_any_other_a_write(device, out):
    source, total, stream = rt.zeros(1, "float32", device), rt.zeros(1, "float32", device), device.stream()
    echo(out, Problem(in_=source.internal, total=total.internal), stream=stream)
    usages = [each.internal.memory.usage for each in (source, total, out)]
    assert [usage.writer is stream.internal for usage in usages] == [False, True, True]
    assert [usage.readers for usage in usages] == [{stream.internal}, set(), set()]


def test_it_waits_for_a_write_to_a_field_on_another_stream(device, out):
    source, first = rt.zeros(1, "float32", device), device.stream()
    echo(out, Problem())  # Loading code can wait for the device.
    stall(device, first)
    fill(source, 3, first)
    echo(out, Problem(in_=source.internal), stream=device.stream())
    assert out.numpy()[1] == 3


def test_a_tensor_map_is_a_read_unless_it_says_that_it_is_written(device, out, monkeypatch):
    source, stream, encoded = rt.zeros(1, "float32", device), device.stream(), []
    monkeypatch.setattr(tensor_map, "encode", lambda _, *given: encoded.append(given) or bytes(128))
    maps = MapArguments(Tma(None, source.internal), Tma("a layout", out[1:].internal, is_written=True))
    launch(stream.internal, MAPPED, 1, 1, maps)
    assert encoded == [("a layout", out.ptr + 8)]
    assert source.internal.memory.usage.readers == {stream.internal}
    assert out.internal.memory.usage.writer is stream.internal


@pytest.mark.parametrize(
    ("problem", "error"),
    [
        (Problem(opaque=bytes(3)), ValueError),
        (Problem(opaque=bytes(5)), ValueError),
        (Problem(steps=(1,)), (ValueError, TypeError, AttributeError)),
        (Problem(steps=(1, 2, 3)), (ValueError, TypeError, AttributeError)),
        (Problem(tag=256), struct.error),
        (Problem(tag=1.5), struct.error),
    ],
)
def test_a_value_is_never_padded_cut_or_wrapped(out, problem, error):
    with pytest.raises(error):
        echo(out, problem)
    assert not out.numpy().any()


def test_arguments_of_another_type_are_refused(device, out):
    with pytest.raises(TypeError, match="echo takes EchoArguments, not tuple"):
        launch(device.internal.default_stream, ECHO, 1, 1, (out.internal, Problem(), 0))
