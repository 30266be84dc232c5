"""A mixture-of-experts layer whose experts are spread over the ranks of torch.distributed.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

checks it, forward and backward, against one process that holds every expert.
"""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import gpurt.torch


class AllToAll(torch.autograd.Function):
    """Sends ``sent[r]`` rows to each rank r, and receives ``received[r]``. Gradients go back the same way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        out = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None, None]:
        return AllToAll.apply(incoming, *ctx.way_back), None, None, None


def expert_parallel_moe(
    x: Tensor, w_up: Tensor, w_down: Tensor, expert_ids: Tensor, weights: Tensor, group: Any = None, **options: Any
) -> Tensor:
    """``gpurt.torch.moe`` on this rank's tokens, where rank r holds the r-th equal share of the experts.

    A token travels once to each rank that has any of its experts. There, ``moe`` skips its other choices.
    """
    local, ranks = len(w_up), torch.arange(dist.get_world_size(group), device=x.device)
    visits = (expert_ids // local == ranks[:, None, None]).any(2)  # [rank, token]
    counts = visits.sum(1)
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts, group=group)
    sent, received = torch.stack([counts, arriving]).tolist()  # the one wait for the device
    tokens = visits.nonzero_static(size=sum(sent))[:, 1]

    rows, ids, shares = (AllToAll.apply(each[tokens], sent, received, group) for each in (x, expert_ids, weights))
    results = gpurt.torch.moe(rows, w_up, w_down, ids - dist.get_rank(group) * local, shares, **options)
    returned = AllToAll.apply(results, received, sent, group)
    return x.new_zeros(x.shape, dtype=torch.float32).index_add(0, tokens, returned.float()).to(returned.dtype)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)  # RCCL is "nccl" too
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dtype, tolerance = (torch.bfloat16, 2e-2) if on_gpu else (torch.float32, 1e-5)

    torch.manual_seed(0)  # every rank makes the whole problem, to check its own part
    tokens, experts, hidden, width = 100 * ranks, 4 * ranks, 64, 32
    shapes = (tokens, hidden), (experts, hidden, 2 * width), (experts, width, hidden), (tokens, hidden)
    x, w_up, w_down, incoming = (torch.randn(shape).to(device, dtype) / 4 for shape in shapes)
    weights, ids = torch.randn(tokens, experts).to(device).softmax(1).topk(2)

    def both_passes(layer: Any, part: Any) -> list[Tensor]:
        leaves = [part(each).clone().requires_grad_() for each in (x, w_up, w_down, weights)]
        y = layer(*leaves[:3], part(ids), leaves[3])
        return [y.detach(), *torch.autograd.grad(y, leaves, part(incoming))]

    def mine(whole: Tensor) -> Tensor:
        return whole.chunk(ranks)[rank]

    pairs = zip(
        both_passes(expert_parallel_moe, mine), map(mine, both_passes(gpurt.torch.moe, torch.clone)), strict=True
    )
    errors = torch.stack([(got - expected).float().norm() / expected.float().norm() for got, expected in pairs])
    matches, backend = bool((errors < tolerance).all()), dist.get_backend()
    dist.destroy_process_group()
    if not matches:
        raise SystemExit(f"rank {rank} differs from one process by {errors.tolist()}")
    print(f"rank {rank} of {ranks} on {backend} matches one process, forward and backward")


if __name__ == "__main__":
    main()
