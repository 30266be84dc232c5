"""Sum an array with reduce.cu, which is one source for every device. GPURT_DEVICE chooses the device."""

from pathlib import Path

import numpy as np

import gpurt as rt

THREADS = 256
KERNELS = {
    "float32": f"sum<float, {THREADS}>",
    "float16": f"sum<half, {THREADS}>",
    "bfloat16": f"sum<__nv_bfloat16, {THREADS}>",
}

device = rt.device()
module = rt.compile(Path(__file__).with_name("reduce.cu"), names=KERNELS.values())


def total(values: rt.Array) -> rt.Array:
    """Two launches: as many blocks as the device holds at once, and then one block for their partial sums."""
    kernel = module[KERNELS[values.dtype.name]]
    blocks = kernel.occupancy(THREADS) * device.info.multiprocessors
    partials, result = rt.empty(blocks, "float32"), rt.empty((), "float32")
    kernel.launch(blocks, THREADS, partials, values, values.size)
    module[KERNELS["float32"]].launch(1, THREADS, result, partials, blocks)
    return result


for dtype in KERNELS:
    values = rt.asarray(np.random.default_rng(0).random(100_003), dtype, device)
    got, expected = total(values).numpy(), values.numpy().astype(np.float64).sum()
    np.testing.assert_allclose(got, expected, rtol=1e-5)
    (timing,) = rt.benchmark(lambda values=values: total(values), rounds=2)
    print(f"{dtype} on {device}: {got:.1f}, which matches float64, in {timing.median_ms:.3f} ms")
