"""The disk cache: one checksummed file for each key. No fault in it ever fails a call."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import stat
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from gpurt import settings

_MAGIC = b"gpurt cache 1\n"  # A new number turns every old entry into a miss.
_DEFAULT_MAX_MB = 1024
_ABANDONED_SECONDS = 3600
_MOST_UNFINISHED = 64  # far more than are ever being written at one moment

# The folder may be shared with other things, so only files with such names are ever removed.
_ENTRY = re.compile(r"[0-9a-f]{64}\.kernel")
_UNFINISHED = re.compile(r"gpurt-\w+\.unfinished")


@dataclass(frozen=True)
class DiskCache:
    folder: Path
    max_bytes: int
    is_default: bool = False

    @classmethod
    def from_environment(cls) -> DiskCache:
        if chosen := os.environ.get("GPURT_CACHE_DIR"):
            return cls(Path(os.path.expanduser(chosen)), _max_bytes())
        base = os.environ.get("XDG_CACHE_HOME", "")
        return cls(Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "gpurt"), _max_bytes(), True)

    def load(self, key: str) -> bytes | None:
        try:
            self._check_private()
            data = self._path(key).read_bytes()
        except OSError:
            return None
        payload = data[len(_header(key, b"")) :]
        if not data.startswith(_header(key, payload)):
            settings.log().info("ignoring the damaged or outdated cache entry %s", self._path(key))
            return None
        with contextlib.suppress(OSError):
            _mark_used(self._path(key))
        return payload

    def store(self, key: str, payload: bytes) -> None:
        data = _header(key, payload) + payload
        try:
            if len(data) <= self.max_bytes:  # A process that stores nothing must not make room either.
                self._write(self._path(key), data)
                self._evict()
        except OSError as error:
            reason = error.strerror or error
            settings.warn_once(f"kernels are not being cached in {self.folder} ({reason}); set GPURT_CACHE_DIR")

    def entries(self) -> dict[Path, os.stat_result]:
        return self._files(_ENTRY)

    def summary(self) -> dict[str, str | int]:
        sizes = [status.st_size for status in self.entries().values()]
        return {"folder": str(self.folder), "entries": len(sizes), "bytes": sum(sizes), "max_bytes": self.max_bytes}

    def clear(self) -> int:
        """Remove every entry, and return how many there were."""
        entries = self.entries()
        for path in (*entries, *self._files(_UNFINISHED)):
            path.unlink(missing_ok=True)
        return len(entries)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.kernel"

    def _check_private(self) -> None:
        """Entries are code, so the default folder is used only if nobody else can write to it."""
        if self.is_default:
            status = self.folder.stat()
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise PermissionError("another user can write to it")

    def _write(self, path: Path, data: bytes) -> None:
        if self.is_default and not self.folder.is_absolute():
            raise FileNotFoundError("this user has no home folder")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._check_private()
        self._sweep()  # It comes first, or a process that is always killed while it writes would never sweep.
        file, unfinished = tempfile.mkstemp(".unfinished", "gpurt-", self.folder)
        try:
            with open(file, "wb") as writer:
                writer.write(data)
            os.chmod(unfinished, 0o644)  # The folder decides who can read, and it may be built into an image.
            _mark_used(unfinished)
            os.replace(unfinished, path)
        except BaseException:
            Path(unfinished).unlink(missing_ok=True)  # Ctrl-C may come after the replacement.
            raise

    def _evict(self) -> None:
        total = 0
        for path, status in _newest_first(self.entries()):
            total += status.st_size
            if total > self.max_bytes:
                path.unlink(missing_ok=True)

    def _sweep(self) -> None:
        """Remove what killed writers have left."""
        for rank, (path, status) in enumerate(_newest_first(self._files(_UNFINISHED)), 1):
            if rank >= _MOST_UNFINISHED or time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink(missing_ok=True)

    def _files(self, pattern: re.Pattern[str]) -> dict[Path, os.stat_result]:
        found = {}
        with contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                if pattern.fullmatch(path.name):
                    with contextlib.suppress(FileNotFoundError):  # Another process may have evicted it.
                        found[path] = path.stat()
        return {path: status for path, status in found.items() if stat.S_ISREG(status.st_mode)}


def _newest_first(files: dict[Path, os.stat_result]) -> list[tuple[Path, os.stat_result]]:
    return sorted(files.items(), key=lambda file: -file[1].st_mtime_ns)


def _header(key: str, payload: bytes) -> bytes:
    """The header of an entry. Its checksum covers the key too, so a file under the wrong name is a miss."""
    return _MAGIC + hashlib.sha256(key.encode() + payload).digest()


def _mark_used(path: str | Path) -> None:
    now = time.time_ns()  # It is finer than the clock that file systems use.
    os.utime(path, ns=(now, now))


def _max_bytes() -> int:
    text = settings.read("GPURT_CACHE_MAX_MB")
    try:
        megabytes = _DEFAULT_MAX_MB if text is None else float(text)
    except ValueError:
        megabytes = math.nan
    if not 0 <= megabytes < math.inf:
        raise ValueError(f"GPURT_CACHE_MAX_MB is {text!r}; use a number of megabytes, or 0 to store nothing")
    return int(megabytes * 2**20)
