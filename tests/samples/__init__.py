"""Kernels as users write them. The portable ones keep to the dialect that every device has."""

from pathlib import Path

import gpurt as rt

PORTABLE = {
    "histogram": {"options": ["--std=c++11"]},
    "transpose": {"names": ["transpose<double, 8>"]},
    "axpy_half2": {"options": ["-lineinfo"]},
    "softmax_bf16": {"options": ["--use_fast_math"]},
    "quantize_fp8": {"options": ["-std=c++20"]},
    "filter_constant": {},
}
NVIDIA_ONLY = {
    "scan_cub": {},
    "normalize_cooperative": {},
    "square_libcudacxx": {"names": ["square<double>"]},
    "product_wmma": {},
}
ALL = PORTABLE | NVIDIA_ONLY


def compiled(name, **where):
    return rt.compile(Path(__file__).with_name(f"{name}.cu"), **ALL[name], **where)
