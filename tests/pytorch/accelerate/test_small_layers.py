"""In training, a few small layers in a row are one node of autograd."""

import copy
import weakref

import pytest
from accelerate_support import LAST, conv, nn, pair, volume
from tensors import assert_near, torch

from gpurt.torch.accelerate import small_layers

pytestmark = pytest.mark.usefixtures("gpurt_wins")


def after():
    return nn.Sequential(conv(), nn.InstanceNorm3d(8), nn.LeakyReLU(0.2, inplace=True), conv(), nn.GroupNorm(2, 8))


def shared():
    return nn.Sequential(norm := nn.GroupNorm(2, 8), nn.SiLU(), layer := conv(), norm, nn.SiLU(), layer)


def residual():
    blocks = pytest.importorskip("monai.networks.blocks", reason="needs MONAI, which --full installs")
    return blocks.ResBlock(3, 8, ("group", {"num_groups": 2}), act="leakyrelu")


def nodes(tensor):
    found = [tensor.grad_fn]
    for each in found:
        found += [earlier for earlier, _ in each.next_functions if earlier]
    return [each.name() for each in found if each.name().startswith("gpurt")]


def flat(tensors):
    return torch.cat([each.flatten() for each in tensors])


@pytest.mark.parametrize("build", [after, shared, residual])
@pytest.mark.parametrize("frozen", ["nothing", "the input", "all but the last"])
def test_results_and_two_orders_of_gradients(torch_device, build, frozen):
    ours, stock = pair(build(), torch_device)
    x, dy = volume(torch_device), volume(torch_device)

    def derivatives(model, x, dy):
        leaves = [x.requires_grad_(), *model.parameters()]
        first = {"nothing": 0, "the input": 1, "all but the last": len(leaves) - 1}[frozen]
        for each in leaves[:first]:
            each.requires_grad_(False)
        y, leaves = model(x), leaves[first:]
        plain = flat(torch.autograd.grad(y, leaves, dy, retain_graph=True))
        penalty = flat(torch.autograd.grad(y.square(), leaves, dy, create_graph=True)).square().sum()
        return y, plain, flat(torch.autograd.grad(penalty, leaves))

    found, expected = derivatives(ours, x.clone(), dy), derivatives(stock.double(), x.double(), dy.double())
    assert nodes(found[0]) == ["gpurt_chainBackward"]
    for got, wanted in zip(found, expected, strict=True):
        assert_near(got, wanted, 1e-3)


@pytest.mark.parametrize("build", [after, residual])
def test_under_autocast_it_equals_the_separate_layers(torch_device, build, monkeypatch):
    ours, x = pair(build(), torch_device)[0], volume(torch_device).bfloat16().contiguous(memory_format=LAST)

    def step(model):
        with torch.autocast(torch_device.type, torch.bfloat16):
            y = model(x)
        return len(nodes(y)), y, flat(torch.autograd.grad(y, [*model.parameters()], x.to(y.dtype)))

    count, *together = step(ours)
    monkeypatch.setattr(small_layers, "MOST_ELEMENTS", 0)
    more, *separate = step(copy.deepcopy(ours))
    assert (count, more) == (1, 4)
    assert together[0].dtype is separate[0].dtype
    assert all(map(torch.equal, together, separate))


def test_only_autograd_keeps_the_activations(torch_device):
    ours, x, saved = pair(after(), torch_device)[0], volume(torch_device), []
    ours(x)

    def pack(tensor):
        saved.append(weakref.ref(tensor) if tensor.shape == x.shape and tensor is not x else None)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        y = ours(x)
    assert y.requires_grad
    assert [each() for each in saved if each] == [None] * 3
