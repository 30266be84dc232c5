"""Checks that every op makes of its operands."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from gpurt import dtypes, settings
from gpurt.dtypes import DType, DTypeLike
from gpurt.layout import Ints
from gpurt.runtime import copies, frameworks, importing
from gpurt.runtime.arrays import Array
from gpurt.runtime.devices import Device

Operand: TypeAlias = Any  # an Array, a NumPy array or a framework's tensor

FLOATS = (dtypes.BFLOAT16, dtypes.FLOAT16, dtypes.FLOAT32)
MAX_EXTENT = 2**31 - 2**16  # kernels count along one axis in 32 bits, with room to round up


def common_device(op: str, operands: Mapping[str, Array]) -> Device:
    (first_name, first), *others = operands.items()
    for name, array in others:
        if array.device is not first.device:
            raise ValueError(
                f"{op}: {first_name} is on {first.device} but {name} is on {array.device}; "
                "move one with gpurt.asarray(x, device=...)"
            )
    return first.device


def check_type(what: str, dtype: DTypeLike, allowed: Collection[DType]) -> DType:
    if not isinstance(dtype, DType):
        with contextlib.suppress(TypeError):
            dtype = dtypes.resolve(dtype)
    if not isinstance(dtype, DType) or dtype not in allowed:
        raise TypeError(f"{what} is {dtype}; use one of {', '.join(map(str, allowed))}")
    return dtype


def permits_tf32(op: str, precision: str) -> bool:
    return precision != "highest" and settings.one_of(precision, ("highest", "tf32"), f"{op}: precision") == "tf32"


def check_out(op: str, out: Operand, shape: Ints, dtype: DType, device: Device, inputs: Mapping[str, Array]) -> Array:
    array = importing.view(out, f"{op}: out")
    if array.device is not device:
        raise ValueError(f"{op}: out is on {array.device}, but the operands are on {device}")
    if array.shape != shape:
        raise ValueError(f"{op}: out has shape {array.shape}, but the result has shape {shape}")
    if array._type is not dtype:
        raise TypeError(f"{op}: out is {array._type}, but the result is {dtype}; change out, or pass out_dtype=")
    array._check_writable(f"{op}: out")
    if frameworks.TORCH.tracks_gradient(out):
        raise ValueError(f"{op}: out requires a gradient, and autograd would not see this write; detach it")
    for name, operand in inputs.items():
        if copies.overlap(array, operand):
            raise ValueError(f"{op}: out overlaps {name}; give the result memory of its own")
    return array
