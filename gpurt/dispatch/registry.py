"""Every op by its name, and the public functions that take an op."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from gpurt import catalog, lazy, settings
from gpurt.backends.protocol import Target
from gpurt.dispatch import tuning_data
from gpurt.dispatch.op import Op
from gpurt.dispatch.plans import Plan
from gpurt.dispatch.preferences import Preference
from gpurt.jit.build import Variant
from gpurt.operands import rescaling
from gpurt.runtime.arrays import copy_kernels, redzones


@functools.cache
def named(name: str) -> Op[Any, Any]:
    """Import an op when it is first looked up, so that using one op does not pay for all."""
    found: Op[Any, Any] = lazy.load(catalog.OPS[name], name.upper())
    return found


def all_ops() -> list[Op[Any, Any]]:
    return list(map(named, catalog.OPS))


def selected(names: Sequence[str] | None) -> list[Op[Any, Any]]:
    """The ops that a command's ``--op`` names, or all of them."""
    return list(dict.fromkeys(map(_find, names))) if names else all_ops()


def plan(op: Callable[..., Any] | str, /, *args: Any, impl: str | None = None, **options: Any) -> Plan[Any, Any]:
    """Return the cached Plan that ``op(*args, impl=impl, **options)`` would run, without launching anything.

    ``op`` is an op, such as ``gpurt.matmul``, or its name. It raises TypeError or ValueError as that call would, and
    UnsupportedError if ``impl`` cannot serve the operands.
    """
    chosen = _find(op)
    for name in ("out", "stream"):  # They belong to the plan's call, and never shape it.
        options.pop(name, None)
    try:
        problem, _ = chosen.describe(*args, **options)
    except TypeError as error:
        raise TypeError(re.sub(r"(\w*describe\w*|\w+\.__new__)\(\)", f"{chosen.name}()", str(error))) from None
    return chosen.plan(problem, chosen.request(impl))


def prefer(op: Callable[..., Any] | str, impl: str | None) -> Preference:
    """Try the implementation ``impl`` first for ``op``, which is an op or its name. None withdraws the preference.

    A plain call holds for the whole process. In a ``with`` statement it holds for that block and thread. Where ``impl``
    cannot serve a call, the next implementation runs. It raises ValueError for an unknown op or implementation.
    """
    return _find(op).preferences.state(impl)


def default_variants(target: Target, ops: Sequence[Op[Any, Any]] = ()) -> list[Variant]:
    """Every kernel that common calls of these ops, or of all, need on this architecture."""
    implementations = (each for op in ops or all_ops() for each in op.implementations.values())
    own = [variant for each in implementations for variant in each.default_variants(target)]
    shared = [variant for module in (copy_kernels, rescaling, tuning_data) for variant in module.default_variants()]
    return list(dict.fromkeys((*own, *shared, redzones.BANDS)))


def _find(op: Callable[..., Any] | str) -> Op[Any, Any]:
    return named(settings.one_of(getattr(op, "__name__", op), catalog.OPS, "op"))  # type: ignore[arg-type]
