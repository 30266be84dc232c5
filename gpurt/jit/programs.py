"""Turns what a user passes to ``gpurt.compile`` into a Program."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from gpurt import backends
from gpurt.backends.protocol import Program
from gpurt.errors import CompileError
from gpurt.jit import build, includes, options as compiler_options, signature, sources
from gpurt.jit.build import Build, Defines

PathLike: TypeAlias = str | os.PathLike[str]

_FILE_NAME = re.compile(r"(?!//)[\w./~-]+\.(cuh?|hip|cpp)")
_DECLARED = re.compile(r"\b(?:float|double|void) +(INFINITY|NAN|assert) *[=({]")  # A source may have its own.


def compile(
    source: PathLike,
    arch: str,
    defines: Defines,
    headers: Mapping[str, str],
    options: Iterable[str] = (),
    include_dirs: Iterable[PathLike] = (),
    names: Iterable[str] = (),
) -> Build:
    """Compile a text, or a file with the includes beside it, or load the result from the cache."""
    backend, target = backends.for_arch(arch)
    text, path = _read(source)
    given, instances = compiler_options.sort(_lines(options, "options")), _lines(names, "names")
    folders = [*map(_folder, _items(include_dirs, "include_dirs")), *map(Path, given.folders)]
    found = includes.Includes(headers, folders, path and path.parent, backend.COMPILER.has_toolkit)
    text = found.resolve(text, macros := build.as_directives(defines) + given.directives)

    before = f'{build.PREAMBLE}#include "gpurt/dialect/common.cuh"\n{macros}#include "gpurt/dialect/assert.h"\n'
    before += build.undefining({name for each in (text, *found.headers.values()) for name in _DECLARED.findall(each)})
    after = signature.instantiating(instances) + build.undefining([*defines, *given.macros])
    after += '#include "gpurt/dialect/float_kinds.cuh"\n'
    all_headers = sources.with_own_headers(f"{before}{text}\n{after}", found.headers)
    file_name = re.sub(r"[^\w.+-]", "_", path.name, flags=re.ASCII) if path else None
    program = Program(f"{text}\n\n{after}", all_headers, before, file_name, given.flags, found.uses_toolkit)
    return build.build(program, target.arch, _title(text, path), instances=instances)


def _read(source: PathLike) -> tuple[str, Path | None]:
    if isinstance(source, os.PathLike):
        return includes.read(path := Path(source)), path
    if not isinstance(source, str):
        raise TypeError(f"source must be the text of a kernel or a pathlib.Path, not {type(source).__name__}")
    if _FILE_NAME.fullmatch(source):
        raise CompileError(f"a string is the text of a kernel; for the file, pass pathlib.Path({source!r})")
    return includes.plain(source, "the source"), None


def _items(values: Iterable[Any], what: str) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list, such as [{values!r}]")
    return list(values)


def _lines(values: Iterable[str], what: str) -> Sequence[str]:
    for value in (lines := _items(values, what)):
        if not isinstance(value, str):
            raise TypeError(f"{what} must hold strings, not {value!r}")
        if not value.strip() or not build.is_one_line(value):
            raise ValueError(f"{what}: each must be a single line of text, not {value!r}")
    return [line.strip() for line in lines]


def _folder(given: PathLike) -> Path:
    if not (folder := Path(given)).is_dir():
        raise ValueError(f"include_dirs has {str(folder)!r}, which is not a folder")
    return folder


def _title(text: str, path: Path | None) -> str:
    """What to call a source that has not been compiled."""
    kernels = dict.fromkeys(re.findall(r"__global__\b[^{;]*?\b(?!__)(\w+)\s*\(", text))
    return " in ".join(filter(None, (", ".join(kernels), str(path or "")))) or "this source"
