"""Checks the integers that say where each sequence lies: its lengths, its running totals and its pages.

Each may be on the host, where its values are checked too, or on the device, where whoever reads them clips them.
"""

import itertools
from typing import Any, TypeAlias

import numpy as np

from gpurt import dtypes, symbols
from gpurt.layout import Ints, ceil_div
from gpurt.operands import MAX_EXTENT, Spec, checks
from gpurt.runtime import View, importing

Integers: TypeAlias = View | Ints | None  # on the device, or checked and on the host


def pair(given: Any, what: str, meaning: str) -> tuple[Any, Any]:
    if given is None:
        return None, None
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise TypeError(f"{what} must be a pair (q, kv), each with {meaning}, or None")
    return given[0], given[1]


def lengths(op: str, side: str, given: Any, batch: int, longest: int) -> Integers:
    if given is None:
        return None
    what = f"{op}: the {side} lengths"
    if isinstance(given, range) and given[batch:]:  # It must not become a tuple first.
        raise ValueError(f"{what} are {given}, and must have shape ({batch},)")
    if isinstance(given, np.ndarray) and given.ndim == 1 and given.shape != (batch,):  # Nor must this.
        raise ValueError(f"{what} have shape {given.shape}, and must be ({batch},)")
    found = _vector(op, f"{side} lengths", given)
    if (shape := _shape(found)) != (batch,):
        raise ValueError(f"{what} have shape {shape}, and must be ({batch},)")
    if batch:
        _check_type(what, found)
        if not isinstance(found, View):
            symbols.apply(_check_lengths, what, found, longest)
    return found


def totals(op: str, given: Any, queries: int, keys: int) -> tuple[Integers, Integers, int | None]:
    """The two sides of ``cu_seqlens``, and the number of sequences."""
    if given is None:
        return None, None, None
    sides = pair(given, f"{op}: cu_seqlens", "[sequences + 1] running totals")
    q, kv = _totals(op, "q", sides[0], queries), _totals(op, "kv", sides[1], keys)
    if (count := _shape(q)[0]) != _shape(kv)[0]:
        raise ValueError(f"{op}: cu_seqlens has {count} q totals but {_shape(kv)[0]} kv totals; they must be as many")
    return q, kv, count - 1


def page_table(op: str, given: Any) -> tuple[Integers, Spec | None]:
    """The table and its layout. One on the host is flattened, and must then go through ``checked_pages``."""
    if given is None:
        return None, None
    what = f"{op}: page_table"
    if not isinstance(given, list | tuple) and type(given) is not np.ndarray:
        table = importing.view(given, what)
        _check_table_shape(what, table.shape)
        _check_type(f"{what}'s entries", table)
        return table, Spec.of(table)
    if isinstance(given, np.ndarray):
        _check_table_shape(what, given.shape)
    rows = [checks.host_integers(row, f"{op}: a row of page_table") for row in given]
    width = given.shape[1] if isinstance(given, np.ndarray) else len(rows[0] or ()) if rows else 0
    if any(row is None or len(row) != width for row in rows):
        raise ValueError(f"{what} must be [batch, n]: a row of n page numbers for each batch element")
    return tuple([page for row in rows for page in row or ()]), Spec.dense((len(rows), width), dtypes.INT32)


def checked_pages(op: str, table: Ints, shape: Ints, kv_lengths: Integers, pages: int, page_size: int) -> Ints:
    """A table on the host, with -1 for each entry out of range. It is an error if one is known to be read."""
    batch, width = shape
    known = (0,) * batch if isinstance(kv_lengths, View) else kv_lengths or (width * page_size,) * batch
    return tuple(symbols.apply(_checked_pages, op, table, width, known, pages, page_size))


def check_totals(what: str, given: Ints, longest: int) -> None:
    if given[0] != 0:
        raise ValueError(f"{what} start at {given[0]}, and must start at 0")
    for before, after in itertools.pairwise(given):
        if after < before:
            raise ValueError(f"{what} fall from {before} to {after}; pass running totals, and not lengths")
    if given[-1] > longest:
        raise ValueError(f"{what} end at {given[-1]}, and must be at most {longest}")


def _totals(op: str, side: str, given: Any, longest: int) -> View | Ints:
    what = f"{op}: the {side} totals in cu_seqlens"
    if given is None or isinstance(symbols.example(given), int):
        raise TypeError(f"{op}: cu_seqlens must be a pair (q, kv), each with [sequences + 1] running totals")
    # A range or a broadcast array may be too long to become a tuple.
    if given[MAX_EXTENT:] if isinstance(given, range) else isinstance(given, np.ndarray) and given.size > MAX_EXTENT:
        raise ValueError(f"{what} must have at most {MAX_EXTENT:,} entries")
    found = _vector(op, f"{side} totals in cu_seqlens", given)
    if len(shape := _shape(found)) != 1 or not 1 <= shape[0] <= MAX_EXTENT:
        raise ValueError(f"{what} have shape {shape}, and must be (sequences + 1,), of at most {MAX_EXTENT:,} entries")
    _check_type(what, found)
    if not isinstance(found, View):
        symbols.apply(check_totals, what, found, longest)
    return found


def _vector(op: str, name: str, given: Any) -> View | Ints:
    if isinstance(given, list | tuple) and any(getattr(each, "ndim", 1) == 0 for each in given):  # such as 0-d tensors
        given = np.asarray(given)
    listed = checks.host_integers(given, f"{op}: the list of {name}")
    return importing.view(given, f"{op}: the {name}") if listed is None else listed


def _shape(found: View | Ints) -> Ints:
    return found.shape if isinstance(found, View) else (len(found),)


def _check_type(what: str, found: View | Ints) -> None:
    if isinstance(found, View) and found.dtype.kind not in "iu":
        raise TypeError(f"{what} are {found.dtype}, and must be integers")


def _check_lengths(what: str, given: Ints, longest: int) -> None:
    if min(given) < 0 or max(given) > longest:
        raise ValueError(f"{what} run from {min(given)} to {max(given)}, and must lie from 0 to {longest}")


def _check_table_shape(what: str, shape: Ints) -> None:
    if len(shape) != 2 or shape[0] * (shape[1] or 1) > MAX_EXTENT:
        raise ValueError(f"{what} has shape {shape}, and must be [batch, n], with at most {MAX_EXTENT:,} entries")


def _checked_pages(op: str, table: Ints, width: int, kv_lengths: Ints, pages: int, page_size: int) -> Ints:
    for sample, length in enumerate(kv_lengths):
        for column in range(ceil_div(length, page_size or 1)):
            if not 0 <= (page := table[sample * width + column]) < pages:
                raise ValueError(f"{op}: page_table[{sample}, {column}] is {page}, but k and v have {pages} pages")
    return tuple([page if 0 <= page < pages else -1 for page in table])
