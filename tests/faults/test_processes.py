"""Fork, Ctrl-C, exit and SIGKILL at awkward moments."""

import os
import signal
import textwrap

import pytest
from support import finish, run_python, start_python

from gpurt.jit import cache
from gpurt.jit.cache import DiskCache

pytestmark = pytest.mark.timeout(120)

BUSY = """
import os, signal, sys, threading, time, gpurt as rt, support

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
device = rt.device()
shared, square = rt.zeros(4, "float32"), rt.zeros((8, 8), "bfloat16")

def work():
    support.fill(shared, 1)
    with device.stream() as stream:
        support.fill(rt.zeros(4, "float32"), 2)
        rt.matmul(square, square)
        stream.record()

def forever():
    while True:
        try:
            work()
        except rt.UnsupportedError as error:  # on AMD, a long capture can use up the spare handles
            assert "handle can be made during a capture" in str(error)

work()
for _ in range(3):
    threading.Thread(target=forever, daemon=True).start()
"""


def run_while_busy(code, device, status=0):
    return finish(start_python("-W", "ignore", "-c", BUSY + textwrap.dedent(code), GPURT_DEVICE=device), status)


def test_a_child_forked_among_busy_threads_works_or_is_told_why_not(device):
    code = """
        for _ in range(20):
            time.sleep(0.002)
            if not os.fork():
                signal.alarm(30)
                try:
                    work()
                except rt.DeviceError as error:
                    os._exit(2 if "'spawn'" in str(error) else 3)
                os._exit(0)
            print(status := os.waitstatus_to_exitcode(os.wait()[1]))
            assert status >= 0, "the child hung or crashed"
    """
    assert set(run_while_busy(code, device)[0].split()) == {"0" if device.backend == "cpu" else "2"}


def test_a_child_forked_after_pytorch_has_counted_the_gpus_can_use_both(torch_gpu):
    code = """
        import os, torch, gpurt as rt

        torch.cuda.device_count()
        if not os.fork():
            ours = rt.zeros((1,), "float32")
            print(ours.numpy()[0], torch.ones(1, device="cuda").item(), flush=True)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code).split() == ["0.0", "1.0", "0"]


def test_a_child_inherits_no_lock_that_another_thread_held():
    code = """
        import os, signal, threading, gpurt as rt
        from gpurt.runtime.core import devices, handles

        stream = rt.device("cpu").stream()
        for lock in (devices._opening, handles._leasing):
            holder = threading.Thread(target=lock.acquire)
            holder.start(), holder.join()
        if not os.fork():
            signal.alarm(30)
            rt.device("cpu:1")
            try:
                stream.device.blas(stream)
            except rt.UnsupportedError:
                os._exit(0)
        print(os.wait()[1])
    """
    assert run_python(code) == "0"


@pytest.mark.parametrize(
    ("ending", "status"),
    [("", 0), pytest.param("os.kill(os.getpid(), signal.SIGINT); time.sleep(60)", -2, marks=pytest.mark.full)],
    ids=["the end", "Ctrl-C"],
)
def test_exit_with_threads_running_and_work_in_flight(device, ending, status):
    code = f"""
        stream, pinned = device.stream(), device.allocate(16, pinned=True).view(4, "float32")
        with stream.capture() as graph:
            support.fill(own := rt.zeros(4, "float32"), 3)
        support.stall(device, stream)
        graph.launch()
        pinned.copy_from(own, stream)
        exported = own.__dlpack__()
        unfinished = device.stream().capture()
        unfinished.__enter__()
        {ending}
    """
    _, errors = run_while_busy(code, device, status)
    assert errors.splitlines()[-1:] == ["KeyboardInterrupt"] * bool(status), errors


def test_ctrl_c_during_a_compile_leaves_the_next_call_working(device, cache_dir):
    code = """
        import os, signal, threading, gpurt as rt

        compiler = rt.device().internal.backend.COMPILER
        compile = compiler.compile

        def interrupted(*arguments):
            compiler.compile = compile
            threading.Timer(0.01, os.killpg, (0, signal.SIGINT)).start()
            while True:
                compile(*arguments)

        os.setpgid(0, 0)  # a terminal signals the compiler's process too
        signal.signal(signal.SIGINT, signal.default_int_handler)
        compiler.compile, array = interrupted, rt.zeros(1, "int32")
        source = "__global__ void seven(int* out) { *out = 7; }"
        try:
            rt.compile(source)
        except KeyboardInterrupt:
            print("interrupted")
        rt.compile(source)["seven"].launch(1, 1, array)
        print(array.numpy().sum())
    """
    assert run_python(code, GPURT_DEVICE=device).split() == ["interrupted", "7"]
    assert all(path.suffix == ".kernel" for path in cache_dir.glob("*"))


def test_ctrl_c_during_nvrtc_s_first_compile_is_python_s_to_handle(cache_dir):
    code = """
        import os, signal, threading, gpurt as rt
        from gpurt.backends import cuda
        from gpurt.backends.protocol import Program

        signal.signal(signal.SIGINT, signal.default_int_handler)
        cuda.COMPILER.identity("sm_90a")  # loads it
        slow = "".join(f"template <int> struct S{i} {{}}; static_assert(sizeof(S{i}<0>));" for i in range(20000))
        try:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                cuda.COMPILER.compile(Program(slow, {}), "sm_90a")
        except KeyboardInterrupt:
            print(*rt.compile("__global__ void next() {}", arch="sm_90a"))
    """
    assert run_python(code) == "next"


def test_ctrl_c_just_after_a_cache_entry_is_written_is_not_swallowed(tmp_path, monkeypatch):
    def replace(source, target):
        os.rename(source, target)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        DiskCache(tmp_path, 1 << 20).store("0" * 64, b"code")


def test_writers_that_are_always_killed_leave_kernels_and_winners_usable_and_little_litter(cache_dir):
    code = f"""
        import os, signal, gpurt as rt
        from gpurt.jit.cache import DiskCache
        from gpurt.dispatch import tuning_cache

        device, source = rt.device("cpu"), "__global__ void nothing() {{}}"
        rt.compile(source, device=device)
        store, place = DiskCache.from_environment(), (device, "matmul", "a problem")
        (kernel_key,) = (path.stem for path in store.entries())
        kernel = store.load(kernel_key)

        def store_winner(name):
            tuning_cache.store(*place, tuning_cache.Winner("portable", name))

        def stored_winner():
            tuning_cache._known.clear()
            return tuning_cache.load(*place, from_disk=True).name

        store_winner("first")

        def die(path, *_):
            if attempt % 3:
                os.truncate(path, 20 * (attempt % 3))
            os.kill(os.getpid(), signal.SIGKILL)

        for attempt in range({cache._MOST_UNFINISHED + 20}):
            if not os.fork():
                os.replace = die
                store.store(kernel_key, kernel) if attempt % 2 else store_winner("other")
                os._exit(0)
            assert os.wait()[1] == {signal.SIGKILL.value}
        print(rt.compile(source, device=device).from_cache, stored_winner())
        store_winner("last")
        print(stored_winner())
    """
    assert run_python(code).split() == ["True", "first", "last"]
    assert 0 < len(list(cache_dir.glob("*.unfinished"))) <= cache._MOST_UNFINISHED
