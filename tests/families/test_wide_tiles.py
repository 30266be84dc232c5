"""The portable family's tiles of 256 columns, which only large products take by default."""

import dataclasses

import numpy as np
import pytest
from matmul_support import assert_close, sum_error
from ragged import assert_matches, gradient_reference, reference
from support import BF16, normal, poisoned

import gpurt as rt
from gpurt import backends, dtypes
from gpurt.dispatch import registry
from gpurt.families import portable

SIZES = [150, 0, 3, 270]


@pytest.mark.parametrize(
    ("arch", "options", "expected"),
    [
        ("sm_90a", {}, (256, 64, 64)),
        ("sm_80", {}, (256, 64, 64)),
        ("sm_89", {}, (128, 32, 64)),
        ("sm_75", {}, (128, 32, 64)),
        ("gfx942", {}, (128, 64, 64)),
        ("sm_90a", {"chunked": False}, (128, 64, 64)),
        ("sm_90a", {"scaled": True}, (128, 32, 64)),
        ("sm_90a", {"few_rows": True}, (128, 32, 32)),
    ],
)
def test_they_come_first_only_with_the_prefetching_loop_and_enough_shared_memory(arch, options, expected):
    options = {"tf32": False, "few_rows": False, "chunked": True, "wide": True} | options
    first = portable.candidates(backends.for_arch(arch)[1], dtypes.BFLOAT16, **options)[0]
    assert (first.columns, first.warp_rows, first.warp_columns) == expected


@pytest.mark.parametrize(
    ("rows", "columns", "expected"), [(16384, 4096, True), (1024, 4096, False), (10**6, 384, False), (10**6, 250, True)]
)
def test_a_result_must_fill_them_and_the_device(rows, columns, expected):
    info = dataclasses.replace(rt.device("cpu").info, multiprocessors=108)
    assert portable.fills_wide_tiles(info, rows, columns) == expected


@pytest.mark.parametrize("op", ["matmul", "ragged_dot"])
@pytest.mark.parametrize("wide", [False, True])
def test_both_widths_are_precompiled(op, wide):
    target = backends.for_arch("sm_80")[1]
    tiling = portable.candidates(target, dtypes.BFLOAT16, False, False, True, wide=wide)[0].define()
    variants = registry.named(op).implementations["portable"].default_variants(target)
    assert any(("GPURT_TILING", tiling) in each.defines for each in variants)


@pytest.fixture
def run_wide(gpu, monkeypatch):
    """A function that runs an op on wide tiles, into a poisoned result."""
    if portable.candidates(gpu.info, dtypes.BFLOAT16, False, False, True, wide=True)[0].columns != 256:
        pytest.skip("needs a GPU with mma.sync and 144 KiB of shared memory")
    monkeypatch.setattr(portable, "fills_wide_tiles", lambda *_: True)

    def run(op, shape, *values):
        operands = [rt.asarray(each, device=gpu) for each in values]
        assert "128 x 256" in rt.plan(op, *operands, impl="portable").explain()
        return op(*operands, out=poisoned(shape, BF16, gpu), impl="portable")

    return run


@pytest.mark.parametrize("k", [8, 72, 139, 520])
@pytest.mark.parametrize("k_major", [True, False])
def test_ragged_dot(run_wide, k, k_major):
    lhs, rhs = normal((430, k), BF16), normal((4, 328, 520), BF16, 1)[..., :k].mT
    rhs = rhs if k_major and k % 8 == 0 else np.ascontiguousarray(rhs)
    got = run_wide(rt.ragged_dot, (430, 328), lhs, rhs, np.array(SIZES))
    assert_matches(got.numpy(), reference(lhs, rhs, SIZES), k)


def test_the_weight_gradient(run_wide):
    lhs, rhs = normal((430, 152), BF16).T, normal((430, 328), BF16, 1)
    got = run_wide(rt.ragged_dot, (4, 152, 328), lhs, rhs, np.array(SIZES))
    assert_matches(got.numpy(), gradient_reference(lhs, rhs, SIZES), 270)


def test_matmul(run_wide):
    a, b = normal((2, 171, 200), BF16), normal((2, 200, 328), BF16, 1)
    assert_close(run_wide(rt.matmul, (2, 171, 328), a, b), a.astype("f8") @ b.astype("f8"), 1.2 * sum_error(200))
