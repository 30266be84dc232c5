"""Stands in for cuDNN's plans of conv3d and ragged_dot on the cpu device, so that all the code around them runs."""

import ctypes
import math
from types import SimpleNamespace

import convolutions
import numpy as np
import pytest

import gpurt as rt
from gpurt.dispatch import calls
from gpurt.families import cudnn
from gpurt.libraries.cudnn_graph import ALIGNMENT, Engine
from gpurt.ops import conv3d, ragged_dot
from gpurt.ops.conv3d import cudnn as conv3d_cudnn

RUNNERS = [("cpu", "cudnn")] + (
    [(str(gpu), "cudnn") for gpu in rt.devices() if gpu.index == 0 and gpu.backend == "cuda"]
    or [pytest.param(("", "cudnn"), marks=pytest.mark.skip(reason="needs an NVIDIA GPU"))]
)


class Graph:
    """It is its own plan. It reads each tensor by the form that it was given, and computes in float64."""

    workspace_bytes = 64

    def __init__(self, library):
        self.inputs, self.steps = {}, []

    def memory(self, name, form):
        self.inputs[name] = tensor = self.virtual(form)
        return tensor

    def virtual(self, form):
        assert min(form.shape) > 0
        return SimpleNamespace(form=form, values=None)

    def convolve(self, result, x, w, y, pre_paddings, post_paddings, filter_strides, dilations):
        assert min(*pre_paddings, *post_paddings) >= 0
        assert x.form.dtype is w.form.dtype
        options = {"stride": filter_strides, "dilation": dilations, "groups": x.form.shape[1] // w.form.shape[1]}
        options["padding"] = list(zip(pre_paddings, post_paddings, strict=True))
        axes = zip(x.form.shape[2:], w.form.shape[2:], options["padding"], filter_strides, dilations, strict=True)
        assert y.form.shape[2:] == tuple(
            (n + sum(pad) - gap * (taps - 1) - 1) // step + 1 for n, taps, pad, step, gap in axes
        )

        def step():
            last = [each.values.transpose(0, 2, 3, 4, 1) for each in (x, w, y)]
            index = "xwy".index(result)
            if result == "y":
                last[2][...] = convolutions.reference(*last[:2], **options)
            else:
                last[index][...] = 0
                last[index][...] = convolutions.gradients(*last, **options)[index]

        self.steps.append((step, (x, w, y)))

    def apply(self, mode, a, b, into):
        assert mode == "ADD"
        self.steps.append((lambda: np.copyto(into.values, a.values + b.values, "unsafe"), (a, into)))

    def grouped_matmul(self, tokens, weights, starts, into):
        def step():
            firsts = [*starts.values.ravel(), tokens.form.shape[1]]
            assert firsts[0] == 0
            assert firsts == sorted(firsts)
            for matrix, *rows in zip(weights.values, firsts, firsts[1:], strict=False):
                into.values[0, slice(*rows)] = tokens.values[0, slice(*rows)].astype(float) @ matrix.astype(float)

        self.steps.append((step, ()))

    def plan_among(self, suits, rank, most_workspace):
        if not any(suits(Engine(0, frozenset(notes))) for notes in (["TENSOR_CORE"], [])):
            raise rt.UnsupportedError("no engine suits")
        self.names = tuple(self.inputs)
        return self

    def run(self, stream, addresses, workspace):
        stream.device.internal.driver.submit(stream.handle, lambda: self._compute(addresses))

    def _compute(self, addresses):
        for tensor in (each for _, tensors in self.steps for each in tensors):
            tensor.values = np.zeros(tensor.form.shape)
        for tensor, address in zip(self.inputs.values(), addresses, strict=True):
            shape, strides, dtype = tensor.form
            assert address % ALIGNMENT == 0
            data = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
            tensor.values = np.ndarray(shape, dtype.name, data, strides=[each * dtype.itemsize for each in strides])
        with np.errstate(invalid="ignore"):
            for step, _ in self.steps:
                step()


def forget():
    calls.forget_scripts()
    for op in (conv3d.CONV3D, conv3d.CONV3D_BACKWARD_DATA, conv3d.CONV3D_BACKWARD_WEIGHT, ragged_dot.RAGGED_DOT):
        op.plan.cache_clear()
    cudnn.build.cache_clear()
    cudnn.absence.cache_clear()
    conv3d_cudnn._failure.cache_clear()


def install(request):
    """For the rest of the test."""
    library, monkeypatch = SimpleNamespace(release=(9, 19, 0), version="9.19.0"), request.getfixturevalue("monkeypatch")
    monkeypatch.setattr(cudnn, "handles", SimpleNamespace(for_planning=lambda *_: library, of=lambda stream, _: stream))
    monkeypatch.setattr(cudnn, "Graph", Graph)
    forget()
    request.addfinalizer(forget)
    return library
