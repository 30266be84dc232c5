"""Each vendor's BLAS constants. Tests hold them against NVIDIA's headers and hip-python.

A key is the constant's name without the vendor's prefix. What a vendor lacks, or has changed the meaning
of between releases, is absent from its table, and so is never used there.
"""

from collections.abc import Mapping
from dataclasses import dataclass

_TYPES = {"float32": 0, "float64": 1, "float16": 2, "complex64": 4, "complex128": 5, "bfloat16": 14}
_TYPES |= {"float8_e4m3fn": 28, "float8_e5m2": 29}
_EPILOGUES = {"EPILOGUE_DEFAULT": 1, "EPILOGUE_RELU": 2, "EPILOGUE_BIAS": 4, "EPILOGUE_RELU_BIAS": 6}
_EPILOGUES |= {"EPILOGUE_GELU": 32, "EPILOGUE_GELU_BIAS": 36}
_NO_ALGORITHM = ("STATUS_NOT_SUPPORTED", "STATUS_INVALID_VALUE", "STATUS_ARCH_MISMATCH")


@dataclass(frozen=True)
class Naming:
    """How a library names its functions, itself and its errors."""

    prefix: str  # of every function
    title: str
    statuses: Mapping[str, int]


@dataclass(frozen=True)
class Table(Naming):
    types: Mapping[str, int]
    blas: Mapping[str, int]
    lt: Mapping[str, int]
    algorithm_bytes: int
    result_bytes: int  # of one heuristic result, which starts with an algorithm, its workspace and its status
    handles_own_memory: bool = False
    lt_refuses: tuple[str, ...] = ()
    # The statuses by which the heuristic says that it has no algorithm. From any other function they are errors.
    lt_no_algorithm: tuple[str, ...] = _NO_ALGORITHM
    lt_first_version: Mapping[str, int] | None = None  # by architecture, if it does not serve them all


CUBLAS = Table(
    prefix="cublas",
    title="cuBLAS",
    types=_TYPES,
    statuses={
        "STATUS_NOT_INITIALIZED": 1,
        "STATUS_ALLOC_FAILED": 3,
        "STATUS_INVALID_VALUE": 7,
        "STATUS_ARCH_MISMATCH": 8,
        "STATUS_EXECUTION_FAILED": 13,
        "STATUS_INTERNAL_ERROR": 14,
        "STATUS_NOT_SUPPORTED": 15,
    },
    blas={
        "OP_N": 0,
        "OP_T": 1,
        "COMPUTE_32F": 68,
        "COMPUTE_64F": 70,
        "COMPUTE_32F_FAST_TF32": 77,
        "GEMM_DEFAULT": -1,
        "MATH_DISALLOW_REDUCED_PRECISION_REDUCTION": 16,
        "POINTER_MODE_DEVICE": 1,
    },
    lt={
        **_EPILOGUES,
        "MATMUL_DESC_POINTER_MODE": 2,
        "MATMUL_DESC_TRANSA": 3,
        "MATMUL_DESC_TRANSB": 4,
        "MATMUL_DESC_EPILOGUE": 7,
        "MATMUL_DESC_BIAS_POINTER": 8,
        "MATMUL_DESC_A_SCALE_POINTER": 17,
        "MATMUL_DESC_B_SCALE_POINTER": 18,
        "MATMUL_DESC_D_SCALE_POINTER": 20,
        "MATMUL_DESC_BIAS_DATA_TYPE": 26,
        "MATMUL_DESC_A_SCALE_MODE": 31,
        "MATMUL_DESC_B_SCALE_MODE": 32,
        "MATMUL_MATRIX_SCALE_OUTER_VEC_32F": 3,
        "MATMUL_MATRIX_SCALE_VEC128_32F": 4,
        "MATMUL_MATRIX_SCALE_BLK128x128_32F": 5,
        "MATRIX_LAYOUT_BATCH_COUNT": 5,
        "MATRIX_LAYOUT_STRIDED_BATCH_OFFSET": 6,
        "MATMUL_PREF_MAX_WORKSPACE_BYTES": 1,
        "MATMUL_PREF_REDUCTION_SCHEME_MASK": 3,
        "MATMUL_PREF_MIN_ALIGNMENT_A_BYTES": 5,
        "MATMUL_PREF_MIN_ALIGNMENT_B_BYTES": 6,
        "MATMUL_PREF_MIN_ALIGNMENT_C_BYTES": 7,
        "MATMUL_PREF_MIN_ALIGNMENT_D_BYTES": 8,
        "REDUCTION_SCHEME_COMPUTE_TYPE": 2,
    },
    algorithm_bytes=64,
    result_bytes=96,
)

HIPBLAS = Table(
    prefix="hipblas",
    title="hipBLAS",
    types={**_TYPES, "float8_e4m3fnuz": 1000, "float8_e5m2fnuz": 1001},
    statuses={
        "STATUS_NOT_INITIALIZED": 1,
        "STATUS_ALLOC_FAILED": 2,
        "STATUS_INVALID_VALUE": 3,
        "STATUS_EXECUTION_FAILED": 5,
        "STATUS_INTERNAL_ERROR": 6,
        "STATUS_NOT_SUPPORTED": 7,
        "STATUS_ARCH_MISMATCH": 8,
    },
    blas={"OP_N": 111, "OP_T": 112, "COMPUTE_32F": 2, "COMPUTE_64F": 7, "GEMM_DEFAULT": 160},
    lt={
        **_EPILOGUES,
        "MATMUL_DESC_TRANSA": 0,
        "MATMUL_DESC_TRANSB": 1,
        "MATMUL_DESC_EPILOGUE": 2,
        "MATMUL_DESC_BIAS_POINTER": 3,
        "MATMUL_DESC_BIAS_DATA_TYPE": 4,
        "MATMUL_DESC_A_SCALE_POINTER": 5,
        "MATMUL_DESC_B_SCALE_POINTER": 6,
        "MATRIX_LAYOUT_BATCH_COUNT": 0,
        "MATRIX_LAYOUT_STRIDED_BATCH_OFFSET": 1,
        "MATMUL_PREF_MAX_WORKSPACE_BYTES": 1,
    },
    algorithm_bytes=24,
    result_bytes=56,
    handles_own_memory=True,
    lt_refuses=("float64", "complex64", "complex128"),
    lt_no_algorithm=(*_NO_ALGORITHM, "STATUS_INTERNAL_ERROR"),  # hipBLASLt reports "not implemented" as this.
    # hipBLASLt 0.6 came with ROCm 6.0, 0.8 with 6.2, 0.10 with 6.3, and 1.0 with 7.0.
    lt_first_version={"gfx90a": 0, "gfx942": 0, "gfx1100": 800, "gfx1200": 1000, "gfx1201": 1000, "gfx950": 100000},
)

BY_BACKEND = {"cuda": CUBLAS, "hip": HIPBLAS}
