"""The element types, under the names that NumPy, DLPack and the kernels give them."""

import functools
import importlib
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

DTypeLike: TypeAlias = Any  # a NumPy, ml_dtypes or PyTorch dtype, or its name


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """One element type. It stands in for NumPy's dtype so that ml_dtypes, slow to import, can wait."""

    name: str
    itemsize: int
    kind: str  # NumPy's letter: b, i, u, f or c
    dlpack_code: int
    in_kernels: str
    is_prepacked: bool = False

    @property
    def needs_ml_dtypes(self) -> bool:
        return self.name.startswith(("bfloat", "float8", "float4"))

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.needs_ml_dtypes:
            importlib.import_module("ml_dtypes")  # which teaches NumPy the name
        return np.dtype(self.name)

    def __repr__(self) -> str:
        return f"prepacked {self.name}" if self.is_prepacked else self.name


ALL = (
    BOOL := DType("bool", 1, "b", 6, "bool"),
    INT8 := DType("int8", 1, "i", 0, "i8"),
    DType("int16", 2, "i", 0, "i16"),
    INT32 := DType("int32", 4, "i", 0, "i32"),
    INT64 := DType("int64", 8, "i", 0, "i64"),
    UINT8 := DType("uint8", 1, "u", 1, "u8"),
    DType("uint16", 2, "u", 1, "u16"),
    DType("uint32", 4, "u", 1, "u32"),
    DType("uint64", 8, "u", 1, "u64"),
    FLOAT16 := DType("float16", 2, "f", 2, "f16"),
    BFLOAT16 := DType("bfloat16", 2, "f", 4, "bf16"),
    FLOAT32 := DType("float32", 4, "f", 2, "float"),
    FLOAT64 := DType("float64", 8, "f", 2, "double"),
    DType("complex64", 8, "c", 5, "c64"),
    DType("complex128", 16, "c", 5, "c128"),
    E4M3FN := DType("float8_e4m3fn", 1, "f", 10, "e4m3fn"),
    E4M3FNUZ := DType("float8_e4m3fnuz", 1, "f", 11, "e4m3fnuz"),
    E5M2 := DType("float8_e5m2", 1, "f", 12, "e5m2"),
    E5M2FNUZ := DType("float8_e5m2fnuz", 1, "f", 13, "e5m2fnuz"),
    E8M0 := DType("float8_e8m0fnu", 1, "f", 14, "e8m0fnu"),
)
FP4 = DType("float4_e2m1fn", 1, "f", 17, "e2m1x2")  # An element is two codes, so no Array has this type.
FP4_PREPACKED = replace(FP4, is_prepacked=True)  # The same codes, in the order of kernels_src/mxfp4/reorder.cu.
BY_NAME = {dtype.name: dtype for dtype in ALL}
BITS = {size: BY_NAME[f"uint{8 * size}"] for size in (1, 2, 4, 8)}  # for code that only moves elements
BY_DLPACK = {(dtype.dlpack_code, 8 * dtype.itemsize): dtype for dtype in ALL}

FP8 = {E4M3FN: 448, E4M3FNUZ: 240, E5M2: 57344, E5M2FNUZ: 57344}  # with the largest finite values
MXFP4 = (FP4, FP4_PREPACKED)
QUANTIZED = (*FP8, *MXFP4)
OCP_FP8 = ("float8_e4m3fn", "float8_e5m2")
FNUZ_FP8 = ("float8_e4m3fnuz", "float8_e5m2fnuz")


def resolve(dtype: DTypeLike) -> DType:
    """The table's entry for a dtype or its name."""
    try:
        return _resolve(dtype)
    except (TypeError, KeyError):
        raise TypeError(f"{dtype!r} is not a dtype that gpurt has; use one of {', '.join(BY_NAME)}") from None


@functools.lru_cache(maxsize=256)
def _resolve(dtype: DTypeLike) -> DType:
    if known := BY_NAME.get(str(dtype).removeprefix("torch.")):
        return known
    if dtype is None or not np.dtype(dtype).isnative:  # NumPy reads None as float64
        raise KeyError(dtype)
    return BY_NAME[np.dtype(dtype).name]
