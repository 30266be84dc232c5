"""Compiling ahead: calls that launch nothing, and the builds that they start."""

import contextlib
import io
import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from support import normal, poisoned, run_python

import gpurt as rt
from gpurt import dtypes
from gpurt.dispatch import calls, tuning
from gpurt.dispatch.ahead import compiling_ahead
from gpurt.dispatch.scripts import Call, NewTensors, Work
from gpurt.jit import build, progress
from gpurt.operands import ArrayOutput
from gpurt.runtime import copies, importing
from gpurt.runtime.launch import launching

X = normal((4, 6), "f4")


@pytest.fixture(autouse=True)
def _nothing_loaded(monkeypatch):
    monkeypatch.setattr(launching, "_loaded", {})
    monkeypatch.setattr(launching, "_built_ahead", {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})


@pytest.fixture
def before_build(monkeypatch):
    """Takes a function, which each build of a variant then calls first."""
    real = build.Variant.build

    def install(function):
        monkeypatch.setattr(build.Variant, "build", lambda *given: (function(), real(*given))[1])

    return install


@pytest.fixture
def round_trip():
    """Rounds to float16 and back, which takes two kernels."""

    def prepare(varying, fixed):
        x = importing.view(varying[0], "x")

        def run(out, stream):
            copies.copy(out, copies.clone(x, dtypes.FLOAT16, stream), stream)

        return Call("test", x.device, {"x": x}, ArrayOutput(x.shape, x.dtype), varying[1], lambda _: Work(run, True))

    path = calls.CallPath(prepare)
    return lambda x, out=None: path.call((x, out), (), None)


def is_rounded(result):
    return np.array_equal(result.numpy(), X.astype("f2").astype("f4"))


def test_the_real_call_then_builds_nothing(device, round_trip, before_build):
    x, both = rt.asarray(X, device=device), threading.Barrier(2, timeout=30)
    before_build(both.wait)  # It passes only if two builds are under way at once.
    with compiling_ahead():
        round_trip(round_trip(x))
    before_build(lambda: pytest.fail("it was built again"))
    assert is_rounded(round_trip(x))


def test_an_op_s_conversions_are_foreseen(device, before_build):
    x = rt.asarray(X, device=device)
    with compiling_ahead():
        foreseen = rt.top_k(x.mT, 2, impl="portable")
    before_build(lambda: pytest.fail("it was not foreseen"))
    real = rt.top_k(x.mT, 2, impl="portable")
    assert [(each.shape, each.strides, each.dtype) for each in foreseen] == [
        (each.shape, each.strides, each.dtype) for each in real
    ]
    assert np.array_equal(real[0].numpy(), -np.sort(-X.T)[:, :2])


def test_nothing_is_launched_even_where_a_script_exists(device, round_trip):
    x = rt.asarray(X, device=device)
    for _ in range(2):
        out = poisoned(X.shape, "f4", device)
        with compiling_ahead():
            with compiling_ahead():
                assert round_trip(x, out) is out
            round_trip(x, out)
        assert np.isnan(out.numpy()).all()
        assert is_rounded(round_trip(x, out))


def test_numpy_does_not_run_either():
    out = np.full((4, 4), np.nan, "f4")
    with compiling_ahead():
        rt.matmul(X, X.T, out=out)
    assert np.isnan(out).all()


@pytest.mark.full
def test_new_tensors_have_their_strides(torch, torch_device, round_trip):
    with compiling_ahead():
        result = round_trip(torch.ones(4, 6, device=torch_device), NewTensors((1, 0)))
    assert (result.shape, result.stride(), result.dtype) == ((4, 6), (1, 4), torch.float32)


def test_other_threads_run_as_usual(device, round_trip):
    x, results = rt.asarray(X, device=device), []
    with compiling_ahead():
        (thread := threading.Thread(target=lambda: results.append(round_trip(x)))).start()
        thread.join()
    assert is_rounded(results[0])


def test_nothing_is_tuned(device, cache_dir, monkeypatch, before_build):
    monkeypatch.setenv("GPURT_AUTOTUNE", "1")
    monkeypatch.setattr(tuning, "tune", lambda *_: pytest.fail("it was tuned"))
    before_build(lambda: 1 / 0)
    x = rt.asarray(normal((3, 77), "f4"), device=device)
    with compiling_ahead():
        rt.top_k(x, 5, impl="portable")
        rt.plan("top_k", x, k=5, impl="portable").autotune()


def test_bad_arguments_still_raise():
    with pytest.raises(ValueError, match="top_k"), compiling_ahead():
        rt.top_k(X, 7)
    assert rt.top_k(X, 1)[0].numpy()[0, 0] == X[0].max()


def test_a_failed_build_is_raised_by_the_real_call(device, round_trip, before_build):
    def fail():
        raise rt.CompileError("no luck")

    x = rt.asarray(X, device=device)
    before_build(fail)
    with compiling_ahead():
        round_trip(x)
    with pytest.raises(rt.CompileError, match="no luck"):
        round_trip(x)


def test_one_call_builds_its_kernels_together(device, round_trip, before_build):
    x = rt.asarray(X, device=device)
    before_build(threading.Barrier(2, timeout=30).wait)
    assert is_rounded(round_trip(x))


@pytest.fixture
def restarting_sigint():
    """A background job ignores the signal, and some libraries have it restart system calls."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.siginterrupt(signal.SIGINT, False)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("restarting_sigint")
def test_ctrl_c_waits_for_no_build_and_drops_those_not_begun(device, round_trip, before_build, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    x, released, workers = rt.asarray(X, device=device), threading.Event(), []

    def interrupt():
        workers.append(threading.current_thread())
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        workers.append(released.wait(30))

    before_build(interrupt)
    with pytest.raises(KeyboardInterrupt), compiling_ahead():
        round_trip(x)
    released.set()
    workers[0].join()
    assert workers[1:] == [True]


def test_a_thread_that_outlives_the_main_one_can_still_call():
    assert "done" in run_python("""
        import threading, numpy as np, gpurt as rt
        def work():
            threading.main_thread().join()
            from gpurt.dispatch.ahead import compiling_ahead
            with compiling_ahead():
                rt.top_k(np.ones((4, 6), "f4").T, 2, impl="portable")
            print("done")
        threading.Thread(target=work).start()
    """)


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal

    def await_text(self, text, seconds):
        deadline = time.monotonic() + seconds
        while text not in self.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)


@pytest.fixture
def watch(monkeypatch, cache_dir):
    """Replaces standard error. The compilers then stall until it shows some text, or the time is up."""
    real, turn = build._compile, itertools.count()
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    monkeypatch.setenv("TERM", "xterm")

    @contextlib.contextmanager
    def watching(text, is_terminal=True, seconds=30, after=0):
        def compile_slowly(*given):
            if next(turn) >= after:
                screen.await_text(text, seconds)
            return real(*given)

        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", screen := Screen(is_terminal))
            patch.setattr(build, "_compile", compile_slowly)
            yield screen

    return watching


def test_a_terminal_shows_a_count_that_is_then_erased(round_trip, watch, before_build):
    x = rt.asarray(X, device="cpu")
    with watch("1/2", after=1) as screen, compiling_ahead():
        round_trip(x)
    assert "gpurt: compiling kernels 1/2" in screen.getvalue()
    assert "a kernel" not in screen.getvalue()
    assert screen.getvalue().endswith("\x1b[2K")

    launching._built_ahead.clear()
    before_build(lambda: time.sleep(0.1))
    with watch("") as screen, compiling_ahead():  # Now they are cached.
        round_trip(x)
    assert not screen.getvalue()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_lone_compilation_shows_only_on_a_terminal(watch, is_terminal):
    with watch("kernel", is_terminal, seconds=30 if is_terminal else 0.1) as screen:
        rt.compile('extern "C" __global__ void nothing() {}', device="cpu")
    assert "gpurt: compiling a kernel" in screen.getvalue() if is_terminal else not screen.getvalue()
