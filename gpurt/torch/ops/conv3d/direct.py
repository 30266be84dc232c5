"""Calls gpurt.conv3d with options that are checked only once, since the host's time limits a small layer."""

import functools
from collections.abc import Callable
from typing import Any

from gpurt.ops.conv3d import CONV3D
from gpurt.torch.ops.conv3d.options import Convolution, keywords, resolve


def bound(options: Convolution, precision: str) -> Callable[..., Any] | None:
    """A call that takes (x, residual, history, out), (w, bias) and a stream.

    It is None if the padding is circular, or an option is not hashable.
    """
    try:
        return _bind(options, precision)
    except TypeError:  # If an option is wrong, the caller's other path says so again.
        return None


@functools.lru_cache(maxsize=1024)
def _bind(options: Convolution, precision: str) -> Callable[..., Any] | None:
    plan = resolve(options, w_shape=(1,) * 5)
    if "circular" in plan.modes:
        return None
    given = keywords(*plan.geometry()) | {"activation": plan.activation, "upsample": tuple(plan.upsample)}
    if options.padding == "same":  # Only this depends on w's shape, and gpurt.conv3d works it out alike.
        given["padding"] = "same"
    return CONV3D.specialised(**given, precision=precision, impl=None)
