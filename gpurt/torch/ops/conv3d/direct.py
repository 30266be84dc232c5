"""Calls gpurt.conv3d with options that are checked only once, since the host's time limits a small layer."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

import gpurt
from gpurt.torch.ops.conv3d.custom_ops import precision
from gpurt.torch.ops.conv3d.options import Convolution, keywords, resolve, shortest


def bound(options: Convolution) -> Callable[..., Any] | None:
    """A function of x, w, bias, history, residual and out. None if gpurt lacks an option, or they cannot be a key."""
    try:
        return _bind(options)
    except TypeError:  # If an option is wrong, the caller's other path says so again.
        return None


@functools.lru_cache(maxsize=1024)
def _bind(options: Convolution) -> Callable[..., Any] | None:
    plan = resolve(options, w_shape=(1,) * 5)
    if "circular" in plan.modes:
        return None
    given, upsample = keywords(*plan.geometry()), shortest(plan.upsample)
    # Only "same" depends on w's shape, and gpurt.conv3d works it out alike.
    padding = "same" if options.padding == "same" else given["padding"]

    def call(x: Tensor, w: Tensor, bias: Any, history: Any, residual: Any, out: Any) -> Any:
        return gpurt.conv3d(  # Keywords that are spelled out are passed faster than a dict of them.
            x,
            w,
            bias,
            stride=given["stride"],
            padding=padding,
            dilation=given["dilation"],
            groups=plan.groups,
            padding_mode=given["padding_mode"],
            layout="NCDHW",
            activation=plan.activation,
            residual=residual,
            history=history,
            upsample=upsample,
            precision=precision(x),
            out=out,
        )

    return call
