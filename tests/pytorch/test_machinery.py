"""The ops within PyTorch's machinery: opcheck, compile, autocast, streams, graphs and its allocator."""

import re
from pathlib import Path

import pytest
from tensors import assert_near, leaf, names, recorded_ops, torch

import gpurt as rt
import gpurt.torch as ops
from gpurt.runtime.core import allocation
from gpurt.runtime.core.current import enclosing
from gpurt.torch.ops.relayout import relayout

BF16 = torch.bfloat16


def ids(x):
    return torch.arange(2 * x.shape[0], device=x.device).view(-1, 2) % 3


# Each is a function and its operands' shapes. The first extent of the first operand is free.
CASES = {
    "ragged_dot": (lambda x, w, b: ops.ragged_dot(x, w, ids(x)[0] + 5, bias=b), [(24, 16), (2, 16, 8), (2, 8)]),
    "matmul": (lambda x, w, b: ops.matmul(x, w, bias=b, activation="gelu"), [(24, 16), (16, 8), (8,)]),
    "moe": (lambda x, up, down: ops.moe(x, up, down, ids(x), x[:, :2]), [(24, 16), (3, 16, 16), (3, 8, 16)]),
    "moe_kept": (
        lambda x, up, down: ops.moe(x, up, down, ids(x), x[:, :2], activation=("swiglu", 0.5), recompute=False),
        [(24, 16), (3, 16, 16), (3, 8, 16)],
    ),
    "attention": (lambda q, k: ops.attention(q, k[:1].expand_as(q), q, causal=True), [(2, 2, 24, 16), (2, 2, 24, 16)]),
    "top_k": (lambda x: ops.top_k(x, 3)[0], [(5, 20)]),
    "conv3d": (lambda x, w, b: ops.conv3d(x, w, b, padding=1), [(2, 8, 4, 4, 4), (8, 8, 3, 3, 3), (8,)]),
    "conv_transpose3d": (lambda x, w: ops.conv_transpose3d(x, w, stride=2), [(2, 8, 3, 3, 3), (8, 8, 2, 2, 2)]),
    "group_norm": (lambda x, w: ops.group_norm(x, 2, w) + ops.group_norm(x.detach(), 4), [(2, 8, 6), (8,)]),
    "rms_norm": (lambda x, w: ops.rms_norm(x, w, activation="silu") + ops.rms_norm(x.detach()), [(24, 16), (16,)]),
    "relayout": (lambda x: relayout(x, True), [(2, 8, 3, 3, 3)]),
}
every_op = pytest.mark.parametrize("name", CASES)


def operands(name, device, dtype=BF16, more=0):
    (first, *rest), *others = CASES[name][1]
    return [leaf(device, *shape, dtype=dtype, scale=0.5) for shape in ((first + more, *rest), *others)]


def both_passes(function, leaves):
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, y.detach())


def assert_same(got, expected):
    for pair in zip(got, expected, strict=True):
        assert_near(*pair, 1e-2)


def test_the_cases_reach_every_registered_op():
    with recorded_ops() as calls:
        for name, (function, _) in CASES.items():
            both_passes(function, operands(name, "cpu"))
        ops.conv3d(*(each.detach() for each in operands("conv3d", "cpu")), activation="relu")  # It has no derivative.
        ops.quantize(torch.ones(2, 32), "mxfp4")  # Nor has this.
    everything = torch._C._dispatch_get_all_op_names()
    assert names(calls) == {name.removeprefix("gpurt::") for name in everything if name.startswith("gpurt::")}


def test_the_schemas_are_those_of_the_release():
    """Exported programs and callers of ``torch.ops.gpurt`` depend on them. Arguments with defaults may follow."""
    released = Path(__file__).with_name("released_schemas.txt").read_text().splitlines()
    assert len(released) == 12
    for schema in released:
        current = str(getattr(torch.ops.gpurt, schema.removeprefix("gpurt::").split("(")[0]).default._schema)
        arguments, results = map(re.escape, schema.split(") -> "))
        assert re.fullmatch(rf"{arguments}(, \S+ \w+=\w+)*\) -> {results}", current), current


@every_op
def test_opcheck(torch_device, name):
    with recorded_ops() as calls:
        both_passes(CASES[name][0], operands(name, torch_device, torch.float32))
    for op, (arguments, *_) in calls.items():
        has_derivative = not any(each in op._opname for each in ("moe_back", "attention_back", "norm_back"))

        def fresh(each, has_derivative=has_derivative):
            is_tensor = isinstance(each, torch.Tensor)
            return each.detach().requires_grad_(has_derivative and each.is_floating_point()) if is_tensor else each

        assert set(torch.library.opcheck(op, tuple(map(fresh, arguments))).values()) == {"SUCCESS"}


@every_op
def test_it_compiles_whole_and_once_for_every_size(torch_device, name):
    function = CASES[name][0]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for more in (5, 9):
        leaves = operands(name, torch_device, more=more)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same(both_passes(compiled, leaves), both_passes(function, leaves))


@pytest.mark.full
def test_inductor_takes_them_all(torch_device):
    every = {name: operands(name, torch_device, torch.float32) for name in CASES}

    def together(*leaves):
        return torch.cat([function(*(x + 1 for x in every[name])).flatten() for name, (function, _) in CASES.items()])

    leaves = [each for some in every.values() for each in some]
    assert_same(both_passes(torch.compile(together, fullgraph=True), leaves), both_passes(together, leaves))


@every_op
def test_the_shortcut_and_its_scripts_give_what_the_dispatcher_does(torch_device, name):
    for _ in range(4):
        function, leaves = CASES[name][0], operands(name, torch_device)
        got = both_passes(function, leaves)
    with recorded_ops() as calls, rt.redzones(), torch.autograd.set_multithreading_enabled(False):
        assert_same(got, both_passes(function, leaves))
    assert calls


@every_op
@pytest.mark.parametrize("casts", [False, True], ids=["plain", "autocast"])
def test_a_call_without_gradients_gives_the_same_and_a_mode_still_sees_it(torch_device, name, casts):
    function = torch.autocast(torch_device.type, BF16, casts)(CASES[name][0])
    for more in (0, 3):
        expected = function(*(leaves := operands(name, torch_device, torch.float32, more)))
        with torch.no_grad():
            got = function(*leaves)
            with recorded_ops() as calls:
                function(*leaves)
        assert calls
        assert (got.dtype, got.stride()) == (expected.dtype, expected.stride())
        assert_near(got, expected, 1e-2 if casts else 1e-5)


def test_attention_without_gradients_takes_every_option_and_makes_no_stats(torch_device, monkeypatch):
    q, k, v = (leaf(torch_device, 2, rows, 2, 16).transpose(1, 2) for rows in (3, 9, 9))
    options = {"causal": "bottom_right", "scale": 0.3, "window": [4, None], "mask": torch.randn_like(q[..., :9])}
    options["lengths"] = None, torch.tensor([9, 6], device=torch_device)
    expected, attention, asked = ops.attention(q, k, v, **options), rt.attention, []
    monkeypatch.setattr(rt, "attention", lambda *given, **named: asked.append(named) or attention(*given, **named))
    got = ops.attention(q.detach(), k.detach(), v.detach(), **options)
    assert_near(got, expected, 1e-5)
    assert got.stride() == expected.stride()
    assert [each.get("return_stats", False) for each in asked] == [False]


def test_an_entered_gpurt_stream_is_ignored_and_stays_entered(torch_device, device, monkeypatch):
    top_k, seen = rt.top_k, []
    monkeypatch.setattr(rt, "top_k", lambda *given, **named: seen.append(enclosing(device)) or top_k(*given, **named))
    with device.stream() as stream:
        assert ops.top_k(torch.arange(5.0, device=torch_device), 1)[0].item() == 4
        assert (seen, enclosing(device)) == ([None], stream.internal)


def test_a_tangent_is_refused_and_not_dropped():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ops.top_k(torch.autograd.forward_ad.make_dual(torch.ones(3), torch.ones(3)), 1)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda a: ops.matmul(a, a), (torch.eye(2),), (torch.eye(2),))


@every_op
def test_meta_tensors_get_shapes(name):
    real, meta = (both_passes(CASES[name][0], operands(name, device)) for device in ("cpu", "meta"))
    assert [(each.shape, each.dtype) for each in meta] == [(each.shape, each.dtype) for each in real]


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"top_k", "group_norm", "rms_norm", "relayout"}))
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_autocast(torch_device, name, dtype):
    function, leaves = CASES[name][0], operands(name, torch_device, torch.float32)
    got = both_passes(torch.autocast(torch_device.type, dtype)(function), leaves)
    assert [each.dtype for each in got] == [dtype, *[torch.float32] * len(leaves)]
    for pair in zip(got, both_passes(function, leaves), strict=True):
        assert_near(*pair, 3e-2)


@every_op
def test_a_cuda_graph_of_both_passes(torch_gpu, name):
    function, stream, graph = CASES[name][0], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        leaves = operands(name, torch_gpu)
        for _ in range(3):
            both_passes(function, leaves)
        with torch.cuda.graph(graph, stream=stream):
            results = both_passes(function, leaves)
        for each in leaves:
            each.detach().normal_(std=0.5)
        graph.replay()
        assert_same(results, both_passes(function, leaves))


@every_op
def test_it_runs_on_the_current_stream_in_pytorch_s_memory(torch_gpu, name, monkeypatch):
    function, leaves, own = CASES[name][0], operands(name, torch_gpu), []
    expected, allocate = both_passes(function, leaves), allocation.allocate
    monkeypatch.setattr(
        allocation, "allocate", lambda *given, **named: own.append(given[1]) or allocate(*given, **named)
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = [torch.full_like(each, torch.nan) for each in leaves]
        torch.cuda._sleep(50_000_000)
        late = [target.copy_(each.detach()).requires_grad_() for target, each in zip(late, leaves, strict=True)]
        assert_same(both_passes(function, late), expected)
    assert sum(own) <= 64  # a stream's counters
