"""The autotuner's results. They live in the kernel cache, and are as disposable as its kernels."""

import functools
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from gpurt.bounded import Bounded
from gpurt.dispatch import calls
from gpurt.jit.cache import DiskCache
from gpurt.runtime import Device
from gpurt.version import __version__

_FORMAT = 2


class Winner(NamedTuple):
    impl: str
    name: str


_MARKER = Winner("", "")  # It is stored for no problem in particular, beside any winner of its op.

_known: Bounded[tuple[Path, Device, str, str], Winner] = Bounded(4096)  # They hold even if the disk stores nothing.


def has_winners(device: Device, op: str, from_disk: bool) -> bool:
    if load(device, op, "", from_disk=False):
        return True
    if is_news := bool(load(device, op, "", from_disk)):
        calls.forget_scripts()
    return is_news


def load(device: Device, op: str, similarity: str, from_disk: bool) -> Winner | None:
    cache = DiskCache.from_environment()
    if (known := _known.get(place := (cache.folder, device, op, similarity))) or not from_disk:
        return known
    if not (payload := cache.load(_key(device, op, similarity))):
        return None
    impl, name, versions = json.loads(payload)
    if versions != _versions(device):
        return None
    _known[place] = winner = Winner(impl, name)
    return winner


def store(device: Device, op: str, similarity: str, winner: Winner) -> None:
    cache = DiskCache.from_environment()
    for where, entry in ((similarity, winner), ("", _MARKER)):
        _known[cache.folder, device, op, where] = entry
        cache.store(_key(device, op, where), json.dumps([*entry, _versions(device)]).encode())


def _key(device: Device, op: str, similarity: str) -> str:
    chip = device.info.name, device.info.arch, device.info.multiprocessors
    return hashlib.sha256(repr(("winner", _FORMAT, __version__, chip, op, similarity)).encode()).hexdigest()


@functools.cache
def _versions(device: Device) -> dict[str, str | None]:
    """The libraries' versions. They are not in an entry's key, so that a process that never tunes loads no library."""
    return {library.name: library.version for library in device.internal.backend.libraries()}
