"""What many tests share."""

import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gpurt as rt
from gpurt.jit import sources

ROOT = Path(__file__).resolve().parents[1]
BF16 = np.dtype(ml_dtypes.bfloat16)
FP8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]

FILL = """
extern "C" __global__ void fill(float* out, float value, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) out[i] = value;
}
extern "C" __global__ void add(float* out, const float* in, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) out[i] += in[i];
}
""" + sources.read("timing/stall.cu")


@functools.cache
def kernels(device):
    return rt.compile(FILL, device=device)


def fill(array, value, stream=None):
    kernels(array.device)["fill"].launch(1, 64, array, value, array.size, stream=stream)


def add(out, array, stream=None):
    kernels(out.device)["add"].launch(1, 64, out, array, out.size, stream=stream)


def stall(device, stream):
    """Hold the stream up for about 50 ms, so that work which is not ordered after it overtakes it."""
    for kernel in kernels(device).values():
        _ = kernel._loaded  # Loading code can wait for the device.
    kernels(device)["stall"].launch(1, 1, 100_000_000, stream=stream)


def copy_by_kernel(target, source):
    """With a copy kernel, even where NumPy or the driver would do."""
    from gpurt.runtime.arrays import copy_kernels

    copy_kernels.copy(target.internal, source.internal, target.device.internal.default_stream)


def broadcast(array, shape):
    return rt.Array(array.internal.broadcast(shape))


def chip(arch):
    """The first device of that architecture. STAND_IN_FIRST changes the numbers of the stand-in's devices."""
    return next(device for device in rt.devices() if device.info.arch == arch)


def in_torch(torch, gpu):
    if not torch.cuda.is_available() or bool(torch.version.hip) != (gpu.backend == "hip"):
        pytest.skip("needs a build of PyTorch for this GPU")
    return torch.device("cuda", gpu.index)


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def poisoned(shape, dtype, device):
    return rt.asarray(np.full(shape, np.nan, dtype), device=device)


def start_python(*arguments, **environment):
    paths = str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **environment}
    environment = {name: str(value) for name, value in environment.items() if value is not None}
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, *arguments], env=environment, stdout=pipe, stderr=pipe, text=True)


def finish(process, status=0):
    out, errors = process.communicate(timeout=300)
    assert process.returncode == status, out + errors
    return out, errors


def run_python(code, **environment):
    """The output of ``code`` in a new process, which must succeed."""
    return finish(start_python("-c", textwrap.dedent(code), **environment))[0].strip()


def poison(nbytes, stream):
    buffer = stream.device.allocate(nbytes)
    buffer.view(nbytes, "uint8").copy_from(255, stream=stream)
    return buffer
