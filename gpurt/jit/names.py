"""Kernels' names: from a symbol to the source's spelling, and the form in which two spellings are compared."""

import re
from collections.abc import Iterable, Iterator

from gpurt.backends import elf

_UNNAMED = re.compile(r"(\(anonymous namespace\)|\b_INTERNAL_\w+)::")  # The second is where NVRTC puts what is static.
_CAST = re.compile(r"\((?:unsigned |signed )?(?:char|short)\)(?=-?\d)")
_SUFFIX = re.compile(r"\b(\d+)[ul]+\b", re.IGNORECASE)

_FUNCTION_ARGUMENT = re.compile(r"&\(([^()]*\([^()]*\))\)")  # as a template's is demangled: &(relu(float))

_TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | ^[ \t]*\#(?:\\\n|[^\n])* | '(?:\\.|[^\\'\n])'
    | (?P<kept> "(?:\\.|[^\\"\n])*" | \w+ | [{};] )""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)


def is_c(symbol: str) -> bool:
    return not symbol.startswith("_Z")


def of(symbol: str) -> str:
    """The name as the source spells it: ``scale``, ``image::blur`` or ``add<float>``."""
    return _declared(_UNNAMED.sub("", elf.demangle(symbol)))


def _declared(declaration: str) -> str:
    if not declaration.endswith(")"):
        return declaration
    name = declaration[: _last_outside(declaration, "(", "()")]
    name = name[_last_outside(name, " ", "<>") + 1 :]
    return _FUNCTION_ARGUMENT.sub(lambda found: _declared(found[1]), name)


def _last_outside(text: str, wanted: str, brackets: str) -> int:
    """The last place of ``wanted`` that no pair of those brackets encloses, or -1."""
    depth = 0
    for at in reversed(range(len(text))):
        depth += (text[at] == brackets[1]) - (text[at] == brackets[0])
        if not depth and text[at] == wanted:
            return at
    return -1


def of_variable(name: str) -> str:
    """The symbol of ``table`` or ``image::table``. PTX and fatbins have no list in which to look it up."""
    parts = comparable(name).split("::")
    return f"_ZN{''.join(f'{len(part)}{part}' for part in parts)}E" if parts[1:] else parts[0]


def comparable(name: str) -> str:
    """Strip a name of spaces, and of the casts and suffixes that give a template's numbers their types."""
    return "".join(_SUFFIX.sub(r"\1", _CAST.sub("", name)).split()).removeprefix("::")


def qualified(symbol: str, texts: Iterable[str]) -> str:
    """The name with its namespaces. An ``extern "C"`` kernel's symbol has none, so they are guessed from the source."""
    if not is_c(symbol):
        return of(symbol)
    mentions = [mention for text in texts if symbol in text for mention in _mentions(symbol, text)]
    _, namespaces = max(mentions, key=lambda mention: (mention[0], -len(mention[1])), default=(0, []))
    return "::".join([*namespaces, symbol])


def _mentions(symbol: str, text: str) -> Iterator[tuple[int, list[str]]]:
    """For each use outside functions and classes: how like a C kernel's declaration it is, and its namespaces."""
    blocks: list[list[str]] = []  # the tokens before each brace that is open
    statement: list[str] = []
    for token in filter(None, (found["kept"] for found in _TOKEN.finditer(text))):
        if token == "{":
            blocks.append(statement)
        elif token == "}":
            del blocks[-1:]
        elif token == symbol and all("namespace" in block or block[-1:] == ['"C"'] for block in blocks):
            has_c_linkage = any('"C"' in tokens for tokens in (*blocks, statement))
            named = (block[block.index("namespace") + 1 :] for block in blocks if "namespace" in block)
            yield has_c_linkage + ("__global__" in statement), [name for path in named for name in path]
        statement = [] if token in ("{", "}", ";") else [*statement, token]
