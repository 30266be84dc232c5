"""The arguments of gpurt's own kernels: declared on the host as NamedTuples, and held against the compiled kernel.

A field is an ``int``, ``bool``, ``float`` or ``bytes``, another NamedTuple whose fields have the names of the kernel's
struct, or an array, written ``Annotated[tuple[int, ...], length]``. A class with ``encode`` stands for its bytes,
and any other type for a pointer. The compiler supplies each field's width and offset, and whether a pointer is const.
"""

import functools
import struct
import typing
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from gpurt.backends import elf
from gpurt.backends.protocol import Packing
from gpurt.errors import CompileError
from gpurt.jit import signature
from gpurt.jit.signature import Parameter, Parameters, Passing

_KINDS = {int: "biu", bool: "biu", float: "f", bytes: "V"}  # the letters of the types that each may fill
_POINTER = "*"


class Leaf(NamedTuple):
    """A field that has no fields of its own."""

    steps: tuple[int, ...]  # its index at each level, from the parameter down
    member: str  # as C++ names it within that parameter
    kinds: str


@functools.cache
def leaves(arguments: type) -> tuple[Leaf, ...]:
    hints = typing.get_type_hints(arguments, include_extras=True).values()
    return tuple(leaf for index, hint in enumerate(hints) for leaf in _leaves(hint, (index,), ""))


def _leaves(hint: Any, steps: tuple[int, ...], member: str) -> Iterator[Leaf]:
    if typing.get_origin(hint) is Annotated:
        items, length = typing.get_args(hint)
        for index in range(length):
            yield from _leaves(typing.get_args(items)[0], (*steps, index), f"{member}[{index}]")
    elif hasattr(hint, "encode"):
        yield Leaf(steps, member, _KINDS[bytes])
    elif hasattr(hint, "_fields"):
        for index, (name, inner) in enumerate(typing.get_type_hints(hint, include_extras=True).items()):
            yield from _leaves(inner, (*steps, index), f"{member}.{name.rstrip('_')}".lstrip("."))
    else:
        yield Leaf(steps, member, _KINDS.get(hint, _POINTER))


@functools.cache
def describing(kernel: str, arguments: type) -> str:
    """Source that leaves a table of the leaves in the binary. It fails to compile if a struct has other fields."""
    lines, rows = [], []
    for index, name in enumerate(typing.get_type_hints(arguments)):
        own = [leaf for leaf in leaves(arguments) if leaf.steps[0] == index]
        lines.append(f"using P{index} = Nth<{index}, decltype(::{kernel})>::type;")
        rows += [f"GPURT_FIELD(P{index}, {leaf.member})" if leaf.member else f"field<P{index}>(0)" for leaf in own]
        if own[0].member:  # The struct must have no room for one more value than these.
            opaque = {at: f"decltype(P{index}{{}}.{at.member})" for at in own if at.kinds == _KINDS[bytes]}
            given = "".join(f", {opaque.get(leaf, 'Scalar')}{{}}" for leaf in own)
            complete = f"holds<P{index}>(0{given}) && " * bool(opaque) + f"!holds<P{index}>(0{given}, Scalar{{}})"
            lines.append(f'static_assert({complete}, "{arguments.__name__}.{name} lacks a field");')
    table = f'extern "C" {{ __device__ __attribute__((used)) Field gpurt_fields[] = {{{", ".join(rows)}}}; }}'
    return "\n".join(["namespace gpurt_signature {", *lines, table, "}"])


def read(binary: bytes, kernel: str, arguments: type, parameters: Parameters) -> tuple[Packing, Parameters]:
    """Return how to pack the leaves, and the kernel's type for each. Raise CompileError if any does not fit."""
    names = list(typing.get_type_hints(arguments))
    if len(names) != len(parameters):
        raise CompileError(f"{kernel} has {len(parameters)} parameters, but {arguments.__name__} has {len(names)}")
    starts, codes, fields, end = signature.starts(parameters), "", [], 0
    rows = struct.iter_unpack("<4I", elf.symbols(binary)["gpurt_fields"].data)
    for leaf, (passing, letter, size, offset) in zip(leaves(arguments), rows, strict=True):
        fields.append(field := Parameter(passing, chr(letter), size))
        what, start = f"{arguments.__name__}.{names[leaf.steps[0]]} {leaf.member}".rstrip(), starts[leaf.steps[0]]
        if (field.kind if passing == Passing.BY_VALUE else _POINTER) not in leaf.kinds:
            raise CompileError(f"{what} does not have the type of {kernel}'s, which is a {field}")
        if start + offset < end:
            raise CompileError(f"{what} comes earlier in {kernel}'s struct")
        codes += f"{start + offset - end}x{signature.code(field)}"
        if (end := start + offset + struct.calcsize(signature.code(field))) > starts[leaf.steps[0] + 1]:
            raise CompileError(f"{what} lies past the end of {kernel}'s struct")
    return Packing(f"{codes}{starts[-1] - end}x", starts[:-1]), tuple(fields)
