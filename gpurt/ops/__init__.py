"""The operations. Each is a package: its front door, its checks, and a module for each implementation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpurt import settings
from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.ops import rescaling, trials
from gpurt.ops.attention import ATTENTION, ATTENTION_BACKWARD
from gpurt.ops.conv3d import CONV3D, bias_gradient
from gpurt.ops.conv3d.backward_data import BACKWARD_DATA
from gpurt.ops.conv3d.backward_weight import BACKWARD_WEIGHT
from gpurt.ops.dispatch import Op
from gpurt.ops.matmul import MATMUL
from gpurt.ops.moe import MOE
from gpurt.ops.plans import Plan
from gpurt.ops.preferences import Preference
from gpurt.ops.quantize import QUANTIZE
from gpurt.ops.ragged_dot import RAGGED_DOT
from gpurt.ops.top_k import TOP_K
from gpurt.runtime import copy_kernels, redzones

_CONVOLUTIONS = CONV3D, BACKWARD_DATA, BACKWARD_WEIGHT
OPS: dict[str, Op[Any, Any]] = {
    op.name: op for op in (RAGGED_DOT, MOE, MATMUL, QUANTIZE, *_CONVOLUTIONS, ATTENTION, ATTENTION_BACKWARD, TOP_K)
}


def plan(op: Callable[..., Any] | str, /, *args: Any, impl: str | None = None, **options: Any) -> Plan[Any, Any]:
    """The cached Plan that ``op(*args, impl=impl, **options)`` would run. Nothing is launched."""
    chosen = _find(op)
    for name in ("out", "stream"):  # they belong to the plan's call, and never shape it
        options.pop(name, None)
    try:
        problem, _ = chosen.describe(*args, **options)
    except TypeError as error:
        raise TypeError(str(error).replace("describe()", f"{chosen.name}()")) from None
    return chosen.plan(problem, impl)


def prefer(op: Callable[..., Any] | str, impl: str | None) -> Preference:
    """Try ``impl`` first for ``op``; None withdraws the preference.

    A plain call holds for the whole process. In a ``with`` statement it holds for that block and thread.
    """
    return Preference(_find(op)._preferences, impl)._state()


def default_variants(target: Target) -> list[Variant]:
    """Every kernel that common calls need on this architecture."""
    implementations = [each for op in OPS.values() for each in op.implementations.values()]
    shared = [
        variant for module in (copy_kernels, rescaling, trials, bias_gradient) for variant in module.default_variants()
    ]
    own = (variant for each in implementations for variant in each.default_variants(target))
    return list(dict.fromkeys((*own, *shared, redzones.VARIANT)))


def _find(op: Callable[..., Any] | str) -> Op[Any, Any]:
    return OPS[settings.one_of(getattr(op, "__name__", op), OPS, "op")]  # type: ignore[arg-type]
