import errno
import os
import shutil
import stat

import numpy as np
import pytest
from support import finish, run_python, start_python

import gpurt as rt
from gpurt.backends import cpu
from gpurt.jit import sources
from gpurt.jit.cache import DiskCache
from gpurt.runtime.arrays import redzones

SOURCE = '#include "outer.h"\nextern "C" __global__ void put(int* out) { *out = VALUE + INNER; }'
HEADERS = {"outer.h": '#include "deep/inner.h"', "deep/inner.h": "#define INNER 10"}
KEYS = [f"{number:064x}" for number in range(4)]


def compile_put(source=SOURCE, value=1, headers=HEADERS, device="cpu"):
    return rt.compile(source, device=device, defines={"VALUE": value}, headers=headers)


def result(module):
    out = np.zeros(1, np.int32)
    module["put"].launch(1, 1, out)
    return out[0]


def test_the_key_holds_everything_that_shapes_the_binary(cache_dir, monkeypatch):
    first, again = compile_put(), compile_put()
    assert (first.from_cache, again.from_cache, again.binary, result(again)) == (False, True, first.binary, 11)

    changed = [
        (compile_put(source=SOURCE.replace("+", "-")), -9),
        (compile_put(value=2), 12),
        (compile_put(headers={**HEADERS, "deep/inner.h": "#define INNER 20"}), 21),
        (compile_put(device="cpu:1"), 11),
    ]
    with monkeypatch.context() as patch:
        patch.setattr(cpu.COMPILER, "identity", lambda *_: "a newer compiler")
        changed.append((compile_put(), 11))
    with monkeypatch.context() as patch:
        patch.setattr(sources, "read", lambda name, read=sources.read: read(name) + "\n// a newer gpurt\n")
        changed.append((compile_put(), 11))
    assert [(module.from_cache, result(module)) for module, _ in changed] == [(False, value) for _, value in changed]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data.replace(b"gpurt cache 1", b"gpurt cache 0"),
    ],
    ids=["truncated", "empty", "flipped", "older"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(cache_dir, damage):
    compile_put()
    (entry,) = cache_dir.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    module = compile_put()
    assert (module.from_cache, result(module)) == (False, 11)
    assert compile_put().from_cache


def test_an_entry_under_another_name_is_a_miss(tmp_path):
    cache = DiskCache(tmp_path, 1 << 20)
    cache.store(KEYS[0], b"zero")
    (tmp_path / f"{KEYS[0]}.kernel").rename(tmp_path / f"{KEYS[1]}.kernel")
    assert cache.load(KEYS[1]) is None


@pytest.mark.parametrize(("call", "code"), [("replace", errno.ENOSPC), ("mkdir", errno.EROFS), ("utime", errno.EACCES)])
def test_a_full_or_read_only_disk_fails_nothing(cache_dir, monkeypatch, caplog, call, code):
    real = getattr(os, call)

    def failing(path, *args, **options):
        if str(path).startswith(str(cache_dir)):
            raise OSError(code, os.strerror(code))
        return real(path, *args, **options)

    monkeypatch.setattr(os, call, failing)
    assert result(compile_put()) == 11
    assert os.strerror(code) in caplog.text
    assert not list(cache_dir.glob("*"))


def test_a_cache_folder_that_is_a_file_fails_nothing(cache_dir):
    cache_dir.write_text("in the way")
    assert result(compile_put()) == 11


def test_the_least_recently_used_entry_goes_first_and_other_files_stay(tmp_path):
    (tmp_path / "notes.kernel").write_bytes(bytes(10_000))
    cache = DiskCache(tmp_path, 3500)
    for key in KEYS[:3]:
        cache.store(key, bytes(1000))
    cache.load(KEYS[0])
    cache.store(KEYS[3], bytes(1000))
    assert [cache.load(key) is not None for key in KEYS] == [True, False, True, True]
    assert cache.clear() == 3
    assert [path.name for path in tmp_path.iterdir()] == ["notes.kernel"]


def test_a_killed_writers_file_is_swept_up(tmp_path):
    old, fresh = tmp_path / "gpurt-old.unfinished", tmp_path / "gpurt-new.unfinished"
    old.touch(), fresh.touch(), os.utime(old, (0, 0))
    DiskCache(tmp_path, 1 << 20).store(KEYS[0], b"")
    assert (old.exists(), fresh.exists()) == (False, True)


def test_the_default_folder_is_private_and_is_not_trusted_otherwise(tmp_path, monkeypatch):
    monkeypatch.delenv("GPURT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache = DiskCache.from_environment()
    cache.store(KEYS[0], b"code")
    assert stat.S_IMODE((tmp_path / "gpurt").stat().st_mode) == 0o700
    assert cache.load(KEYS[0]) == b"code"
    (tmp_path / "gpurt").chmod(0o777)
    assert cache.load(KEYS[0]) is None


@pytest.mark.parametrize("value", ["lots", "-1", "nan", "inf"])
def test_a_bad_size_limit_is_an_error(monkeypatch, value):
    monkeypatch.setenv("GPURT_CACHE_MAX_MB", value)
    with pytest.raises(ValueError, match="GPURT_CACHE_MAX_MB"):
        compile_put()


@pytest.mark.full
def test_eight_processes_compile_the_same_kernel_at_once(cache_dir):
    code = "import gpurt as rt, support; a = rt.zeros(1, 'f4', 'cpu'); support.fill(a, 7); print(a.numpy()[0])"
    processes = [start_python("-c", code) for _ in range(8)]
    assert [finish(process) for process in processes] == [("7.0\n", "")] * 8
    assert [path.suffix for path in cache_dir.iterdir()] == [".kernel"]


def test_with_a_warm_cache_a_new_process_compiles_nothing(cache_dir, device):
    code = f"""
        import logging, sys, numpy as np, gpurt as rt
        logging.basicConfig(stream=sys.stdout, level="INFO")
        lhs, rhs = (rt.asarray(np.ones(shape, "f2"), device="{device}") for shape in ((8, 8), (2, 8, 8)))
        print(rt.ragged_dot(lhs, rhs, [3, 5], impl="fused").numpy().sum())
    """
    assert "compiled ragged_dot" in run_python(code)
    assert run_python(code) == "512.0"


@pytest.mark.parametrize("megabytes", ["0", "0.00001"])
def test_a_process_that_stores_nothing_deletes_nothing(cache_dir, monkeypatch, megabytes):
    DiskCache.from_environment().store("a" * 64, b"another process's kernel")
    monkeypatch.setenv("GPURT_CACHE_MAX_MB", megabytes)
    DiskCache.from_environment().store("b" * 64, b"this one's")
    assert [path.stem for path in cache_dir.iterdir()] == ["a" * 64]


@pytest.mark.full
def test_a_copied_cache_serves_with_no_compiler_runs(cache_dir, tmp_path, device):
    serve = f"""
        import numpy as np, gpurt as rt, support
        support.fill(lhs := rt.empty((8, 8), "float32", "{device}"), 2)
        rhs = rt.asarray(np.ones((2, 8, 8), "f2"), device=lhs.device)
        print(rt.ragged_dot(lhs.astype("float16"), rhs, [3, 5], impl="fused").numpy().sum(dtype=float))
    """
    assert run_python(serve) == "1024.0"
    shutil.copytree(cache_dir, copy := tmp_path / "copy")
    for path in (*copy.iterdir(), copy):
        path.chmod(0o555)
    before = sorted(copy.iterdir())
    assert run_python(serve, GPURT_CACHE_DIR=copy, GPURT_COMPILE="never") == "1024.0"
    assert sorted(copy.iterdir()) == before


def test_without_compiling_a_miss_names_the_kernel(cache_dir, monkeypatch):
    monkeypatch.setenv("GPURT_COMPILE", " Never ")
    monkeypatch.setattr(cpu.COMPILER, "compile", lambda *_: pytest.fail("it compiled"))
    with pytest.raises(rt.CompileError, match=f"GPURT_COMPILE is never, and {cache_dir} does not have put for cpu"):
        compile_put()
    with pytest.raises(rt.CompileError, match=r"bands in checks/redzones\.cu band_bytes=65536 for cpu"):
        redzones.BANDS.build("cpu")
    monkeypatch.setenv("GPURT_COMPILE", "nerver")
    with pytest.raises(ValueError, match="GPURT_COMPILE is 'nerver'; use one of auto, never"):
        compile_put()
