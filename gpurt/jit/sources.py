"""gpurt's own kernel sources, and the headers that a source reaches."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


@functools.cache
def _own_files() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    installed = package / "_kernels_src"
    root = installed if installed.is_dir() else package.parent / "kernels_src"
    files = (path for path in root.rglob("*") if path.suffix in (".cu", ".cuh", ".h"))
    return {path.relative_to(root).as_posix().removeprefix("include/"): path for path in files}


def has(name: str) -> bool:
    return name in _own_files()


@functools.cache
def read(name: str) -> str:
    return _own_files()[name].read_text(encoding="utf-8")


def with_own_headers(source: str, headers: Mapping[str, str]) -> dict[str, str]:
    """``headers``, and every one of gpurt's that they or the source can include."""
    found, unread = dict(headers), [source, *headers.values()]
    while unread:
        for name in _INCLUDE.findall(unread.pop()):
            if name not in found and has(name):
                found[name] = read(name)
                unread.append(found[name])
    return found
