"""The two ragged dots of a mixture-of-experts layer on the best device, checked and timed."""

import statistics

import numpy as np

import gpurt as rt
from gpurt.cli import display

EXPERTS, CHOSEN = 32, 4
WORST_ERROR = 4e-3  # rounding to bf16 alone gives 1.7e-3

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


def milliseconds(device: rt.Device, *operands: rt.Array) -> float:
    stream, times = device.stream(), []
    with stream.capture() as graph:
        rt.ragged_dot(*operands)
    for _ in range(9):
        start = stream.record()
        graph.launch()
        times.append(stream.record().elapsed_ms(start))
    return statistics.median(times)


def main() -> int:
    device = rt.device()
    tokens, hidden, inner = (512, 512, 192) if device.info.multiprocessors < 8 else (8192, 2048, 768)
    display.line(f"{tokens} tokens, each to {CHOSEN} of {EXPERTS} experts, on {device} ({device.info.name})\n")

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
        ms = milliseconds(device, rows, weights, device_sizes)
        rate = f"{2 * len(rows) * k * n / ms / 1e9:.3g}"
        table.append([name, f"{rows.shape} x {weights.shape}", plan.impl, f"{errors[-1]:.1e}", f"{ms:.3f}", rate])
        gate, up = np.split(np.asarray(out, np.float32), 2, axis=1)
        rows = rt.asarray(gate / (1 + np.exp(-gate)) * up, "bfloat16", device)

    display.table("ragged_dot in bfloat16", ["projection", "shapes", "impl", ">error", ">ms", ">TFLOP/s"], table)
    correct = all(each < WORST_ERROR for each in errors)
    display.line("Both match float64." if correct else "The results are WRONG; please run `gpurt check`.", "bold")
    return int(not correct)


try:
    raise SystemExit(main())
except (rt.GpurtError, ValueError) as problem:
    raise SystemExit(f"gpurt: {problem}") from None
