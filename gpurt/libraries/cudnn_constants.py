"""cuDNN's constants, without their prefix. A test holds them against its headers."""

from gpurt.libraries.tables import Naming

NAMING = Naming(
    prefix="cudnn",
    title="cuDNN",
    statuses={
        "STATUS_BAD_PARAM": 2000,
        "STATUS_NOT_SUPPORTED": 3000,
        "STATUS_INTERNAL_ERROR": 4000,
        "STATUS_EXECUTION_FAILED": 5000,
    },
)

# As in CUDNN_BACKEND_<name>_DESCRIPTOR.
DESCRIPTORS = {
    "POINTWISE": 0,
    "ENGINECFG": 3,
    "ENGINEHEUR": 4,
    "EXECUTION_PLAN": 5,
    "OPERATION_POINTWISE": 13,
    "OPERATIONGRAPH": 15,
    "VARIANT_PACK": 16,
    "TENSOR": 17,
    "MATMUL": 18,
    "OPERATION_MATMUL": 19,
    "REDUCTION": 21,
    "OPERATION_REDUCTION": 22,
    "OPERATION_RESHAPE": 31,
    "RNG": 32,
    "OPERATION_RNG": 33,
}

# As in CUDNN_TYPE_<name>.
TYPES = {
    "HANDLE": 0,
    "DATA_TYPE": 1,
    "BOOLEAN": 2,
    "INT64": 3,
    "DOUBLE": 5,
    "VOID_PTR": 6,
    "HEUR_MODE": 8,
    "POINTWISE_MODE": 14,
    "BACKEND_DESCRIPTOR": 15,
    "REDUCTION_OPERATOR_TYPE": 18,
    "RNG_DISTRIBUTION": 29,
}

_LINK = "BACKEND_DESCRIPTOR"

# As in CUDNN_ATTR_<descriptor>_<name>, each with its type.
ATTRIBUTES = {
    "POINTWISE": {"MODE": (0, "POINTWISE_MODE"), "MATH_PREC": (1, "DATA_TYPE"), "AXIS": (9, "INT64")},
    "ENGINEHEUR": {"MODE": (200, "HEUR_MODE"), "OPERATION_GRAPH": (201, _LINK), "RESULTS": (202, _LINK)},
    "EXECUTION_PLAN": {"HANDLE": (400, "HANDLE"), "ENGINE_CONFIG": (401, _LINK), "WORKSPACE_SIZE": (402, "INT64")},
    "OPERATION_POINTWISE": {
        "PW_DESCRIPTOR": (750, _LINK),
        "XDESC": (751, _LINK),
        "BDESC": (752, _LINK),
        "YDESC": (753, _LINK),
        "TDESC": (758, _LINK),
    },
    "OPERATIONGRAPH": {"HANDLE": (800, "HANDLE"), "OPS": (801, _LINK)},
    "TENSOR": {
        "BYTE_ALIGNMENT": (900, "INT64"),
        "DATA_TYPE": (901, "DATA_TYPE"),
        "DIMENSIONS": (902, "INT64"),
        "STRIDES": (903, "INT64"),
        "UNIQUE_ID": (906, "INT64"),
        "IS_VIRTUAL": (907, "BOOLEAN"),
        "IS_BY_VALUE": (908, "BOOLEAN"),
        "RAGGED_OFFSET_DESC": (913, _LINK),
    },
    "VARIANT_PACK": {
        "UNIQUE_IDS": (1000, "INT64"),
        "DATA_POINTERS": (1001, "VOID_PTR"),
        "WORKSPACE": (1003, "VOID_PTR"),
    },
    "MATMUL": {"COMP_TYPE": (1500, "DATA_TYPE")},
    "OPERATION_MATMUL": {
        "ADESC": (1520, _LINK),
        "BDESC": (1521, _LINK),
        "CDESC": (1522, _LINK),
        "DESC": (1523, _LINK),
        "GEMM_M_OVERRIDE_DESC": (1525, _LINK),
        "GEMM_N_OVERRIDE_DESC": (1526, _LINK),
        "GEMM_K_OVERRIDE_DESC": (1527, _LINK),
    },
    "REDUCTION": {"OPERATOR": (1600, "REDUCTION_OPERATOR_TYPE"), "COMP_TYPE": (1601, "DATA_TYPE")},
    "OPERATION_REDUCTION": {"XDESC": (1610, _LINK), "YDESC": (1611, _LINK), "DESC": (1612, _LINK)},
    "OPERATION_RESHAPE": {"XDESC": (2200, _LINK), "YDESC": (2201, _LINK)},
    "RNG": {"DISTRIBUTION": (2300, "RNG_DISTRIBUTION"), "BERNOULLI_DIST_PROBABILITY": (2305, "DOUBLE")},
    "OPERATION_RNG": {
        "YDESC": (2310, _LINK),
        "SEED": (2311, _LINK),
        "DESC": (2312, _LINK),
        "OFFSET_DESC": (2313, _LINK),
    },
}

# The values of attributes whose type is an enumeration.
VALUES = {
    "DATA_FLOAT": 0,
    "DATA_HALF": 2,
    "DATA_INT32": 4,
    "DATA_BFLOAT16": 9,
    "DATA_INT64": 10,
    "DATA_BOOLEAN": 11,
    "HEUR_MODE_A": 3,
    "POINTWISE_ADD": 0,
    "POINTWISE_MUL": 1,
    "POINTWISE_DIV": 6,
    "POINTWISE_SUB": 9,
    "POINTWISE_EXP": 13,
    "POINTWISE_LOG": 15,
    "POINTWISE_IDENTITY": 21,
    "POINTWISE_CMP_GT": 302,
    "POINTWISE_CMP_GE": 303,
    "POINTWISE_CMP_LT": 304,
    "POINTWISE_LOGICAL_AND": 400,
    "POINTWISE_GEN_INDEX": 501,
    "POINTWISE_BINARY_SELECT": 601,
    "REDUCE_TENSOR_ADD": 0,
    "REDUCE_TENSOR_MAX": 3,
    "RNG_DISTRIBUTION_BERNOULLI": 0,
}
