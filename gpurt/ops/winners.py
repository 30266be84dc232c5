"""The autotuner's results. They live in the kernel cache, and are as disposable as its kernels."""

from __future__ import annotations

import functools
import hashlib
import json
from typing import NamedTuple

from gpurt.jit.cache import DiskCache
from gpurt.runtime.devices import Device
from gpurt.version import __version__

_FORMAT = 1


class Winner(NamedTuple):
    impl: str
    name: str


def key(device: Device, *problem: object) -> str:
    chip = device.info.name, device.info.arch, device.info.multiprocessors
    return hashlib.sha256(repr(("winner", _FORMAT, __version__, chip, problem)).encode()).hexdigest()


def load(key: str, device: Device) -> Winner | None:
    if not (payload := DiskCache.from_environment().load(key)):
        return None
    impl, name, versions = json.loads(payload)
    return Winner(impl, name) if versions == _versions(device) else None


def store(key: str, device: Device, winner: Winner) -> None:
    DiskCache.from_environment().store(key, json.dumps([*winner, _versions(device)]).encode())


@functools.cache
def _versions(device: Device) -> dict[str, str | None]:
    """In the entry and not the key, so that a process which never tunes loads no library for them."""
    return {library.name: library.version for library in device._backend.libraries()}
