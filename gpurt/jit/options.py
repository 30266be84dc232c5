"""Sorts a user's compiler options: gpurt applies macros and include folders itself, and passes on the rest."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpurt.backends.protocol import FAST_MATH, LINE_INFO

_DEFINE, _UNDEFINE, _FOLDER, _STANDARD = "-D", "-U", "-I", "-std"

# The spellings of the options that take a value, which is attached, after "=" or the next item.
_WITH_VALUES = {
    **dict.fromkeys(("--define-macro", _DEFINE), _DEFINE),
    **dict.fromkeys(("--undefine-macro", _UNDEFINE), _UNDEFINE),
    **dict.fromkeys(("--include-path", "--include-directory", "-isystem", "-iquote", "-idirafter", _FOLDER), _FOLDER),
    **dict.fromkeys(("--std", _STANDARD), _STANDARD),
}
_WITH_VALUE = re.compile(rf"(?!-stdlib)({'|'.join(_WITH_VALUES)})[= ]?(.*)")
_SYNONYMS = {"-use_fast_math": FAST_MATH, "--generate-line-info": LINE_INFO}
_REFUSED = {
    r"-arch|--gpu-architecture|--offload-arch": "pass arch= or device=",
    r"-include|--include(=|$)|--pre-include|--?imacros": "use #include, so that the cache sees that file change",
    r"@": "pass that file's options, so that the cache can tell when they change",
}
_BEFORE_17 = re.compile(r"(c|gnu)\+\+(98|03|11|14)")


class Options(NamedTuple):
    flags: tuple[str, ...]
    directives: str  # that define and undefine macros
    macros: tuple[str, ...]  # the names that those define
    folders: tuple[str, ...]


def sort(options: Sequence[str]) -> Options:
    flags, directives, macros, folders = [], "", [], []
    for option, value in _pairs(iter(options)):
        if option == _DEFINE:
            name, equals, text = value.partition("=")
            directives += f"#define {name} {text if equals else 1}\n"
            macros.append(name.partition("(")[0])
        elif option == _UNDEFINE:
            directives += f"#undef {value}\n"
        elif option == _FOLDER:
            folders.append(value)
        elif option != _STANDARD:
            flags.append(option)
        elif not _BEFORE_17.fullmatch(value):  # gpurt's own preamble needs C++17.
            flags.append(f"-std={value}")
    return Options(tuple(flags), directives, tuple(macros), tuple(folders))


def _pairs(options: Iterator[str]) -> Iterator[tuple[str, str]]:
    for option in options:
        for pattern, remedy in _REFUSED.items():
            if re.match(pattern, option):
                raise ValueError(f"options cannot have {option!r}; {remedy}")
        if not (found := _WITH_VALUE.fullmatch(option)):
            yield _SYNONYMS.get(option, option), ""
        elif value := found[2] or next(options, ""):
            yield _WITH_VALUES[found[1]], value
        else:
            raise ValueError(f"options: {option} needs a value")
