"""Run, check and time a kernel of one's own, and then a mixture-of-experts layer's ragged dots, on the best device."""

import shlex
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import gpurt as rt
from gpurt.cli import display

EXPERTS, CHOSEN = 32, 4
WORST_ERROR = 4e-3  # rounding to bf16 alone gives 1.7e-3

# One warp takes each row. A warp has 32 lanes or 64, so the same source suits every device.
SOFTMAX = """
extern "C" __global__ void softmax(float* out, const float* in, int columns) {
  in += blockIdx.x * columns, out += blockIdx.x * columns;
  float largest = -INFINITY, total = 0;
  for (int i = threadIdx.x; i < columns; i += warpSize) largest = fmaxf(largest, in[i]);
  for (int d = warpSize / 2; d > 0; d /= 2) largest = fmaxf(largest, __shfl_xor_sync(0xffffffff, largest, d));
  for (int i = threadIdx.x; i < columns; i += warpSize) total += expf(in[i] - largest);
  for (int d = warpSize / 2; d > 0; d /= 2) total += __shfl_xor_sync(0xffffffff, total, d);
  for (int i = threadIdx.x; i < columns; i += warpSize) out[i] = expf(in[i] - largest) / total;
}
"""

rng = np.random.default_rng(0)


def normal(device: rt.Device, *shape: int, scale: float = 1.0) -> rt.Array:
    return rt.asarray(rng.standard_normal(shape, np.float32) * np.float32(scale), "bfloat16", device)


def error(out: rt.Array, rows: rt.Array, weights: rt.Array, sizes: np.ndarray) -> float:
    """Relative to float64, over the first and last row of every expert."""
    got, expected = [], []
    for expert, (size, end) in enumerate(zip(sizes, sizes.cumsum(), strict=True)):
        if size:
            ends = slice(end - size, end, max(size - 1, 1))
            got.append(np.asarray(out[ends], np.float64))
            expected.append(np.asarray(rows[ends], np.float64) @ np.asarray(weights[expert], np.float64))
    return float(np.linalg.norm(np.vstack(got) - np.vstack(expected)) / np.linalg.norm(np.vstack(expected)))


def milliseconds(device: rt.Device, call: Callable[[], object]) -> float:
    stream, times = device.stream(), []
    with stream.capture() as graph:
        call()
    for _ in range(9):
        start = stream.record()
        graph.launch()
        times.append(stream.record().elapsed_ms(start))
    return statistics.median(times)


def run_own_kernel(device: rt.Device, is_small: bool) -> bool:
    """Compile SOFTMAX, launch it on a stream, and return whether it is right."""
    rows, columns = 64 if is_small else 16384, 1000
    module = rt.compile(SOFTMAX, device=device)
    scores = rng.standard_normal((rows, columns), np.float32)
    with device.stream():
        x, y = rt.asarray(scores, device=device), rt.zeros(scores.shape, "float32", device)
        launch = partial(module["softmax"].launch, rows, device.info.warp_size, y, x, columns)
        launch()
        got = y.numpy()

    powers = np.exp(scores.astype(np.float64))
    worst = float(np.abs(got / (powers / powers.sum(1, keepdims=True)) - 1).max())
    source = "the cache" if module.from_cache else "the compiler"
    row = ["softmax", str(scores.shape), source, f"{worst:.1e}", f"{milliseconds(device, launch):.3f}"]
    title = f"A CUDA C++ kernel for {device.info.arch}, on a stream"
    display.table(title, ["kernel", "float32 shape", "binary from", ">error", ">ms"], [row])
    return worst < 1e-5


def run_layer(device: rt.Device, is_small: bool) -> bool:
    """Run the layer's two ragged dots, and return whether both are right."""
    tokens, hidden, inner = (512, 512, 192) if is_small else (8192, 2048, 768)

    x = rng.standard_normal((tokens, hidden), np.float32)
    experts = np.argsort(x @ rng.standard_normal((hidden, EXPERTS), np.float32))[:, -CHOSEN:].ravel()
    sizes = np.bincount(experts, minlength=EXPERTS)
    device_sizes = rt.asarray(sizes, device=device)
    rows = rt.asarray(x[np.argsort(experts) // CHOSEN], "bfloat16", device)

    table, errors = [], []
    for name, k, n in [("up", hidden, 2 * inner), ("down", inner, hidden)]:
        weights = normal(device, EXPERTS, n, k, scale=k**-0.5).mT
        plan = rt.plan(rt.ragged_dot, rows, weights, device_sizes)
        out = plan(rows, weights, device_sizes)
        errors.append(error(out, rows, weights, sizes))
        ms = milliseconds(device, partial(rt.ragged_dot, rows, weights, device_sizes))
        rate = f"{2 * len(rows) * k * n / ms / 1e9:.3g}"
        table.append([name, f"{rows.shape} x {weights.shape}", plan.impl, f"{errors[-1]:.1e}", f"{ms:.3f}", rate])
        gate, up = np.split(np.asarray(out, np.float32), 2, axis=1)
        rows = rt.asarray(gate / (1 + np.exp(-gate)) * up, "bfloat16", device)

    title = f"ragged_dot in bfloat16: {tokens} tokens, each to {CHOSEN} of {EXPERTS} experts"
    display.table(title, ["projection", "shapes", "impl", ">error", ">ms", ">TFLOP/s"], table)
    return all(each < WORST_ERROR for each in errors)


def python_command() -> str:
    """This interpreter, as one would type it here. scripts/demo may have chosen the one in .venv."""
    python = Path(sys.executable)
    return shlex.quote(str(python.relative_to(Path.cwd()) if python.is_relative_to(Path.cwd()) else python))


def suggest() -> None:
    python = python_command()
    steps = {
        f"{python} -m gpurt probe": "shows the devices, the libraries and what each op would run",
        f"{python} -m gpurt check": "checks every op on this machine",
        f"{python} -m examples.reduce": "runs the kernel in examples/reduce.cu, which you can edit",
        "scripts/test": "runs the tests",
    }
    display.line("\nTry next:", "bold")
    for command, effect in steps.items():
        display.line(f"  {command.ljust(max(map(len, steps)))}  # {effect}")
    display.line("The kernel above is in scripts/demo.py, and docs/kernels.md shows how to write your own.")


def main() -> int:
    device = rt.device()
    remark = " Kernels are emulated there, so the times say nothing of a GPU's." if device.backend == "cpu" else ""
    display.line(f"Running on {device} ({device.info.name}).{remark}\n")
    is_small = device.info.multiprocessors < 8
    if not all([run_own_kernel(device, is_small), run_layer(device, is_small)]):
        display.line(f"The results are WRONG; please run `{python_command()} -m gpurt check`.", "bold")
        return 1
    display.line("All three match float64.", "bold")
    suggest()
    return 0


if __name__ == "__main__":
    try:
        raise SystemExit(main())
    except (rt.GpurtError, ValueError) as problem:
        raise SystemExit(f"gpurt: {problem}") from None
