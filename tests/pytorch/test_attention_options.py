"""attention's softcap, sinks, packed sequences and pages, against plain PyTorch in double precision."""

import itertools

import pytest
from tensors import assert_near, leaf, torch
from torch.utils.flop_counter import FlopCounterMode

import gpurt.torch as ops

TOTALS = [0, 9, 9, 21, 22], [0, 14, 17, 24, 24]


def leaves(device, dtype=torch.float32, more=0):
    shapes = (1, 4, 24 + more, 16), (1, 2, 26 + more, 16), (1, 2, 26 + more, 16), (4,)
    return [leaf(device, *shape, dtype=dtype) for shape in shapes]


def attend(q, k, v, sinks, totals=TOTALS):
    return ops.attention(q, k, v, softcap=2.0, sinks=sinks, cu_seqlens=totals, return_stats=True)


def reference(q, k, v, sinks):
    k, v = (each.repeat_interleave(2, 1) for each in (k, v))
    seen = torch.zeros(q.shape[2], k.shape[2], dtype=torch.bool)
    for rows, columns in zip(*map(itertools.pairwise, TOTALS), strict=True):
        seen[slice(*rows), slice(*columns)] = True
    scores = (2 * torch.tanh(q @ k.mT / 4 / 2)).masked_fill(~seen, -torch.inf)
    scores = torch.cat([scores, sinks[:, None, None].expand(*q.shape[:3], 1)], 3)
    return scores.softmax(3)[..., :-1] @ v, scores.logsumexp(3)


def both_passes(function, inputs, uses=(0, 1)):
    """Only the rows that are in a sequence count. Those past them get NaN as their gradient."""
    results = [function(*inputs)[each] for each in uses]
    slopes = [torch.linspace(-1, 2, each.numel()).cos().reshape(each.shape).to(each) for each in results]
    for each in slopes:
        each[:, :, TOTALS[0][-1] :] = 0 if function is reference else torch.nan
    gradients = torch.autograd.grad(results, inputs, slopes, materialize_grads=True)
    return *(each.detach()[:, :, : TOTALS[0][-1]] for each in results), *gradients


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2), (torch.float16, 4e-3)])
@pytest.mark.parametrize("uses", [(0,), (1,), (0, 1)], ids=["result", "stats", "both"])
def test_results_and_gradients(torch_device, dtype, tolerance, uses):
    inputs = leaves(torch_device, dtype)
    expected = both_passes(reference, [each.detach().cpu().double().requires_grad_() for each in inputs], uses)
    for got, wanted in zip(both_passes(attend, inputs, uses), expected, strict=True):
        assert_near(got.cpu(), wanted, tolerance)


def test_sinks_alone_may_need_a_gradient_and_keep_their_type_under_autocast(torch_device):
    *operands, sinks = leaves(torch_device)
    expected = torch.autograd.grad(ops.attention(*operands, sinks=sinks).square().sum(), sinks)[0]
    with torch.autocast(torch.device(torch_device).type, torch.bfloat16):
        ops.attention(*(each.detach() for each in operands), sinks=sinks).float().square().sum().backward()
    assert sinks.grad.dtype is torch.float32
    assert_near(sinks.grad, expected, 3e-2)


@pytest.mark.parametrize("where", ["host", "device"])
def test_it_compiles_whole_and_once_for_every_size(torch_device, where):
    totals = TOTALS if where == "host" else [torch.tensor(each, device=torch_device) for each in TOTALS]

    def function(*inputs):
        return attend(*inputs, totals)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for more in (5, 9):
        inputs = leaves(torch_device, more=more)
        with torch._dynamo.config.patch(error_on_recompile=True):
            for pair in zip(both_passes(compiled, inputs), both_passes(function, inputs), strict=True):
                assert_near(*pair, 1e-4)


def test_a_call_without_gradients_takes_every_option(torch_device):
    inputs = leaves(torch_device)
    q, k, v, sinks = (each.detach() for each in inputs)
    totals = [torch.tensor(each, device=torch_device) for each in TOTALS]
    assert_near(ops.attention(q, k, v, softcap=2.0, sinks=sinks, cu_seqlens=totals), attend(*inputs)[0].detach(), 1e-5)


def paged(device):
    """q, the pages of k and of v, and their table."""
    q, k, v = (leaf(device, *shape).detach() for shape in ((2, 4, 3, 16), (7, 2, 16, 16), (7, 2, 16, 16)))
    return q, k, v, torch.tensor([[5, 0, 3], [2, 6, 1]], device=device)


@pytest.mark.parametrize("way", ["direct", "lengths on the host", "compiled"])
def test_pages(torch_device, way):
    (q, k, v, table), lengths = paged(torch_device), [41, 20]
    gathered = (each[table].transpose(1, 2).flatten(2, 3) for each in (k, v))
    expected = ops.attention(q, *gathered, lengths=(None, lengths), causal="bottom_right")
    given = lengths if way == "lengths on the host" else torch.tensor(lengths, device=torch_device)
    function = torch.compile(ops.attention, fullgraph=True, backend="aot_eager") if way == "compiled" else ops.attention
    assert_near(function(q, k, v, page_table=table, lengths=(None, given), causal="bottom_right"), expected, 1e-5)


def test_pages_have_no_gradient():
    q, k, v, table = paged("cpu")
    with pytest.raises(ValueError, match="page_table has no gradients"):
        ops.attention(q.requires_grad_(), k, v, page_table=table)
    with torch.no_grad():
        assert ops.attention(q, k, v, page_table=table, return_stats=True)[0].shape == q.shape


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cu_seqlens": ([0, 9, 5], [0, 1, 2])}, ValueError, "fall from 9 to 5"),
        ({"cu_seqlens": ([0, 9], [0, 27])}, ValueError, "at most 26"),
        ({"cu_seqlens": ([0, 9], None)}, TypeError, "must be a pair"),
        ({"cu_seqlens": [0, 9]}, TypeError, "must be a pair"),
        ({"cu_seqlens": ([0, 9.5], [0, 9])}, TypeError, "must be integers"),
        ({"sinks": [0.0] * 4}, TypeError, "pass a torch.Tensor"),
        ({"page_table": [[0]]}, TypeError, "pass a torch.Tensor"),
        ({"softcap": 0.0}, ValueError, "None for no cap"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        ops.attention(*leaves("cpu")[:3], **options)


@pytest.mark.parametrize("later", [0, 1, 2, 4], ids=["as released", "softcap", "sinks", "packed"])
def test_the_registered_op_with_any_of_its_later_arguments(later):
    *operands, sinks = leaves("cpu")
    others = (2.0, sinks, *map(torch.tensor, TOTALS))[:later]
    arguments = *operands, *[None] * 8, 0.0, None, *others
    assert set(torch.library.opcheck(torch.ops.gpurt.attention.default, arguments).values()) == {"SUCCESS"}


def counted(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def test_flops_count_each_packed_sequence_and_every_page_in_the_table():
    inputs, scores = leaves("cpu"), 4 * (9 * 14 + 12 * 7)
    assert counted(lambda: attend(*inputs)) == 2 * scores * 32
    assert counted(lambda: attend(*inputs)[0].sum().backward()) == 2 * scores * (32 + 80)
    assert counted(lambda: attend(*(each.to("meta") for each in inputs))) == 2 * (4 * 24 * 26 // 4) * 32
    q, k, v, table = paged("cpu")
    assert counted(lambda: ops.attention(q, k, v, page_table=table)) == 2 * (2 * 4 * 3 * 48) * 32
