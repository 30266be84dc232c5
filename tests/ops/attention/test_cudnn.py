"""What cuDNN's plans cost, and when it is passed over."""

import numpy as np
import pytest
from attention_support import check, operands
from support import BF16

import gpurt as rt
from gpurt.libraries.cudnn_graph import Graph


@pytest.fixture
def plans_built(monkeypatch):
    built, plan = [], Graph.plan
    monkeypatch.setattr(Graph, "plan", lambda self: built.append(self) or plan(self))
    return built


@pytest.mark.parametrize("cache", ["preallocated", "growing"])
def test_a_thousand_decoding_steps_build_few_plans(nvidia, plans_built, cache):
    prompt, keys = rt.zeros((2, 8, 100, 64), BF16, nvidia), rt.zeros((2, 2, 1100, 64), BF16, nvidia)
    rt.attention(prompt, keys[:, :, :100], keys[:, :, :100], causal=True)
    for length in range(101, 1101):
        k = keys if cache == "preallocated" else keys[:, :, :length].astype(BF16)
        out = rt.attention(prompt[:, :, :1], k, k, lengths=(None, [length] * 2) if k is keys else None)
    assert not out.numpy().any()
    assert len(plans_built) <= 10


def test_a_new_scale_or_seed_needs_no_new_plan_or_script(nvidia, plans_built, traces):
    q = rt.zeros((1, 3, 88, 64), BF16, nvidia)
    for seed in range(3):
        rt.attention(q, q, q, scale=seed + 1, dropout=0.1, seed=seed, return_stats=True, impl="cudnn")
    assert len(plans_built) == 2  # with dropout, it makes sure of the backward pass too
    assert len(traces) == 1


@pytest.mark.parametrize("impl", ["cudnn", "portable"])
def test_the_backward_pass_at_16k_needs_under_a_gigabyte(nvidia, impl):
    q, k = rt.empty((1, 32, 16384, 128), BF16, nvidia), rt.empty((1, 8, 16384, 128), BF16, nvidia)
    stats = rt.empty(q.shape[:3], np.float32, nvidia)
    assert rt.plan(rt.attention_backward, q, q, k, k, q, stats, causal=True, impl=impl).workspace_bytes < 10**9


def test_it_serves_each_kind_of_option(nvidia):
    q, k, v, _ = (rt.asarray(each, device=nvidia) for each in operands(keys=136))
    masks = ({"mask": rt.zeros((70, 136), dtype, nvidia)} for dtype in (bool, np.float16))
    for options in (
        {"causal": "bottom_right"},
        {"window": (9, 5)},
        {"lengths": ([3, 70], None)},
        {"dropout": 0.1, "seed": 1},
        *masks,
    ):
        assert rt.plan(rt.attention, q, k, v, **options, impl="cudnn").impl == "cudnn"


def test_portable_serves_what_it_refuses(nvidia):
    values = operands(head=20)
    assert (
        "multiples of 8" in rt.plan(rt.attention, *(rt.asarray(each, device=nvidia) for each in values[:3])).explain()
    )
    check((nvidia, None), values)


def test_it_refuses_the_options_that_its_graphs_leave_out(nvidia):
    q, k, v, dout = (rt.asarray(each, device=nvidia) for each in operands())
    sinks = rt.zeros((4,), np.float32, nvidia)
    for name, value in {"softcap": 30.0, "sinks": sinks, "page_table": [[0], [1]]}.items():
        with pytest.raises(rt.UnsupportedError, match=name):
            rt.attention(q, k, v, **{name: value}, impl="cudnn")
    stats = rt.zeros(q.shape[:3], np.float32, nvidia)
    assert rt.plan(rt.attention_backward, dout, q, k, v, dout, stats, sinks=sinks).impl == "cudnn"


def test_its_handle(nvidia):
    library = nvidia.cudnn()
    assert library.lib.cudnnGetVersion() // 10000 == int(library.version.split(".")[0])
    assert library.handle != nvidia.cudnn(nvidia.stream()).handle


def test_without_an_nvidia_gpu():
    with pytest.raises(rt.UnsupportedError, match="cudnn needs an NVIDIA GPU"):
        rt.attention(*operands()[:3], impl="cudnn")


def test_an_expanded_mask_takes_no_quadratic_scratch(nvidia):
    q, mask = rt.empty((2, 2, 32768, 64), BF16, nvidia), rt.empty((2, 1, 1, 32768), bool, nvidia)
    expanded = rt.Array(mask.internal.broadcast((2, 2, 32768, 32768)))
    assert rt.plan(rt.attention, q, q, q, mask=expanded).workspace_bytes < 1 << 26


def test_a_batch_past_its_grid(nvidia):
    check((nvidia, None), operands(batch=66000, heads=1, kv_heads=1, queries=17, keys=2, head=8))
