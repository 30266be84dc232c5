"""What the norms' portable implementations share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from gpurt.backends.protocol import Target
from gpurt.dispatch import Implementation
from gpurt.families.norms.problem import NormOperands, NormProblem
from gpurt.families.norms.structs import ParameterGradient
from gpurt.families.norms.tiles import SETTINGS, THREADS, Setting
from gpurt.jit.build import Variant
from gpurt.layout import ceil_div
from gpurt.operands import MAX_EXTENT
from gpurt.runtime import Queue, View, elementwise, launch, views

Run: TypeAlias = Callable[[NormProblem, Setting, NormOperands, dict[str, View], Queue], None]

_WIDTH = 8  # the channels that one block finishes


def implementation(
    run: Run, description: str, default_variants: Callable[[Target], list[Variant]] = lambda target: []
) -> Implementation[NormProblem, NormOperands]:
    """``run`` gets the results by name, and an x that is not empty."""

    class Runner:
        def __init__(self, problem: NormProblem, setting: Setting) -> None:
            self._problem, self._setting = problem, setting
            self.name, self.description = str(setting), f"{description}, at {setting}"

        def __call__(self, operands: NormOperands, out: Any, stream: Queue) -> None:
            names = getattr(self._problem.output, "names", None)
            results = dict(zip(names, out, strict=True)) if names else {"y": out}
            if operands.x.size:
                run(self._problem, self._setting, operands, results, stream)
                return
            for each in results.values():
                if each.size:
                    views.clear(each, stream)

    def runners(problem: NormProblem) -> list[Runner]:
        return [Runner(problem, setting) for setting in SETTINGS]

    return Implementation("portable", runners, _refusal, default_variants)


def _refusal(problem: NormProblem) -> str | None:
    pixels = math.prod([extent for axis, extent in enumerate(problem.x.shape) if axis != problem.axis])
    if problem.present.keys() & {"scale", "shift"} and pixels > MAX_EXTENT:
        return f"takes a scale or shift only with up to {MAX_EXTENT:,} elements in a channel; work on x in parts"
    return None


class _ByChannel(NamedTuple):
    dweight: ParameterGradient
    dbias: ParameterGradient
    partials: View | None
    count_: int
    channels: int


class ByGroup(NamedTuple):
    totals: View | None = None
    partials: View | None = None
    count_: int = 0
    groups: int = 0


class _TotalsArguments(NamedTuple):
    by_channel: _ByChannel
    by_group: ByGroup


TOTALS = Variant("norm/gradient_totals.cu", "gradient_totals", _TotalsArguments).also(threads=THREADS, width=_WIDTH)


def add_gradient_sums(results: dict[str, View], by_channel: View, by_group: ByGroup, stream: Queue) -> None:
    """Finish the groups' totals, and any dweight and dbias from ``by_channel``, which is [count, channels, 2]."""
    dweight, dbias = results.get("dweight"), results.get("dbias")
    count, channels = by_channel.shape[:2] if dweight or dbias else (0, 0)
    arguments = _ByChannel(ParameterGradient.of(dweight), ParameterGradient.of(dbias), by_channel, count, channels)
    blocks = elementwise.grid(stream.device, ceil_div(channels, _WIDTH) + by_group.groups)
    launch(stream, TOTALS, blocks, THREADS, _TotalsArguments(arguments, by_group))
