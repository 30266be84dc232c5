"""One of two gloo ranks, for test_sharding.py: ``python sharded_ranks.py RANK STORE``."""

import contextlib
import datetime
import functools
import sys

import torch
from tensors import assert_near
from torch import distributed
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import gpurt.torch
from gpurt.torch import matmul, ragged_dot

R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)
SIZES = [1, 0, 4, 2]  # of 8 rows, so that one group straddles the ranks and one row has none


def spread(tensor, placement=R):
    """Every rank has the same values, so nothing is sent."""
    return distribute_tensor(tensor, MESH, [placement], src_data_rank=None)


def check(ours, reference, *operands, gives=None):
    """Each operand is a shape and a placement. With ``gives``, the result is placed so, and nothing is sent for it."""
    values = [torch.randn(shape) for shape, _ in operands]
    leaves = [spread(value, each[1]).requires_grad_() for value, each in zip(values, operands, strict=True)]
    exact = [value.double().requires_grad_() for value in values]
    with torch.no_grad(), CommDebugMode() if gives else contextlib.nullcontext() as sent:
        inferred = ours(*leaves)
    assert gives is None or (inferred.placements, sent.get_total_counts()) == ((gives,), 0), (operands, inferred)
    got, expected = ours(*leaves).full_tensor(), reference(*exact)
    incoming = torch.randn(expected.shape)
    found = inferred.full_tensor(), got, *(each.full_tensor() for each in torch.autograd.grad(got, leaves, incoming))
    wanted = expected, expected, *torch.autograd.grad(expected, exact, incoming.double())
    for position, pair in enumerate(zip(found, wanted, strict=True)):
        assert_near(*pair, 2e-5, (operands, position))


def dense_products():
    for a, b, gives in [
        (((6, 4), R), ((4, 8), R), R),
        (((6, 4), R), ((4, 7), S1), S1),
        (((6, 5), S1), ((5, 8), S0), P),
        (((3, 4), S0), ((4, 8), R), S0),
        (((2, 6, 4), S0), ((4, 8), R), S0),
        (((3, 6, 4), S0), ((4, 8), R), S0),
        (((2, 6, 4), S1), ((4, 8), R), S1),
        (((2, 6, 4), S2), ((4, 8), S0), P),
        (((4, 6, 4), S0), ((4, 4, 8), S0), S0),
        (((1, 6, 4), R), ((3, 2, 4, 8), S1), S1),
        (((4,), S0), ((4, 8), S0), P),
        (((6, 4), S0), ((4,), R), S0),
        (((6, 4), S0), ((4, 8), S1), None),
    ]:
        check(matmul, torch.matmul, a, b, gives=gives)
    check(lambda x, w: matmul(x, w.mT), functional.linear, ((6, 4), R), ((8, 4), S0), gives=S1)


def epilogues():
    """The same operands come first without an epilogue, so that DTensor has cached a partial result for them."""
    a, b = ((6, 4), S1), ((4, 8), S0)
    check(functools.partial(matmul, alpha=2), lambda a, b: 2 * a @ b, a, b, gives=P)
    check(functools.partial(matmul, alpha=2, activation="relu"), lambda a, b: (2 * a @ b).relu(), a, b)
    check(lambda a, b, bias: matmul(a, b, bias=bias), lambda a, b, bias: a @ b + bias, a, b, ((8,), R))
    check(lambda a, b, c: matmul(a, b, c=c, beta=3), lambda a, b, c: a @ b + 3 * c, a, b, ((6, 8), R))
    for operands, gives in [
        ((((6, 4), R), ((4, 8), S1), ((8,), S0), ((6, 1), R)), S1),
        ((((6, 4), S0), ((4, 8), R), ((8,), R), ((6, 1), S0)), S0),
    ]:
        check(
            lambda a, b, bias, c: matmul(a, b, bias=bias, c=c, beta=1, activation="gelu"),
            lambda a, b, bias, c: functional.gelu(a @ b + bias + c, approximate="tanh"),
            *operands,
            gives=gives,
        )
    a, b = torch.randn(6, 4), torch.randn(4, 8)
    assert matmul(spread(a, S1), spread(b, S0), out_dtype=torch.float16).dtype is torch.float16
    data, scale = matmul(spread(a), spread(b, S1), out_dtype=torch.float8_e4m3fn)
    assert data.placements == scale.placements == (R,)
    assert_near(data.to_local().float() * scale.to_local(), a @ b, 0.05)


def by_groups(lhs, rhs, bias=None):
    parts = lhs[: sum(SIZES)].split(SIZES)
    rows = [part @ rhs[group] + (0 if bias is None else bias[group]) for group, part in enumerate(parts)]
    return functional.pad(torch.cat(rows), (0, 0, 0, len(lhs) - sum(SIZES)))


def weight_gradient(lhs, rhs):
    pairs = zip(lhs[:, : sum(SIZES)].split(SIZES, 1), rhs[: sum(SIZES)].split(SIZES), strict=True)
    return torch.stack([left @ right for left, right in pairs])


def ragged_products():
    for sizes in SIZES, spread(torch.tensor(SIZES)), spread(torch.tensor(SIZES), S0):

        def ours(lhs, rhs, bias=None, sizes=sizes):
            return ragged_dot(lhs, rhs, sizes, bias=bias)

        is_whole = sizes is SIZES or sizes.placements == (R,)
        for lhs, rhs, gives in (R, R, R), (R, S2, S1), (S1, S1, P), (R, S0, None), (S0, S0, None):
            check(ours, by_groups, ((8, 4), lhs), ((4, 4, 6), rhs), gives=gives if is_whole else None)
        check(ours, by_groups, ((8, 4), R), ((4, 4, 6), S2), ((4, 6), S1), gives=S1 if is_whole else None)
        check(ours, by_groups, ((8, 4), S1), ((4, 4, 6), S1), ((4, 6), R))
        for lhs, rhs, gives in (S0, R, S1), (R, S1, S2), (S1, S0, None):
            check(ours, weight_gradient, ((4, 8), lhs), ((8, 6), rhs), gives=gives if is_whole else None)


def quantized_weights():
    def check_frozen(dtype, block, n, k, placement, gives):
        data, scale = gpurt.torch.quantize(torch.randn(n, k), dtype, block=block)
        fits = placement != R and scale.ndim and scale.shape[placement.dim] > 1
        parts = spread(data, placement), spread(scale, placement if fits else R)
        if dtype == "mxfp4":
            whole, weights = (data, scale, dtype), (*parts, dtype)
        else:
            whole, weights = [(d.mT, s.mT if block else s, block and block[::-1]) for d, s in ((data, scale), parts)]
        values = matmul(torch.eye(k), whole).double()
        x = (6, k), R if placement == S0 else S1
        check(lambda x: matmul(x, weights), lambda x: x @ values, x, gives=gives)

    for placement, gives in (S0, S1), (S1, P):
        for block in None, (1, -1), (4, 4):
            check_frozen(torch.float8_e4m3fn, block, 8, 16, placement, gives)
        check_frozen("mxfp4", None, 64, 64, placement, gives)
    # In these the ranks would split a block. The fp8 weights start whole, because gloo cannot gather that type.
    check_frozen(torch.float8_e4m3fn, (4, 4), 12, 12, R, None)
    check_frozen("mxfp4", None, 8, 96, S1, None)


def other_ops():
    """The norm and moe have backward ops that return lists."""
    ids = torch.tensor([[0, 1], [1, 0], [0, 1], [1, 0]])

    def experts(x, up, down, weights):
        return sum(weights[:, [i]] * ((x[:, None] @ up[e]).relu() @ down[e])[:, 0] for i, e in enumerate(ids.T))

    check(gpurt.torch.attention, functional.scaled_dot_product_attention, *[((1, 2, 4, 8), S1)] * 3)
    check(gpurt.torch.conv3d, functional.conv3d, ((2, 2, 3, 3, 3), S0), ((4, 2, 2, 2, 2), R), ((4,), R))
    check(gpurt.torch.rms_norm, lambda x, w: functional.rms_norm(x, [8], w, 1e-6), ((4, 8), S1), ((8,), R))
    for recompute in True, False:
        layer = functools.partial(gpurt.torch.moe, activation="relu", recompute=recompute)
        operands = ((4, 8), R), ((2, 8, 6), S0), ((2, 6, 8), S0), ((4, 2), R)
        check(lambda x, up, down, weights, layer=layer: layer(x, up, down, spread(ids), weights), experts, *operands)


def other_tools():
    a, b = spread(torch.randn(6, 4)), spread(torch.randn(4, 8), S1)
    with torch.inference_mode():
        assert gpurt.torch.top_k(matmul(a, b), 2)[0].placements == (R,)
    counts = []
    for product in matmul, torch.matmul:
        with FlopCounterMode(display=False) as counter:
            assert isinstance(product(a, b), DTensor)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0

    compiled = torch.compile(lambda x, w: gpurt.torch.rms_norm(matmul(x, w)), fullgraph=True, backend="aot_eager")
    check(compiled, lambda x, w: functional.rms_norm(x @ w, [8], eps=1e-6), ((6, 4), S1), ((4, 8), S0))


if __name__ == "__main__":
    rank, store, timeout = int(sys.argv[1]), distributed.FileStore(sys.argv[2], 2), datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    MESH = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    for part in dense_products, epilogues, ragged_products, quantized_weights, other_ops, other_tools:
        part()
    distributed.destroy_process_group()
    print("all match")
