"""conv3d and its two gradients on cuDNN's backend API."""

import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

from gpurt import dtypes, symbols
from gpurt.backends.protocol import Target
from gpurt.dispatch import Implementation, Runner
from gpurt.dispatch.dry_runs import DryRun
from gpurt.errors import UnsupportedError
from gpurt.families import cudnn
from gpurt.jit.build import Variant
from gpurt.layout import next_power_of_two
from gpurt.ops.conv3d import naive
from gpurt.ops.conv3d.cudnn import epilogue
from gpurt.ops.conv3d.cudnn.passes import Passes
from gpurt.ops.conv3d.geometry import ZEROS
from gpurt.ops.conv3d.gradient_problem import GradientProblem
from gpurt.ops.conv3d.problem import ConvProblem
from gpurt.runtime import Queue, View

_Problem: TypeAlias = ConvProblem | GradientProblem

_OLDEST = 9, 15  # From 9.8 until then, some convolutions in three dimensions are wrong.
_CANDIDATES = 16  # cuDNN's advice can put a weight gradient's fast engines after its eighth.


def _forward(problem: _Problem) -> ConvProblem:
    return problem if isinstance(problem, ConvProblem) else problem.forward


def _is_empty(problem: _Problem) -> bool:
    return 0 in (*_forward(problem).x.shape, _forward(problem).filters)


def _may_be_direct(problem: _Problem) -> bool:
    """Whether cuDNN has all the arithmetic that must come before the result is rounded."""
    if isinstance(problem, GradientProblem):
        if problem.of_weights:
            return problem.out_type is problem.forward.dtype
        return not problem.bias and problem.forward.modes == ZEROS
    has_own_bias = not problem.bias or problem.bias.dtype is problem.dtype
    # A ReLU gives the same bits after the rounding as before it.
    return problem.dtype is dtypes.FLOAT32 or (has_own_bias and problem.settings.activation in (None, "relu"))


def _run(problem: _Problem, is_direct: bool, rank: int, operands: Any, out: View, stream: Queue) -> None:
    passes = Passes(_forward(problem), is_direct, rank, stream)
    if isinstance(problem, ConvProblem):
        passes.forward(operands, out)
    else:
        (passes.weight if problem.of_weights else passes.data)(operands, out)


@functools.lru_cache(maxsize=cudnn.CACHED_PLANS)
def _failure(problem: _Problem, is_direct: bool) -> str | None:
    """Why it cannot run that way. The plans that this builds are those that the call will need."""
    dry = DryRun(problem.device)
    try:
        _run(problem, is_direct, 0, problem.operands(dry.placeholder), dry.placeholder(problem.output.spec), dry)
    except UnsupportedError as error:
        return str(error).removeprefix("cudnn ").replace("conv3d: this takes", "would take")
    return None


def _is_direct(problem: _Problem) -> bool:
    return _may_be_direct(problem) and not _failure(symbols.pin(problem), True)


def _refusal(problem: _Problem) -> str | None:
    if (reason := cudnn.refusal(problem.device, _OLDEST)) or _is_empty(problem) or _is_direct(problem):
        return reason
    return _failure(symbols.pin(problem), False)


def _is_narrow(problem: _Problem) -> bool:
    """Whether its channels or filters leave much of cuDNN's tiles empty. The bounds come from an H200's times."""
    channels, filters = widths = symbols.pin((_forward(problem).group_channels, _forward(problem).group_filters))
    is_odd = any(each != next_power_of_two(each) for each in widths)
    if isinstance(problem, GradientProblem) and problem.of_weights:
        return channels < 64 or (is_odd and max(widths) <= 96)
    return min(channels, filters) <= 16 or (is_odd and max(widths) <= (96 if isinstance(problem, ConvProblem) else 56))


def _reservation(problem: _Problem) -> str | None:
    layer = _forward(problem)
    if layer.settings.groups > 1 and not layer.has_thin_groups and min(layer.group_channels, layer.group_filters) < 64:
        return "may take narrow groups several at a time, and let a NaN cross between them"
    return None


def _deferral(problem: _Problem) -> str | None:
    """The rule that chooses between cudnn and portable; see docs/performance.md for the times behind it."""
    layer = _forward(problem)
    if _is_empty(problem) or _is_narrow(problem):
        return "is slower than portable on so few channels or filters"
    if layer.dtype is dtypes.FLOAT32:
        return None if layer.tf32 else "has only slow engines for float32 without TF32"
    if not _may_be_direct(problem) or not (cudnn.refusal(problem.device, _OLDEST) or _is_direct(problem)):
        return "would widen the operands to float32, which is slow"
    return None


def _convolve(problem: _Problem, rank: int, operands: Any, out: View, stream: Queue) -> None:
    problem = symbols.pin(problem)
    _run(problem, _is_direct(problem), rank, operands, out, stream)


def _variants(target: Target) -> list[Variant]:
    return [epilogue.DEFAULT_VARIANT] * target.arch.startswith("sm_")


def _implementation(definition: Implementation[Any, Any]) -> Implementation[Any, Any]:
    """cuDNN takes no empty tensor, so a problem with nothing to sum is left to the op's ``definition``."""

    def runners(problem: _Problem) -> Iterable[Runner[Any]]:
        if _is_empty(problem):
            return definition.runners(problem)
        return (cudnn.Runner("convolution", functools.partial(_convolve, problem), rank) for rank in range(_CANDIDATES))

    return Implementation("cudnn", runners, _refusal, _variants, _reservation, _deferral, is_vendor_library=True)


FORWARD, DATA, WEIGHT = map(_implementation, (naive.FORWARD, naive.DATA, naive.WEIGHT))
