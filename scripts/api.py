#!/usr/bin/env python3
"""Write docs/api.md from the signatures and docstrings of the public names.

It parses the sources and imports none of them, so the page does not depend on which frameworks are installed.
"""

import ast
import builtins
import copy
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "api.md"
WIDTH = 100  # A longer signature gets a line for each parameter.

# The public names of each module, by topic, in the order of the page.
TOPICS = {
    "gpurt": {
        "Devices": "device devices Device DeviceInfo probe Report",
        "Arrays": "asarray empty zeros Array",
        "Streams, events and graphs": "Stream Event Graph",
        "Memory": "Buffer allocator",
        "Your own kernels": "compile load Module Kernel tensor_map",
        "Timing and debugging": "benchmark Timing annotate redzones",
        "Products and MoE": "matmul ragged_dot moe top_k",
        "Attention": "attention attention_backward",
        "Convolutions and norms": "conv3d conv3d_backward_data conv3d_backward_weight group_norm rms_norm",
        "Quantization": "quantize Scaled",
        "Plans and preferences": "plan Plan prefer preferred_blas_library",
        "Errors": "GpurtError UnsupportedError CompileError DeviceError OutOfMemoryError RedzoneError",
    },
    "gpurt.torch": {
        "Whole models": "accelerate register_transformers",
        "Ops on tensors": "matmul ragged_dot moe top_k attention conv3d conv_transpose3d group_norm rms_norm quantize",
    },
    "gpurt.jax": {"Ops on JAX arrays": "ragged_dot"},
}

# Users call these classes' constructors. gpurt makes the instances of all the others.
CONSTRUCTED = {"gpurt.Stream", "gpurt.Scaled"}

# Each of these public names gives an instance of a class that is not exported. That class follows its entry.
RESULT_CLASSES = {
    "gpurt.Device": "LibraryHandle",
    "gpurt.Kernel": "Resources",
    "gpurt.tensor_map": "TensorMap",
    "gpurt.torch.accelerate": "Report",
}

# Signatures keep these names. Every other type alias is written out.
GLOSSARY = {
    "Operand": "An `Array`, a NumPy array, or another framework's array with DLPack or `__cuda_array_interface__`",
    "DTypeLike": 'A NumPy, ml_dtypes or PyTorch dtype, or its name, such as `"bfloat16"`',
    "DeviceLike": 'A `Device`, a name such as `"cuda:1"`, an index, or `None` for the default device',
    "StreamLike": "A `Stream`, a PyTorch or CuPy stream, a raw handle, or `None` for the current stream",
    "FactorLike": 'A tensor, a `Scaled`, `(data, scale)` or `(data, scale, block)`, or `(blocks, scales, "mxfp4")`',
    "Preference": "A context manager, which limits a preference to its block and thread",
}

INTRODUCTION = """\
# API reference

This page lists every public name. `python scripts/api.py` generates it from the docstrings, so edit those instead."""


class Definition(NamedTuple):
    module: str
    node: ast.stmt


class Entry(NamedTuple):
    """A function, class, method or property, as the page shows it."""

    name: str
    signature: str
    docstring: str
    is_class: bool = False
    attributes: tuple[str, ...] = ()  # The class's docstring describes them.
    members: tuple["Entry", ...] = ()

    @property
    def title(self) -> str:
        """A class says so, since the anchors of ``Device`` and ``device`` would otherwise be the same."""
        return f"class {self.name}" if self.is_class else self.name


@functools.cache
def parse(module: str) -> ast.Module:
    path = ROOT.joinpath(*module.split("."))
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8"))


def statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield a module's statements, with those in its ``if`` and ``with`` blocks."""
    for node in body:
        yield from statements(node.body) if isinstance(node, ast.If | ast.With) else [node]


def find(module: str, name: str) -> Definition | None:
    """Follow imports to the definition of ``name``. Return None if that is outside gpurt."""
    for node in reversed(list(statements(parse(module).body))):  # An implementation comes after its overloads.
        match node:
            case ast.ImportFrom(module=str(source), names=aliases) if source.partition(".")[0] == "gpurt":
                if imported := [each.name for each in aliases if (each.asname or each.name) == name]:
                    return find(source, imported[0])
            case (
                ast.FunctionDef(name=defined)
                | ast.ClassDef(name=defined)
                | ast.AnnAssign(target=ast.Name(id=defined))
                | ast.Assign(targets=[ast.Name(id=defined)])
            ) if defined == name:
                return Definition(module, node)
    return None


def exports(module: str) -> set[str]:
    """Return a module's literal ``__all__``, or else the names that it imports as themselves."""
    match find(module, "__all__"):
        case Definition(node=ast.Assign(value=ast.List() as names)):
            return set(ast.literal_eval(names))
    imports = [node for node in statements(parse(module).body) if isinstance(node, ast.ImportFrom)]
    return {each.name for node in imports for each in node.names if each.asname == each.name and is_public(each.name)}


def is_public(name: str) -> bool:
    return not name.startswith("_") and name != "internal"


class Simplifier(ast.NodeTransformer):
    """Writes out the aliases and constants in an annotation or a default, and drops what tells a reader nothing."""

    def __init__(self, module: str) -> None:
        self.module = module

    def visit_Name(self, node: ast.Name) -> ast.expr:
        match None if node.id in GLOSSARY else find(self.module, node.id):
            case Definition(module, ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value)):
                return simplified(module, value)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if set(ast.unparse(node.slice).strip("()").split(", ")) == {"Any"}:
            return node.value
        return self.generic_visit(node)


def simplified(module: str, node: ast.expr) -> ast.expr:
    result: ast.expr = Simplifier(module).visit(copy.deepcopy(node))
    return result


def text(module: str, node: ast.expr) -> str:
    return ast.unparse(simplified(module, node)).replace("'", '"')


def annotated(module: str, name: str, annotation: ast.expr | None) -> str:
    return name if annotation is None else f"{name}: {text(module, annotation)}"


def parameters(module: str, function: ast.FunctionDef) -> list[str]:
    def show(each: ast.arg, default: ast.expr | None = None) -> str:
        return annotated(module, each.arg, each.annotation) + (f" = {text(module, default)}" if default else "")

    given = function.args
    positional = given.posonlyargs + given.args
    shown = list(map(show, positional, [None] * (len(positional) - len(given.defaults)) + given.defaults))
    if given.posonlyargs:
        shown.insert(len(given.posonlyargs), "/")
    if given.vararg or given.kwonlyargs:
        shown.append(f"*{show(given.vararg)}" if given.vararg else "*")
    shown += map(show, given.kwonlyargs, given.kw_defaults)
    if given.kwarg:
        shown.append(f"**{show(given.kwarg)}")
    return [each for each in shown if each != "self"]


def is_decorated(function: ast.FunctionDef, decorator: str) -> bool:
    return any(ast.unparse(each).rpartition(".")[2] == decorator for each in function.decorator_list)


def result_type(module: str, function: ast.FunctionDef) -> str:
    """An overloaded function returns the union that its last overload gives."""
    siblings = [each for each in parse(module).body if isinstance(each, ast.FunctionDef) and each.name == function.name]
    overloads = [each for each in siblings if function in siblings and is_decorated(each, "overload")]
    result = text(module, [function, *overloads][-1].returns or ast.Constant(None))
    return result.replace("Iterator", "ContextManager", 1) if is_decorated(function, "contextmanager") else result


def call(name: str, arguments: list[str], ending: str = "") -> str:
    if len(line := f"{name}({', '.join(arguments)}){ending}") <= WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {each}," for each in arguments), f"){ending}"])


def function_entry(name: str, module: str, function: ast.FunctionDef) -> Entry:
    short, result = name.rpartition(".")[2], result_type(module, function)
    if is_decorated(function, "property") or is_decorated(function, "cached_property"):
        signature = f"{short}: {result}"
    else:
        signature = call(short, parameters(module, function), f" -> {result}")
    prefix = "@staticmethod\n" * is_decorated(function, "staticmethod")
    return Entry(name, prefix + signature, ast.get_docstring(function) or "")


def class_body(module: str, node: ast.ClassDef) -> Iterator[Definition]:
    """Yield a class's statements, and then those of its bases in gpurt."""
    yield from (Definition(module, each) for each in node.body)
    for base in node.bases:
        match find(module, ast.unparse(base)):
            case Definition(home, ast.ClassDef() as parent):
                yield from class_body(home, parent)


def attributes(module: str, statement: ast.stmt) -> Iterator[tuple[str, str]]:
    """Yield the name and declaration of a field, or of each attribute that a method assigns."""
    if isinstance(statement, ast.AnnAssign):
        yield (name := ast.unparse(statement.target)), annotated(module, name, statement.annotation)
    for node in ast.walk(statement):
        match node:
            case ast.AnnAssign(target=ast.Attribute(value=ast.Name(id="self"), attr=name), annotation=annotation):
                yield name, annotated(module, name, annotation)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name, name


def class_entry(name: str, module: str, node: ast.ClassDef) -> Entry:
    methods: dict[str, tuple[str, ast.FunctionDef]] = {}
    declared: dict[str, str] = {}
    for home, statement in class_body(module, node):
        if isinstance(statement, ast.FunctionDef):
            methods.setdefault(statement.name, (home, statement))
        for attribute, declaration in attributes(home, statement):
            if is_public(attribute):
                declared.setdefault(attribute, declaration)

    docstring = ast.get_docstring(node) or ""
    if name in CONSTRUCTED:
        heading = call(node.name, parameters(*methods["__init__"]))
        docstring = f"{docstring}\n\n{ast.get_docstring(methods['__init__'][1]) or ''}".strip()
    else:
        bases = [text(module, base) for base in node.bases]
        shown = [base for base in bases if base in exports("gpurt") or hasattr(builtins, base)]
        heading = f"class {node.name}({', '.join(shown)})" if shown else f"class {node.name}"
    typed = [f"    {declaration}" for attribute, declaration in declared.items() if declaration != attribute]
    public = [each for each in methods if is_public(each) or each == "__call__"]
    members = tuple(function_entry(f"{name}.{each}", *methods[each]) for each in public)
    return Entry(name, "\n".join([heading, *typed]), docstring, True, tuple(declared), members)


def entries(module: str, name: str, prefix: str) -> list[Entry]:
    """Return the entry of a name, followed by that of its class in RESULT_CLASSES."""
    shown = f"{prefix}{name}"
    match find(module, name):
        case Definition(home, ast.FunctionDef() as function):
            entry = function_entry(shown, home, function)
        case Definition(home, ast.ClassDef() as node):
            entry = class_entry(shown, home, node)
        case _:
            raise ValueError(f"{module} has no function or class named {name}")
    return [entry, *(entries(home, RESULT_CLASSES[shown], "") if shown in RESULT_CLASSES else [])]


def topics(module: str) -> dict[str, list[Entry]]:
    """Return a module's entries by topic. It raises ValueError unless each public name is in exactly one."""
    listed, public = " ".join(TOPICS[module].values()).split(), exports(module)
    if misplaced := sorted(name for name in {*listed, *public} if listed.count(name) != (name in public)):
        raise ValueError(f"TOPICS in scripts/api.py must list each export of {module} once; see {', '.join(misplaced)}")
    return {
        topic: [entry for name in names.split() for entry in entries(module, name, f"{module}.")]
        for topic, names in TOPICS[module].items()
    }


def markdown(docstring: str) -> str:
    return docstring.replace("``", "`")


def link(entry: Entry) -> str:
    anchor = re.sub(r"[^\w-]", "", entry.title.lower().replace(" ", "-"))
    return f"[`{entry.name.rpartition('.')[2]}`](#{anchor})"


def section(entry: Entry, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{entry.title}`"
    yield f"```text\n{entry.signature}\n```"  # The manual's tests would run a block that is marked as Python.
    yield markdown(entry.docstring)
    if not entry.name.startswith("gpurt.") and entry.is_class:
        yield "gpurt returns instances of this class, and does not export its name."
    for member in entry.members:
        yield from section(member._replace(name=member.name.removeprefix("gpurt.")), level + 1)


def table(heading: tuple[str, str], rows: dict[str, str]) -> str:
    return "\n".join(f"| {left} | {right} |" for left, right in [heading, ("---", "---"), *rows.items()])


def render() -> str:
    contents, body = {}, []
    for module in TOPICS:
        body += [f"## `{module}`", markdown(ast.get_docstring(parse(module)) or "")]
        for topic, found in topics(module).items():
            exported = [entry for entry in found if entry.name.startswith(f"{module}.")]
            contents[topic if module == "gpurt" else f"`{module}`: {topic}"] = ", ".join(map(link, exported))
            body += [f"### {topic}", *(block for entry in found for block in section(entry, 4))]
    glossary = table(("In a signature", "Means"), {f"`{name}`": meaning for name, meaning in GLOSSARY.items()})
    return "\n\n".join([INTRODUCTION, table(("Topic", "Names"), contents), glossary, *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
