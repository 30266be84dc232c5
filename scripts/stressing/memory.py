"""Calls every shape in each of many rounds, and watches the memory of the host and of the device."""

import contextlib
import gc
import mmap
import random
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import gpurt as rt
from gpurt.backends.cuda import tensor_map
from gpurt.runtime.core import ordering
from stressing import cases

_WARM_ROUNDS = 3  # The first traces the scripts, and the others fill the caches of sizes and blocks.
FEWEST_ROUNDS = _WARM_ROUNDS + 2
_REPORTS = 10
_STREAMS = 2

# What each figure may gain after the warm rounds. The pool and the driver take memory in steps of up to 32 MiB.
_SLACK = {"host RSS": 4 << 20, "Python blocks": 500, "pool used": 0, "pool reserved": 64 << 20, "driver used": 64 << 20}


def _cuda_figures(driver: Any) -> tuple[int, int, Any]:
    api, names = driver.api, driver.api.CUmemPool_attribute
    used, reserved = (
        int(driver.call(api.cuMemPoolGetAttribute, driver.pool, name))
        for name in (names.CU_MEMPOOL_ATTR_USED_MEM_CURRENT, names.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
    )
    return used, reserved, driver.on_device(api.cuMemGetInfo)


def _hip_figures(driver: Any) -> tuple[int, int, Any]:
    blocks = driver.blocks
    return blocks.used_bytes, blocks.used_bytes + blocks.idle_bytes, driver.on_device(driver.api.hipMemGetInfo)


def figures(device: rt.Device) -> dict[str, int]:
    """Those of _SLACK, with the device idle. "driver used" counts every process. The cpu's memory is in the RSS."""
    # This cache is bounded, but fills slowly, since its keys are addresses.
    tensor_map.encode.cache_clear()
    gc.collect()
    sys._clear_type_cache()  # it keeps up to 4,096 names, and fills slowly
    device.synchronize()
    device.internal.empty_block_caches()  # which blocks they are depends on the last few calls
    device.synchronize()
    found = {
        "host RSS": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE,
        "Python blocks": sys.getallocatedblocks(),
    }
    if device.backend == "cpu":
        return found
    read = {"cuda": _cuda_figures, "hip": _hip_figures}[device.backend]
    used, reserved, (status, free, total) = read(device.internal.driver)
    if status:
        raise RuntimeError(f"the driver did not report its free memory: {status.name}")
    return found | {"pool used": used, "pool reserved": reserved, "driver used": total - free}


# A cuDNN plan remembers up to 32 streams and then drops them all, which would look like a leak for 32 rounds.
@mock.patch.object(ordering, "_MANY_READERS", _STREAMS + 2)
def run(device: rt.Device, drawn: Sequence[cases.Case], seed: int, calls: int) -> list[str]:
    """Returns the failures."""
    started, rng, shuffler = time.monotonic(), np.random.default_rng(seed), random.Random(seed)
    work = [(case, cases.upload(case.operands(rng), device)) for case in drawn]
    lanes = [(device.stream(), work[first::_STREAMS]) for first in range(_STREAMS)]
    # Each family also runs on a stream that lasts for one round.
    brief = [(case, case.operands(rng)) for case in drawn if case.size == 1]
    rounds, history = -(-calls // len(work)), []
    reported = {1, *np.linspace(_WARM_ROUNDS, rounds, _REPORTS).astype(int).tolist()}
    for number in range(1, rounds + 1):
        for stream, share in lanes:
            shuffler.shuffle(share)
            with stream:
                _call_each(share)
        # Closed, since a cuDNN plan remembers its streams. The operands are its own for the same reason.
        with contextlib.closing(device.stream()) as brief_stream, brief_stream:
            _call_each([(case, cases.upload(operands, device)) for case, operands in brief] * _WARM_ROUNDS)
        if number in reported:
            now = figures(device)
            history += [now] * (number >= _WARM_ROUNDS)
            if number == 1:
                print(f"{'calls':>9}{'seconds':>9}", *(f"{name:>15}" for name in now))
            shown = (f"{value:>15,}" for value in now.values())
            print(f"{number * len(work):>9,}{time.monotonic() - started:>9.1f}", *shown, flush=True)
    growth = {name: max(each[name] for each in history) - first for name, first in history[0].items()}
    return [
        f"{name} grew by {gain:,}, and may by {_SLACK[name]:,}" for name, gain in growth.items() if gain > _SLACK[name]
    ]


def _call_each(work: Iterable[tuple[cases.Case, list[rt.Array]]]) -> None:
    for case, operands in work:
        case.run(operands)
