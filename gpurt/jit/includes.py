"""Gathers the files that a user's source includes, so that the compiler reads nothing that the cache's key lacks.

Each directive is rewritten with a name that stands for one file, and that does not say where on the disk it was.
"""

import itertools
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpurt.jit import sources

_DIRECTIVE = re.compile(
    r'(?P<start>^[ \t]*#[ \t]*include[ \t]*|\b__has_include[ \t]*\([ \t]*)(?P<opening>["<])(?P<name>[^">\n\0]+)[">]',
    re.MULTILINE,
)

_BY_MACRO = re.compile(r"^[ \t]*#[ \t]*include[ \t]+\w", re.MULTILINE)
_NAME_IN_MACRO = re.compile(r'#[ \t]*define[ \t]+\w+[ \t]+["<]([^">\n\0]{1,200}\.\w+)[">]')

# What gpurt/dialect/ has in place of the C library's headers, and where there is no toolkit, of CUDA's.
_C_HEADERS = {
    **dict.fromkeys(("stdint", "stddef", "limits"), "integers.h"),
    **dict.fromkeys(("math", "float"), "math.h"),
    **dict.fromkeys(("stdio", "stdlib", "string"), "library.h"),
    "assert": "assert.h",
}
_STANDARD = {spelling.format(name): own for name, own in _C_HEADERS.items() for spelling in ("{}.h", "c{}")}
_CUDA = {"cuda_fp16.h": "fp16.h", "cuda_bf16.h": "bf16.h", "cuda_fp8.h": "fp8.h", "cuda_runtime.h": "common.cuh"}
_IN_LIBCUDACXX = ("array", "limits", "tuple", "type_traits", "utility")


class _Includer(NamedTuple):
    name: str  # as it was included
    folder: Path | None  # None unless it is on the disk


def read(path: Path) -> str:
    try:
        return plain(path.read_text(encoding="utf-8-sig"), str(path))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8") from None


def plain(text: str, what: str) -> str:
    if "\0" in text:
        raise ValueError(f"{what} contains a NUL character; it must be text, and in a file, UTF-8")
    return text.removeprefix("\ufeff")


class Includes:
    """``headers`` gains all that the texts given to ``resolve`` can reach, whichever branches are compiled."""

    def __init__(self, given: Mapping[str, str], folders: Sequence[Path], home: Path | None, has_toolkit: bool) -> None:
        """``home`` is the source's own folder, if it is a file."""
        for name, text in given.items():
            _check_header(name, text)
        self._given, self._folders, self._home = given, folders, home
        self._replacements = _STANDARD if has_toolkit else _STANDARD | _CUDA
        self._has_toolkit, self.uses_toolkit = has_toolkit, False
        self._names: dict[Path, str] = {}
        self._unread = [(name, plain(text, name), _Includer(name, None)) for name, text in given.items()]
        self.headers: dict[str, str] = {}

    def resolve(self, source: str, macros: str) -> str:
        """Return the source with its directives rewritten. ``macros`` has the definitions that come before it."""
        resolved = self._rewrite(source, root := _Includer("", self._home))
        self._read_all()
        if any(map(_BY_MACRO.search, texts := (macros, resolved, *self.headers.values()))):
            # Such a directive cannot be rewritten, so each file that a macro names is offered under that name.
            for name in _NAME_IN_MACRO.findall("\n".join(texts)):
                if (known := self._find(name, root, is_quoted=True)) and known != name and not _leaves_folder(name):
                    self.headers[posixpath.normpath(name)] = f"#include <{known}>\n"
            self.uses_toolkit = self._has_toolkit
            self._read_all()
        if self.uses_toolkit:
            self.headers = _for_the_toolkit() | self.headers
        return resolved

    def _read_all(self) -> None:
        while self._unread:
            name, text, includer = self._unread.pop()
            self.headers[name] = self._rewrite(text, includer)

    def _rewrite(self, text: str, includer: _Includer) -> str:
        def directive(found: re.Match[str]) -> str:
            name = found["name"]
            if known := self._find(name, includer, is_quoted=found["opening"] == '"'):
                return f"{found['start']}<{known}>"
            if not _leaves_folder(name):  # It is the system's or the toolkit's, or the compiler will report it.
                self.uses_toolkit = self._has_toolkit
                return f"{found['start']}<{name}>"
            if not includer.folder:
                raise ValueError(f"cannot find {name!r}; pass its folder in include_dirs=, or its text in headers=")
            return f"{found['start']}<not found: {name}>"  # It is an error only in a branch that is compiled.

        return _DIRECTIVE.sub(directive, text)

    def _find(self, name: str, includer: _Includer, is_quoted: bool) -> str | None:
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(includer.name), name))
        if is_quoted and includer.folder and (includer.folder / name).is_file():
            return self._from_disk(includer.folder / name, beside)
        if given := next((each for each in (beside if is_quoted else name, name) if each in self._given), None):
            return given
        home = [self._home] if self._home and (is_quoted or name not in self._replacements) else []
        for path in [Path(name)] if posixpath.isabs(name) else [folder / name for folder in (*self._folders, *home)]:
            if path.is_file():
                return self._from_disk(path, posixpath.normpath(name))
        if name in self._replacements:
            return f"gpurt/dialect/{self._replacements[name]}"
        return name if sources.has(name) else None

    def _from_disk(self, path: Path, spelled: str) -> str:
        """The name has a folder of its own, so that a user's math.h does not hide the system's."""
        if (real := path.resolve()) not in self._names:
            tail = path.name if _leaves_folder(spelled) else spelled
            choices = (f"included{number or ''}/{tail}" for number in itertools.count())
            taken = {*self._names.values(), *self._given}
            self._names[real] = name = next(each for each in choices if each not in taken)
            self._unread.append((name, read(path), _Includer(tail, path.parent)))
        return self._names[real]


def _for_the_toolkit() -> dict[str, str]:
    """Standard headers under their own names, since the toolkit's directives are not rewritten."""
    standard = {name: f'#include "gpurt/dialect/{own}"\n' for name, own in _STANDARD.items()}
    borrowed = "#pragma once\n#include <cuda/std/{}>\nnamespace std {{ using namespace cuda::std; }}\n"
    return standard | {name: borrowed.format(name) for name in _IN_LIBCUDACXX}


def _check_header(name: str, text: str) -> None:
    if not isinstance(name, str) or not isinstance(text, str):
        raise TypeError(f"headers must map names to source text, but has {name!r}: {type(text).__name__}")
    if _leaves_folder(name) or posixpath.normpath(name) != name or name == "." or "\0" in name:
        raise ValueError(f"header name {name!r} must be a plain relative path, such as 'util/math.h'")


def _leaves_folder(name: str) -> bool:
    return posixpath.isabs(name) or posixpath.normpath(name).split("/")[0] == ".."
