import dataclasses

import numpy as np
import pytest
from matmul_support import assert_close, exact, scaled, sum_error
from support import BF16, normal, run_python

import gpurt as rt
from gpurt.dispatch import calls, registry, tuning, tuning_cache


@pytest.fixture(autouse=True)
def nothing_tuned(monkeypatch, tmp_path):
    """Winners go to an empty folder, while kernels stay in the shared one."""

    class Store:
        from_environment = staticmethod(lambda cache=tuning_cache.DiskCache: cache(tmp_path, 1 << 20))

    monkeypatch.setattr(tuning_cache, "DiskCache", Store)
    forget_plans()
    yield
    forget_plans()


def forget_plans():
    for op in registry.all_ops():
        op.plan.cache_clear()
    tuning_cache._known.clear()
    calls.forget_scripts()


def pair(device, m=24):
    return [rt.asarray(normal(shape, BF16), device=device) for shape in [(m, 96), (96, 40)]]


class Planted:
    """Another runner with a fault added."""

    def __init__(self, honest, fault):
        self.name = self.description = "planted"
        self._honest, self._fault = honest, fault

    def __call__(self, operands, out, stream):
        self._fault(lambda: self._honest(operands, out, stream), out, stream)


def plant(monkeypatch, impl, change):
    implementations = registry.named("matmul").implementations
    honest = implementations[impl]
    changed = dataclasses.replace(honest, runners=lambda problem: change(list(honest.runners(problem))))
    monkeypatch.setitem(implementations, impl, changed)


def one_wrong_element(run, out, stream):
    run()
    stream.fill(out.memory, out[3, 5].address, 2, 0x41)


def one_byte_too_far(run, out, stream):
    run()
    stream.fill(out.memory, out.address + out.nbytes, 1)


def nothing_at_all(run, out, stream):
    pass


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (one_wrong_element, "its result disagrees"),
        (one_byte_too_far, "a kernel wrote after"),
        (nothing_at_all, "its result is incomplete"),
    ],
)
def test_a_planted_candidate_is_rejected_even_as_the_default(device, monkeypatch, fault, reason):
    a, b = pair(device)
    impl = rt.plan(rt.matmul, a, b).impl
    plant(monkeypatch, impl, lambda honest: [Planted(honest[0], fault), *honest])
    plan = rt.plan(rt.matmul, a, b, impl=impl)
    assert f"runs {impl}: planted" in plan.explain()
    assert f"rejected {impl} planted: {reason}" in plan.autotune().explain()
    assert_close(plan(a, b), exact(a) @ exact(b), sum_error(96))


def test_the_fastest_wins_and_serves_its_bucket_without_more_timing(gpu, monkeypatch):
    monkeypatch.setattr(
        tuning._Tuner, "_time", lambda self, candidate, *_: 1 if candidate.implementation.name == "blas" else 2
    )
    assert rt.plan(rt.matmul, *pair(gpu)).autotune().impl == "blas"
    forget_plans()
    monkeypatch.delattr(tuning, "tune")
    assert [rt.plan(rt.matmul, *pair(gpu, m)).impl for m in (24, 32, 33)] == ["blas", "blas", "blaslt"]
    assert "tuned earlier" in rt.plan(rt.matmul, *pair(gpu)).autotune().explain()
    assert rt.plan(rt.matmul, *pair(gpu), impl="blaslt").impl == "blaslt"


def test_no_candidate_is_traced_while_it_is_timed(gpu, monkeypatch):
    events, time = [], tuning.Timer.time

    def noting(run, out, stream):
        events.append("traced")
        run()

    plant(monkeypatch, "portable", lambda honest: [honest[0], Planted(honest[0], noting)])
    monkeypatch.setattr(tuning.Timer, "time", lambda *given: events.append("timed") or time(*given))
    rt.plan(rt.matmul, *pair(gpu), impl="portable").autotune()
    assert set(events[events.index("timed") :]) == {"timed"}


def test_a_stored_winner_runs_without_asking_the_default(gpu, monkeypatch):
    default, implementations = rt.plan(rt.matmul, *pair(gpu)).impl, registry.named("matmul").implementations
    monkeypatch.setattr(tuning._Tuner, "_time", lambda self, each, *_: 1 + (each.implementation.name == default))
    winner = rt.plan(rt.matmul, *pair(gpu)).autotune().impl
    forget_plans()
    unasked = dataclasses.replace(implementations[default], refusal=lambda problem: pytest.fail("it was asked"))
    monkeypatch.setitem(implementations, default, unasked)
    a, b = pair(gpu, 25)
    assert rt.plan(rt.matmul, a, b).impl == winner != default
    assert_close(rt.matmul(a, b), exact(a) @ exact(b), sum_error(96))


@pytest.mark.parametrize("change", ["versions", "damage"])
def test_an_outdated_or_damaged_winner_is_a_miss(device, monkeypatch, tmp_path, change):
    rt.plan(rt.matmul, *pair(device)).autotune()
    forget_plans()
    if change == "versions":
        monkeypatch.setattr(tuning_cache, "_versions", lambda device: {"library": "newer"})
    else:
        for entry in tmp_path.iterdir():
            entry.write_bytes(entry.read_bytes()[:-3])
    assert "tuned" not in rt.plan(rt.matmul, *pair(device)).explain()


def test_a_script_for_one_bucket_does_not_hide_another_s_winner(gpu, monkeypatch):
    ran = []
    plant(monkeypatch, "portable", lambda honest: [honest[0], Planted(honest[0], noting)])

    def noting(run, out, stream):
        stream.submit(ran.append, (out.shape[0],), [], [])
        run()

    monkeypatch.setattr(tuning._Tuner, "_time", lambda self, candidate, *_: 2 - (candidate.runner.name == "planted"))
    rt.matmul(*pair(gpu, 12), impl="portable")
    rt.plan(rt.matmul, *pair(gpu, 24), impl="portable").autotune()
    ran.clear()
    for rows in (12, 20, 13, 24, 16):
        rt.matmul(*pair(gpu, rows), impl="portable")
    assert ran == [20, 24]


def test_a_winner_does_not_split_the_scripts_of_untuned_buckets(gpu):
    def scripts_for_a_sweep():
        calls.forget_scripts()
        for rows in (40, 70, 130, 260, 520):
            rt.matmul(*pair(gpu, rows), impl="portable")
        return sum(map(len, registry.named("matmul").call.__self__.scripts.values()))

    before = scripts_for_a_sweep()
    rt.plan(rt.matmul, *pair(gpu, 24), impl="portable").autotune()
    assert scripts_for_a_sweep() == before < 5


@pytest.mark.full
def test_no_honest_candidate_is_rejected(gpu):
    a, b = pair(gpu)
    codes = scaled(gpu, (32, 256), "float8_e4m3fn", (1, 128))
    plans = [
        rt.plan(rt.matmul, a, b, bias=b[0], activation="gelu"),
        rt.plan(rt.matmul, codes, codes.T, out_dtype="float8_e4m3fn"),
        rt.plan(rt.matmul, a.astype("complex64"), b.astype("complex64")),
        rt.plan(rt.ragged_dot, a, b[None], [24]),
        rt.plan(rt.quantize, a, "float8_e5m2", block=(1, -1)),
    ]
    for plan in plans:
        explained = plan.autotune().explain()
        assert "tuned: " in explained
        assert "rejected" not in explained


def test_the_variable_tunes_at_the_first_call_outside_a_capture(device, monkeypatch):
    monkeypatch.setenv("GPURT_AUTOTUNE", " On ")
    a, b = pair(device)
    plan, c = rt.plan(rt.matmul, a, b, c=b[0], beta=1), rt.asarray(np.ones(40), BF16, device)
    with device.stream().capture():
        plan(a, b, c=c)
        with pytest.raises(rt.UnsupportedError, match="cannot autotune while a graph"):
            plan.autotune()
    assert "tuned" not in plan.explain()
    assert_close(plan(a, b, c=c), exact(a) @ exact(b) + 1, sum_error(96))
    assert "tuned: " in plan.explain()
    monkeypatch.setenv("GPURT_AUTOTUNE", "sometimes")
    with pytest.raises(ValueError, match="GPURT_AUTOTUNE is 'sometimes'; use one of 1"):
        rt.matmul(a, b)


def test_a_winner_outlives_its_process(cache_dir):
    code = """
        import numpy as np, gpurt as rt
        x = np.ones((4, 4), np.float32)
        print(rt.plan(rt.matmul, x, x).autotune().explain())
    """
    assert ["tuned earlier" in run_python(code) for _ in range(2)] == [False, True]


def test_a_call_whose_trials_overflow_still_runs(device, monkeypatch):
    monkeypatch.setenv("GPURT_AUTOTUNE", "1")
    small = rt.asarray(np.full((16, 16), 2**-10), "float16", device)
    plan = rt.plan(rt.matmul, small, small, alpha=2**20)
    assert (plan(small, small).numpy() == 16).all()
    assert "rejected" not in plan.explain()


def test_the_variable_needs_no_compiler_on_the_cpu(cache_dir):
    code = """
        import numpy as np, gpurt as rt
        print(rt.matmul(np.ones(3), np.ones(3)).numpy())
    """
    assert run_python(code, GPURT_AUTOTUNE=1, PATH=cache_dir, CXX=None) == "3.0"


def test_candidates_that_all_write_nothing_are_not_taken_for_an_overflow(gpu, monkeypatch):
    plant(monkeypatch, "portable", lambda honest: [Planted(None, nothing_at_all)])
    with pytest.raises(rt.DeviceError, match=r"no candidate .* is right"):
        rt.plan(rt.matmul, *pair(gpu), impl="portable").autotune()
