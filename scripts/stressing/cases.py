"""Draws the calls to make from the families, tries each kind once, and judges results."""

import contextlib
import itertools
import traceback
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import gpurt as rt
from stressing.families import FAMILIES
from stressing.family import Family, Generator
from stressing.references import Values


class Case(NamedTuple):
    name: str
    size: int

    @property
    def family(self) -> Family:
        return FAMILIES[self.name]

    def operands(self, rng: Generator) -> list[Values]:
        return self.family.operands(rng, self.size)

    def run(self, operands: Sequence[rt.Array]) -> list[rt.Array]:
        result = self.family.call(*operands)
        if isinstance(result, rt.Scaled):
            return [result.data, result.scale]
        return [result] if isinstance(result, rt.Array) else list(result)

    def expected(self, operands: Sequence[Values]) -> list[Values]:
        return self.family.reference(*(each.astype(np.float64) for each in operands))

    def mistakes(self, results: Sequence[rt.Array], expected: Sequence[Values]) -> list[str]:
        errors, allowed = map(error, (each.numpy() for each in results), expected), self.family.tolerance
        if len(results) != len(expected):
            return [f"{self} gave {len(results)} results, and not {len(expected)}"]
        return [
            f"result {index} of {self} is wrong by {each:.2g} of its largest value, and may be by {allowed}"
            for index, each in enumerate(errors)
            if not each <= allowed  # A NaN is wrong too.
        ]

    def __str__(self) -> str:
        return f"{self.name} at size {self.size}"


def error(result: Values, expected: Values) -> float:
    """The largest difference from the rounded reference, as a share of its largest value."""
    rounded = np.asarray(expected).astype(result.dtype).astype(np.float32)
    if result.shape != rounded.shape:
        return np.inf
    return float(np.abs(result.astype(np.float32) - rounded).max()) / (float(np.abs(rounded).max()) or 1e-30)


def draw(names: Sequence[str], count: int) -> list[Case]:
    """One case of each family, and then more by their shares, up to ``count`` in all."""
    ranked = [
        ((size - 1) / FAMILIES[name].share, Case(name, size))
        for name, size in itertools.product(names, range(1, count + 1))
        if size <= (FAMILIES[name].most_shapes or count)
    ]
    return [case for _, case in sorted(ranked)[: max(count, len(names))]]


def upload(operands: Iterable[Values], device: rt.Device) -> list[rt.Array]:
    return [rt.asarray(each, device=device) for each in operands]


def prepare(device: rt.Device, drawn: Sequence[Case]) -> tuple[list[Case], list[str]]:
    """Compile and check each family on one stream, and return the cases that can go on, and the failures.

    A family that fails here is left out, so that one run still says whether all the others hold.
    """
    skipped: dict[str, list[str]] = {}

    def problems(name: str) -> list[str]:
        own, found = [case for case in drawn if case.name == name], []
        try:
            with contextlib.closing(device.stream()) as stream, stream:
                for case in own[: FAMILIES[name].most_shapes or 2]:
                    operands = case.operands(np.random.default_rng(0))
                    found += case.mistakes(case.run(upload(operands, device)), case.expected(operands))
        except Exception as problem:
            if FAMILIES[name].needs_library and isinstance(problem, rt.UnsupportedError):
                skipped.setdefault(str(problem).partition(": ")[2], []).append(name)
            else:
                found.append(f"{name} raised:\n{traceback.format_exc()}")
        return [f"on one stream, {each}" for each in found]

    names = list(dict.fromkeys(case.name for case in drawn))
    with ThreadPoolExecutor() as pool:  # The compilers release the GIL, so threads share the wait.
        failures = {name: found for name, found in zip(names, pool.map(problems, names), strict=True) if found}
    for reason, refused in skipped.items():
        print(f"skipped {', '.join(sorted(refused))}: {reason}")
    left_out = {*failures, *itertools.chain(*skipped.values())}
    return [case for case in drawn if case.name not in left_out], [found[0] for found in failures.values()]
