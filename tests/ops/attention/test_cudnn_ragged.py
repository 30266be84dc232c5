"""cuDNN's ragged graphs. Without a Hopper GPU, NumPy stands in for the library, and the staging runs on the CPU."""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from attention_support import assert_matches, operands, reference, visible
from support import BF16, poisoned

import gpurt as rt
from gpurt.dispatch import calls
from gpurt.ops.attention import cudnn, cudnn_faults, cudnn_graphs, cudnn_ragged, cudnn_shapes
from gpurt.ops.attention.cudnn_graphs import OFFSETS
from gpurt.ops.attention.problem import describe
from gpurt.runtime.core import memory

HOPPERS = [str(each) for each in rt.devices() if each.info.arch == "sm_90a"][:1]
EXACT_SHAPES = cudnn_shapes._EXACT_SHAPES
LAYOUTS = {"contiguous": "hhhhhhhh", "transposed": "tttttttt", "mixed": "thtthhth"}  # q, k, v, dout, out, dq, dk, dv


class StandIn:
    """A ragged plan. It finds its arrays as cuDNN 9.19 does, and writes no row outside the sequences."""

    workspace_bytes = 0

    def __init__(self, library, layouts):
        self.layouts, self.forms = layouts, dict(layouts.forms)
        self.names = ("scale", *self.forms)

    def run(self, library, addresses, workspace):
        self.addresses = dict(zip(self.names, addresses, strict=True))
        scale = ctypes.c_float.from_address(self.addresses["scale"]).value
        for entry, lengths in enumerate(zip(self.table("q_lengths"), self.table("kv_lengths"), strict=True)):
            assert all(lengths) or not any(lengths)
            if all(lengths):
                self.attend(entry, *map(int, lengths), scale)

    def attend(self, entry, queries, keys, scale):
        def rows(name, group=1):
            form, count = self.forms[name], keys if name[:2] in ("k", "v", "dk", "dv") else queries
            assert count <= form.shape[2]
            is_ragged = OFFSETS[name] in self.forms
            start = int(self.table(OFFSETS[name])[entry]) * group if is_ragged else entry * form.strides[0]
            return self.array(name, start, (form.shape[1], count, form.shape[3]), form.strides[1:])

        layouts, group = self.layouts, self.forms["q"].shape[1] // self.forms["k"].shape[1]
        window, corner = (layouts.left, layouts.right), layouts.from_end and "bottom_right"
        q, k, v = rows("q").astype("f8"), *(rows(name).astype("f8").repeat(group, 0) for name in "kv")
        scores = np.where(visible((1, 1, queries, keys), corner, window)[0], scale * q @ k.mT, -np.inf)
        if "dout" not in self.forms:
            rows("stats")[...] = stats = np.logaddexp.reduce(scores, 2, keepdims=True)
            with np.errstate(invalid="ignore"):
                rows("output")[...] = np.exp(scores - stats) @ v
            return
        dout, weights = rows("dout").astype("f8"), np.exp(scores - rows("stats"))
        rows("delta")[...] = (dout * rows("output").astype("f8")).sum(2, keepdims=True)
        slopes = weights * (dout @ v.mT - rows("delta")) * scale
        rows("dq_sums")[...] = slopes @ k
        rows("dq")[...] = rows("dq_sums")
        for name, each in (("dk", slopes.mT @ q), ("dv", weights.mT @ dout)):
            if group > 1:
                rows(f"{name}_heads", group)[...] = each
                each = rows(f"{name}_heads", group).astype("f8").reshape(-1, group, *each.shape[1:]).sum(1)
            rows(name)[...] = each

    def table(self, name):
        return self.array(name, 0, self.forms[name].shape[:1], (1,))

    def array(self, name, start, shape, steps):
        dtype = self.forms[name].dtype
        address, strides = self.addresses[name] + start * dtype.itemsize, tuple(each * dtype.itemsize for each in steps)
        assert address % 16 == 0 or name in ("stats", "delta")
        interface = {"data": (address, False), "shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__={**interface, "version": 3})).view(dtype.numpy)


@pytest.fixture(params=HOPPERS or ["cpu"])
def device(request, monkeypatch):
    """No shape on it gets an exact plan for coming first."""
    monkeypatch.setattr(cudnn_shapes, "_EXACT_SHAPES", 0)
    monkeypatch.setattr(cudnn_shapes, "_first_shapes", {})
    monkeypatch.setattr(cudnn, "_result_orders", {})
    calls.forget_scripts()
    cudnn._missing_engine.cache_clear()
    if request.param == "cpu":
        library = SimpleNamespace(release=(9, 19, 0))
        monkeypatch.setattr(cudnn, "handles", SimpleNamespace(for_planning=lambda *_: library, of=lambda *_: library))
        monkeypatch.setattr(cudnn, "_known_limit", lambda *_: None)
        monkeypatch.setattr(cudnn_faults, "_major", lambda arch: 9)
        monkeypatch.setattr(cudnn_graphs, "build", StandIn)
    yield rt.device(request.param)
    calls.forget_scripts()
    cudnn._missing_engine.cache_clear()
    if request.param == "cpu":
        cudnn.build.cache_clear()


@pytest.fixture
def plans(device, monkeypatch):
    """The layouts that calls plan for and run, with the first shapes exact again. cuDNN's own step does nothing."""
    log = SimpleNamespace(built=set(), ran=[])

    def build(device, layouts):
        log.built.add(layouts)
        plan = StandIn(None, layouts)
        plan.run = lambda *_: log.ran.append(layouts)
        return plan, memory.keeper(device, plan)

    monkeypatch.setattr(cudnn_shapes, "_EXACT_SHAPES", EXACT_SHAPES)
    monkeypatch.setattr(cudnn, "build", build)
    build.cache_clear = lambda: None
    return log


def backward(device, length, order=(0, 1, 2, 3), has_out=False, batch=1, **options):
    q, k, dq, dk, dv = (
        rt.empty(np.take((batch, heads, length, 16), order), BF16, device).transpose(*order)
        for heads in (2, 1, 2, 1, 1)
    )
    stats = rt.empty(q.shape[:3], np.float32, device)
    rt.attention_backward(q, q, k, k, q, stats, **options, out=(dq, dk, dv) if has_out else None, impl="cudnn")


def is_dense(layouts):
    return "q_offsets" not in dict(layouts.forms)


def laid_out(values, letter, device):
    if letter == "h":
        return rt.asarray(values, device=device)
    return rt.asarray(values.swapaxes(1, 2).copy(), device=device).transpose(0, 2, 1, 3)


def run(device, values, letters, **options):
    """The five results, each of which starts as NaN."""
    blanks = [np.full_like(values[index], np.nan) for index in (3, 0, 1, 2)]
    q, k, v, dout, out, *gradients = (laid_out(*each, device) for each in zip([*values, *blanks], letters, strict=True))
    stats = poisoned(q.shape[:3], np.float32, device)
    rt.attention(q, k, v, **options, return_stats=True, out=(out, stats), impl="cudnn")
    rt.attention_backward(dout, q, k, v, out, stats, **options, out=gradients, impl="cudnn")
    return out, stats, *gradients


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_lengths_of_the_operands_and_within_them(device, layout, kv_heads):
    values = operands(3, 4, kv_heads, queries=45, keys=77, head=64)
    with rt.redzones():
        assert_matches(run(device, values, LAYOUTS[layout], causal=True), *reference(*values, causal=True))
        lengths = [45, 9, 30], [20, 0, 77]
        expected = reference(*values, causal="bottom_right", lengths=lengths)
        for array, side in zip(values, (0, 1, 1, 0), strict=True):
            for sample, length in enumerate(lengths[side]):
                array[sample, :, length:] = np.nan
        assert_matches(run(device, values, LAYOUTS[layout], causal="bottom_right", lengths=lengths), *expected)


@pytest.mark.parametrize("options", [{"causal": True}, {"causal": "bottom_right", "window": (9, 0)}], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed_sequences(device, layout, options):
    values, totals = operands(1, 4, 2, 150, 170, 64), ([0, 1, 1, 40, 50, 140], [0, 1, 8, 30, 30, 165])
    blanks = reference(*values, lengths=([0], [0]))[0]
    expected, sizes = [each.copy() for each in blanks], [np.zeros(each.shape) for each in blanks]
    for rows in zip(*([slice(*ends) for ends in itertools.pairwise(side)] for side in totals), strict=True):
        parts = [each[:, :, rows[side]] for each, side in zip(values, (0, 1, 1, 0), strict=True)]
        for wholes, found in zip((expected, sizes), reference(*parts, **options), strict=True):
            for whole, part, side in zip(wholes, found, (0, 0, 0, 1, 1), strict=True):
                whole[:, :, rows[side]] = part
    for array, side in zip(values, (0, 1, 1, 0), strict=True):
        array[:, :, totals[side][-1] :] = np.nan
    there = [rt.asarray(np.array(each, np.int32), device=device) for each in totals]
    with rt.redzones():
        assert_matches(run(device, values, LAYOUTS[layout], cu_seqlens=there, **options), expected, sizes)


@pytest.mark.parametrize("totals", [[-5, 2**40, 7, 60, -(2**62), 30], [0] * 6, [2**31] * 6], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_wild_totals_stay_in_bounds(device, layout, totals):
    there = rt.asarray(np.array(totals), device=device)
    with rt.redzones():
        out, _, *gradients = run(device, operands(1, 4, 2, head=64), LAYOUTS[layout], cu_seqlens=(there, there))
    assert len(set(totals)) > 1 or not any(each.numpy().any() for each in (out, *gradients))


def test_operands_that_it_must_copy(device):
    """q is a slice of a fused projection, dout is broadcast, and dk has gaps."""
    q, k, v, dout = values = operands(head=64)
    dout[...] = dout[:1]
    fused = laid_out(np.concatenate([q, k, v], 1), "t", device)
    inputs, wide = (fused[:, :4], fused[:, 4:6], fused[:, 6:]), poisoned((2, 2, 70, 128), BF16, device)
    spread = rt.Array(rt.asarray(dout[:1].copy(), device=device).internal.broadcast(dout.shape))
    forward = rt.attention(*inputs, return_stats=True, impl="cudnn")
    out = poisoned(q.shape, BF16, device), wide[..., :64], poisoned(v.shape, BF16, device)
    assert_matches(
        (*forward, *rt.attention_backward(spread, *inputs, *forward, out=out, impl="cudnn")), *reference(*values)
    )


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_lengths_share_a_plan_and_a_script(device, layout, traces):
    built, scripts = [], []
    for length in (19, 100, 129, 255):
        values = operands(2, 6, 3, length, length, 64)
        assert_matches(run(device, values, LAYOUTS[layout], causal=True), *reference(*values, causal=True))
        built.append(cudnn.build.cache_info().misses)
        scripts.append(len(traces))
    assert built[0] == built[-1]
    assert scripts[0] == scripts[-1]


@pytest.mark.parametrize("layout", ["contiguous", "mixed"])
def test_many_short_sequences_are_transposed(device, layout, monkeypatch):
    monkeypatch.setattr(cudnn_ragged, "_MANY_FOLDED", 16)
    test_packed_sequences(device, layout, {"causal": True})
    test_lengths_of_the_operands_and_within_them(device, layout, 2)
    for length, is_copied in ((256, True), (257, False)):
        q, stats = rt.empty((4, 4, length, 64), BF16, device), rt.empty((4, 4, length), np.float32, device)
        plan = rt.plan(rt.attention_backward, q, q, q, q, q, stats, impl="cudnn")
        assert ("copied to suit it" in plan.explain()) == is_copied


@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["contiguous", "transposed"])
@pytest.mark.full
def test_two_hundred_lengths_need_a_dozen_plans(device, plans, order, has_out):
    for length in (*range(21, 4096, 21), 32, 64, 128, 256, 512, 1024, 2048, 4096):
        backward(device, length, order, has_out, causal=True)
    device.synchronize()
    assert len(set(plans.ran)) == 11
    assert len(plans.built) <= 11 + (order[1] == 2 and not has_out)


def test_the_first_four_shapes_of_a_layer_stay_exact(device, plans):
    exact = {512: True, 40: True, 50: True, 60: True, 300: True, 70: False, 80: False, 301: False, 1024: True}
    for forgets in (False, False, True):
        if forgets:
            calls.forget_scripts()
        for length in reversed(exact) if plans.ran else exact:
            backward(device, length)
            device.synchronize()
            assert is_dense(plans.ran[-1]) == exact[length], length
    backward(device, 40, batch=2)
    backward(device, 70, causal=True)
    device.synchronize()
    assert list(map(is_dense, plans.ran[-2:])) == [False, True]


def test_threads_agree_on_the_exact_shapes_and_few_layers_are_kept(monkeypatch):
    monkeypatch.setattr(cudnn_shapes, "_first_shapes", {})
    monkeypatch.setattr(cudnn_shapes, "_KEPT_LAYERS", 3)
    problems = [describe(*operands(queries=20 + n)[:3], window=(w, 0))[0] for w in range(5) for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(cudnn_shapes.is_exact, problems * 4))
    assert answers == answers[: len(problems)] * 4
    assert sum(answers[: len(problems)]) == 3 * 4
    assert len(cudnn_shapes._first_shapes) == 3


def test_ragged_plans_are_powers_of_four():
    lengths = 1, 256, 257, 1024, 1025, 4096, 4097
    assert list(map(cudnn_shapes.planned_length, lengths)) == [256, 256, 1024, 1024, 4096, 4096, 16384]


@pytest.mark.parametrize(
    ("arch", "release", "sizes", "options", "condition"),
    [
        ("sm_90a", (9, 18, 1), {}, {}, None),
        ("sm_80", (9, 19, 0), {}, {}, "on Hopper"),
        ("sm_90a", (9, 18, 0), {}, {}, "from cuDNN 9.18.1"),
        ("sm_90a", (9, 19, 0), {"head": 40}, {}, "with head sizes that are multiples of 16"),
        ("sm_90a", (9, 19, 0), {}, {"dropout": 0.5, "seed": 0}, "without a mask or dropout"),
    ],
)
def test_where_a_graph_may_be_ragged(arch, release, sizes, options, condition):
    assert cudnn_faults.ragged_refusal(describe(*operands(**sizes)[:3], **options)[0], release, arch) == condition
