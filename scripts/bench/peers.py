"""Other libraries' grouped products, on gpurt's operands. What they need prepared is prepared for free."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
from method import torch

import gpurt as rt

_DEEP_GEMM_ROWS = 128  # it needs each group padded to a multiple of this


def _ends(sizes: rt.Array) -> Any:
    return torch.from_dlpack(sizes).cumsum(0, dtype=torch.int32)


def grouped_mm(lhs: rt.Array, rhs: rt.Array, sizes: rt.Array) -> Callable[[], Any]:
    return functools.partial(torch._grouped_mm, torch.from_dlpack(lhs), torch.from_dlpack(rhs), _ends(sizes))


def scaled_grouped_mm(lhs: rt.Scaled, rhs: rt.Scaled, sizes: rt.Array) -> Callable[[], Any]:
    product = torch._scaled_grouped_mm
    tensors = map(torch.from_dlpack, (lhs.data, rhs.data, lhs.scale[:, 0], rhs.scale[:, 0]))
    return functools.partial(product, *tensors, offs=_ends(sizes), out_dtype=torch.bfloat16)


def graph_of_matmuls(lhs: rt.Array, rhs: rt.Array, sizes: Any) -> Callable[[], Any]:
    """One cuBLAS call for each group, whose size the host knows."""
    tokens, weights = torch.from_dlpack(lhs), torch.from_dlpack(rhs)
    out, graph = tokens.new_empty(len(tokens), weights.shape[2]), torch.cuda.CUDAGraph()
    groups = list(zip(tokens.split(sizes.tolist()), weights, out.split(sizes.tolist()), strict=True))

    def multiply() -> None:
        for rows, matrix, results in groups:
            torch.mm(rows, matrix, out=results)

    multiply()
    with torch.cuda.graph(graph):
        multiply()
    return lambda keep=groups: graph.replay() or out


def has_deep_gemm() -> bool:
    return bool(torch and importlib.util.find_spec("deep_gemm"))


def deep_gemm(lhs: rt.Array | rt.Scaled, rhs: rt.Array | rt.Scaled, sizes: Any) -> tuple[Callable[[], Any], Any]:
    """The call, and where each group starts in its result."""
    library = importlib.import_module("deep_gemm")
    padded = -(-sizes // _DEEP_GEMM_ROWS) * _DEEP_GEMM_ROWS
    starts, groups = np.cumsum(padded) - padded, np.full(padded.sum(), -1, np.int32)
    for group, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        groups[start : start + size] = group
    layout = torch.from_numpy(groups).cuda()

    def pad(array: rt.Array) -> Any:
        rows = torch.from_dlpack(array)
        spread = torch.zeros(len(groups), rows.shape[1] * rows.itemsize, dtype=torch.uint8, device=rows.device)
        spread[layout >= 0] = rows.contiguous().view(torch.uint8)
        return spread.view(rows.dtype)

    out = torch.empty(len(groups), rhs.shape[2], dtype=torch.bfloat16, device=layout.device)
    if isinstance(lhs, rt.Scaled):
        product = library.m_grouped_fp8_gemm_nt_contiguous
        weights = tuple(torch.from_dlpack(each.mT).contiguous() for each in (rhs.data, rhs.scale))
        operands = (pad(lhs.data), pad(lhs.scale).T.contiguous().T), weights
    else:
        product, operands = library.m_grouped_bf16_gemm_nt_contiguous, (pad(lhs), torch.from_dlpack(rhs.mT))
    return lambda: product(*operands, out, layout) or out, starts
