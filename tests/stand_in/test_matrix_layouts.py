"""The stand-in's MFMA and WMMA, called directly, against AMD's own account of which lane holds which element.

The formulas agree at every position with the tables of AMD's Matrix Instruction Calculator 1.3.2
(ROCm/amd_matrix_instruction_calculator), for CDNA 2 and 3 and RDNA 3 and 4. It does not cover gfx950. A product cannot
show an order of k that A and B share, so no kernel can depend on that order either.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from support import chip

import gpurt as rt

pytestmark = pytest.mark.usefixtures("stand_in")


class Layout(NamedTuple):
    """Lane l holds part of row l % 16 of A, and of column l % 16 of B and of the result."""

    lanes: int
    elements: int  # of each operand, in a lane
    k: Callable  # of a lane's element
    row: Callable  # of a lane's accumulator


CDNA = Layout(64, 4, lambda lane, e: 4 * (lane // 16) + e, lambda lane, r: 4 * (lane // 16) + r)
CDNA_FP8 = CDNA._replace(elements=8, k=lambda lane, e: 8 * (lane // 16) + e)
RDNA3 = Layout(32, 16, lambda lane, e: e, lambda lane, r: 2 * r + lane // 16)
RDNA4_FP8 = Layout(32, 8, lambda lane, e: 8 * (lane // 16) + e, lambda lane, r: 8 * (lane // 16) + r)
RDNA4 = RDNA4_FP8._replace(k=lambda lane, e: 8 * (e // 4) + 4 * (lane // 16) + e % 4)

# For each chip: the builtin, the type of its elements, the type that it takes them in, and its layout.
INSTRUCTIONS = {
    "gfx942": [
        ("mfma_f32_16x16x16f16", "float16", "Halves", CDNA),
        ("mfma_f32_16x16x16bf16_1k", "bfloat16", "Shorts", CDNA),
        ("mfma_f32_16x16x32_fp8_fp8", "float8_e4m3fnuz", "long", CDNA_FP8),
        ("mfma_f32_16x16x32_bf8_bf8", "float8_e5m2fnuz", "long", CDNA_FP8),
    ],
    "gfx1100": [
        ("wmma_f32_16x16x16_f16_w32", "float16", "Halves", RDNA3),
        ("wmma_f32_16x16x16_bf16_w32", "bfloat16", "Shorts", RDNA3),
    ],
    "gfx1201": [
        ("wmma_f32_16x16x16_f16_w32_gfx12", "float16", "Halves", RDNA4),
        ("wmma_f32_16x16x16_bf16_w32_gfx12", "bfloat16", "Shorts", RDNA4),
        ("wmma_f32_16x16x16_fp8_fp8_w32_gfx12", "float8_e4m3fn", "Ints", RDNA4_FP8),
        ("wmma_f32_16x16x16_bf8_bf8_w32_gfx12", "float8_e5m2", "Ints", RDNA4_FP8),
    ],
}
KERNEL = """
extern "C" __global__ void {name}(void* sums, const void* a, const void* b) {{
  using namespace stand_in;
  Floats& mine = static_cast<Floats*>(sums)[threadIdx.x];
  mine = __builtin_amdgcn_{name}(static_cast<const {packed}*>(a)[threadIdx.x],
                                 static_cast<const {packed}*>(b)[threadIdx.x], mine{modifiers});
}}
"""


def source(arch):
    return "".join(
        KERNEL.format(name=name, packed=packed, modifiers=", 0, 0, 0" * name.startswith("mfma"))
        for name, _, packed, _ in INSTRUCTIONS[arch]
    )


@pytest.mark.parametrize("arch", INSTRUCTIONS)
def test_each_element_is_where_amd_says(arch):
    device = chip(arch)
    module, random = rt.compile(source(arch), device=device), np.random.default_rng(0)
    for name, dtype, _, layout in INSTRUCTIONS[arch]:
        lane = np.arange(layout.lanes)[:, None]
        k, row = layout.k(lane, np.arange(layout.elements)), layout.row(lane, np.arange(256 // layout.lanes))
        depth = k.max() + 1
        a, b, c = (random.integers(-7, 8, shape).astype(np.float32) for shape in ((16, depth), (depth, 16), (16, 16)))
        sums = rt.asarray(c[row, lane % 16], device=device)
        operands = (rt.asarray(each.astype(dtype), device=device) for each in (a[lane % 16, k], b[k, lane % 16]))
        module[name].launch(1, layout.lanes, sums, *operands)
        np.testing.assert_array_equal(sums.numpy(), (a @ b + c)[row, lane % 16], err_msg=name)
