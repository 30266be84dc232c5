"""The operations. Each is a package: its front door, its checks, and a module for each implementation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gpurt import lazy, settings
from gpurt.backends.protocol import Target
from gpurt.jit.build import Variant
from gpurt.ops.dispatch import Op
from gpurt.ops.plans import Plan
from gpurt.ops.preferences import Preference
from gpurt.runtime import redzones

_HOMES = {
    "ragged_dot": ("ops.ragged_dot", "RAGGED_DOT"),
    "moe": ("ops.moe", "MOE"),
    "matmul": ("ops.matmul", "MATMUL"),
    "quantize": ("ops.quantize", "QUANTIZE"),
    "conv3d": ("ops.conv3d", "CONV3D"),
    "conv3d_backward_data": ("ops.conv3d.backward_data", "BACKWARD_DATA"),
    "conv3d_backward_weight": ("ops.conv3d.backward_weight", "BACKWARD_WEIGHT"),
    "attention": ("ops.attention", "ATTENTION"),
    "attention_backward": ("ops.attention", "ATTENTION_BACKWARD"),
    "top_k": ("ops.top_k", "TOP_K"),
}
_WITH_SHARED_KERNELS = "runtime.copy_kernels", "ops.rescaling", "ops.trials", "ops.conv3d.bias_gradient"


class _Ops(Mapping[str, Op[Any, Any]]):
    """Every op by name. Each is imported when it is looked up, so that using one does not pay for all."""

    def __init__(self) -> None:
        self._loaded: dict[str, Op[Any, Any]] = {}

    def __getitem__(self, name: str) -> Op[Any, Any]:
        if name not in self._loaded:
            self._loaded[name] = lazy.load(*_HOMES[name])
        return self._loaded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_HOMES)

    def __len__(self) -> int:
        return len(_HOMES)


OPS = _Ops()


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
    shared = [variant for module in _WITH_SHARED_KERNELS for variant in lazy.load(module, "default_variants")()]
    own = (variant for each in implementations for variant in each.default_variants(target))
    return list(dict.fromkeys((*own, *shared, redzones.VARIANT)))


def _find(op: Callable[..., Any] | str) -> Op[Any, Any]:
    return OPS[settings.one_of(getattr(op, "__name__", op), _HOMES, "op")]  # type: ignore[arg-type]
