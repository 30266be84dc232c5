"""One traced call serves many sizes and numbers, and no call that it would get wrong."""

import pytest
from matmul_support import assert_close, exact, fp8_sum_error, scaled, sum_error
from support import BF16, normal

import gpurt as rt
from gpurt.dispatch import tuning
from gpurt.libraries.blaslt import BlasLt
from gpurt.ops.matmul import MATMUL
from gpurt.runtime.core import handles


def scripts():
    return sum(map(len, MATMUL.call.__self__.scripts.values()))


def operands(device, *shapes):
    return [rt.asarray(normal(shape, BF16, seed), device=device) for seed, shape in enumerate(shapes)]


@pytest.fixture
def traced(engine):
    if engine[1] == "numpy":
        pytest.skip("NumPy's product is not traced")
    return engine


@pytest.fixture
def blaslt(library):
    if library[1] != "blaslt":
        pytest.skip("only blaslt has a heuristic")
    return library[0]


def test_one_script_serves_new_sizes_and_scalars(traced):
    device, impl = traced
    for step in range(1, 7):
        batch, m, k, n, alpha, beta = 1 + step, 3 + 7 * step, 8 + 16 * step, 72 - 8 * step, step / 8, -step / 4
        a, b, c, bias = operands(device, (batch, m, k), (batch, k, n), (batch, m, n), (n,))
        got = rt.matmul(a, b, c=c, bias=bias, alpha=alpha, beta=beta, impl=impl)
        assert_close(got, alpha * exact(a) @ exact(b) + beta * exact(c) + exact(bias), sum_error(k))
    assert scripts() == 1


def test_one_script_serves_every_out_scale(traced):
    device, impl = traced
    b = scaled(device, (32, 64), "float8_e4m3fn", None, 1).T
    for m, out_scale in ((5, 0.25), (9, 0.5), (24, 4.0)):
        a = scaled(device, (m, 64), "float8_e4m3fn", None)
        got = rt.matmul(a, b, out_dtype="float8_e4m3fn", out_scale=out_scale, impl=impl)
        assert exact(got.scale) == out_scale
        assert_close(got.data, exact(a) @ exact(b) / out_scale, 2**-9 + fp8_sum_error(device, 64) / out_scale)
    assert scripts() == 1


def test_each_call_reads_its_own_bias(library):
    device, impl = library
    a, b, *biases = operands(device, (8, 16), (16, 24), (24,), (24,))
    for bias in (*biases, biases[0]):
        assert_close(rt.matmul(a, b, bias=bias, impl=impl), exact(a) @ exact(b) + exact(bias), sum_error(16))


def test_a_size_without_an_algorithm_falls_to_the_next_library(blaslt, monkeypatch):
    ask = BlasLt.algorithms
    monkeypatch.setattr(BlasLt, "algorithms", lambda self, gemm, most: [] if gemm.m == 13 else ask(self, gemm, most))
    for m in (12, 13, 14):
        a, b = operands(blaslt, (m, 56), (56, 88))
        assert_close(rt.matmul(a, b), exact(a) @ exact(b), sum_error(56))
    assert scripts() == 2
    rt.matmul(a, b, impl="blaslt")
    with pytest.raises(rt.UnsupportedError, match="blaslt has no algorithm"):
        rt.matmul(a[:13], b, impl="blaslt")


def test_a_later_alpha_is_checked_too(traced):
    a, b = operands(traced[0], (8, 16), (16, 24))
    rt.matmul(a, b, alpha=0.5, impl=traced[1])
    with pytest.raises(ValueError, match="alpha is too large"):
        rt.matmul(a, b, alpha=1e39, impl=traced[1])


@pytest.mark.usefixtures("cache_dir")
def test_a_script_runs_the_algorithm_that_won_the_tuning(blaslt, monkeypatch):
    def last_wins(problem, implementations, *_):
        *_, runner = implementations["blaslt"].runners(problem)
        return tuning.Outcome(tuning.Candidate(implementations["blaslt"], runner), [])

    ran, multiply = [], BlasLt.multiply
    monkeypatch.setattr(tuning, "tune", last_wins)
    monkeypatch.setattr(BlasLt, "multiply", lambda self, how, *rest: (ran.append(how.name), multiply(self, how, *rest)))
    a, b = operands(blaslt, (30, 48), (48, 104))
    rt.matmul(a[:20], b)
    explained = rt.plan(rt.matmul, a[:20], b).autotune().explain()
    for rows in (a, a[:20]):
        assert_close(rt.matmul(rows, b), exact(rows) @ exact(b), sum_error(48))
    assert ran[0] != ran[-1]
    assert ran[-1] in explained


@pytest.mark.parametrize("fp8", [False, True])
def test_nearby_row_counts_share_a_heuristic_and_are_all_right(blaslt, monkeypatch, fp8):
    library, asked = handles.for_planning(blaslt, BlasLt), []
    if "MatmulAlgoCheck" not in library.functions:
        pytest.skip("needs cuBLASLt, which can check an algorithm")
    heuristic = library._heuristic
    monkeypatch.setattr(library, "_heuristic", lambda *given: asked.append(1) or heuristic(*given))
    counts, k = [*range(17, 200), *range(1000, 1100)], 4112  # So long a sum is split among blocks.
    a, b, bias = operands(blaslt, (1100, k), (144, k), (144,))
    whole, weights = (rt.quantize(each, "float8_e4m3fn") for each in (a, b)) if fp8 else (a, b)
    expected = exact(whole) @ exact(weights).T + exact(bias)
    for m in counts:
        rows = rt.Scaled(whole.data[:m], whole.scale) if fp8 else a[:m]
        got = rt.matmul(rows, weights.T, bias=bias, impl="blaslt")
        assert_close(got, expected[:m], fp8_sum_error(blaslt, k) if fp8 else sum_error(k))
    assert len(asked) < len(counts) / 4


def test_a_c_that_beta_ignores_is_scripted_and_still_checked(traced):
    device, impl = traced
    for m in (5, 9, 24):
        a, b, c = operands(device, (m, 16), (16, 8), (m, 8))
        assert_close(rt.matmul(a, b, c=c, beta=0, out=c, impl=impl), exact(a) @ exact(b), sum_error(16))
        assert_close(rt.matmul(a, b, c=c, beta=0, impl=impl), exact(a) @ exact(b), sum_error(16))
    assert scripts() == 2
    with pytest.raises(ValueError, match="does not broadcast"):
        rt.matmul(a, b, c=c[:3], beta=0, impl=impl)
    assert_close(rt.matmul(a, b, c=c, beta=1, impl=impl), exact(a) @ exact(b) + exact(c), sum_error(16))
