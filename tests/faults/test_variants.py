"""Run-time sizes choose among a few kernels. Compiled kernels stay loaded, so nothing else would bound them."""

import pytest
from support import run_python

# Nothing is compiled or launched, so the host can pass for any chip. It is spoilt for other uses, hence the process.
SWEEP = """
    import dataclasses, random, types
    import gpurt as rt
    from gpurt import backends
    from gpurt.backends.cuda import tensor_map
    from gpurt.dispatch import calls
    from gpurt.jit import arguments
    from gpurt.jit.signature import Parameter, Passing
    from gpurt.runtime.launch import launching

    device, asked = rt.device("cpu"), set()
    target = dataclasses.asdict(backends.for_arch("{arch}")[1])
    device.info, device.internal.is_host = dataclasses.replace(device.info, **target, multiprocessors=132), False
    device.internal.default_stream.runs_python = False
    function = types.SimpleNamespace(launch=lambda *values: None, resident_blocks=lambda threads, shared: 1)

    def load(device, variant):
        asked.add(variant)
        passings = [Passing.CONST_POINTER * (leaf.kinds == "*") for leaf in arguments.leaves(variant.arguments)]
        return launching._Loaded(None, function, [Parameter(passing, "i", 8) for passing in passings], function.launch)

    launching._load, tensor_map.encode = load, lambda *arguments: bytes(128)
    device.internal.driver.fill = device.internal.driver.copy = lambda *arguments: None

    def of(*shape, dtype="bfloat16"):
        return rt.empty(shape, dtype, device)

    def attend(batch, queries, keys):
        q, k = of(batch, 2, queries, 64), of(batch, 1, keys, 64)
        forward = rt.attention(q, k, k, causal=True, return_stats=True, impl="portable")
        rt.attention_backward(q, q, k, k, *forward, causal=True, impl="portable")

    def convolve(*pixels):
        x, w = of(*pixels, 32), of(32, 3, 3, 3, 32)
        rt.conv3d(x, w, padding=1)
        rt.conv3d_backward_data(x, w, x.shape, padding=1)
        rt.conv3d_backward_weight(x, x, w.shape, padding=1)

    def size(most):
        return round(most ** random.random())

    sweeps = dict(
        ragged_dot=lambda m: rt.ragged_dot(of(m, 256), of(8, 256, 256), of(8, dtype="int32")),
        ragged_gradient=lambda m: rt.ragged_dot(of(m, 256).T, of(m, 256), of(8, dtype="int32")),
        moe=lambda t: rt.moe(of(t, 256), of(8, 256, 512), of(8, 256, 256), of(t, 2, dtype="int32"), of(t, 2)),
        matmul=lambda m: rt.matmul(of(m, 256), of(256, 256), impl="portable"),
        quantize=lambda m: rt.quantize(of(m, 256), "float8_e4m3fn"),
        top_k=lambda length: rt.top_k(of(size(256), 8 + length), 8),
        attention=lambda keys: attend(size(16), size(4096), keys),
        conv3d=lambda _: convolve(size(4), size(32), size(128), size(128)),
    )
    random.seed(0)
    for name, call in sweeps.items():
        asked.clear()
        calls.forget_scripts()
        for _ in range(150):
            call(size(2**16))
        print(name, len(asked))
"""


@pytest.mark.full
@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
def test_many_sizes_share_few_kernels(arch):
    counts = {name: int(count) for name, count in map(str.split, run_python(SWEEP.format(arch=arch)).splitlines())}
    assert len(counts) == 8
    assert {name: count for name, count in counts.items() if not 0 < count <= 24} == {}
