"""gpurt's own kernel sources, and the headers that a source reaches."""

import functools
import posixpath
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


@functools.cache
def read(name: str) -> str:
    return _own_files()[name].read_text(encoding="utf-8")


def with_own_headers(source: str, headers: Mapping[str, str]) -> dict[str, str]:
    """``headers``, and every one of gpurt's that they or the source can include."""
    for name, text in headers.items():
        if not isinstance(name, str) or not isinstance(text, str):
            raise TypeError(f"headers must map names to source text, but has {name!r}: {type(text).__name__}")
        if _leaves_folder(name) or posixpath.normpath(name) != name or name == "." or "\0" in name:
            raise ValueError(f"header name {name!r} must be a plain relative path, such as 'util/math.h'")
    found = dict(headers)
    unread = [("", source), *headers.items()]
    while unread:
        includer, text = unread.pop()
        for name in _INCLUDE.findall(text):
            if _leaves_folder(posixpath.join(posixpath.dirname(includer), name)):
                # The cache could not tell when such a file changes.
                raise ValueError(f"cannot include {name!r} from the disk; pass its text in headers=")
            if name not in found and name in _own_files():
                found[name] = read(name)
                unread.append((name, found[name]))
    return found


def _leaves_folder(name: str) -> bool:
    return posixpath.isabs(name) or posixpath.normpath(name).split("/")[0] == ".."
