"""An accelerated model works in every mode of autograd, and in threads."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
from accelerate_support import LAST, UNet, Viewing, assert_same, chain, gradients, pair, volume
from tensors import assert_near, torch

pytestmark = pytest.mark.usefixtures("gpurt_wins")
checkpoints = pytest.importorskip("torch.utils.checkpoint")


def test_inference_mode_may_come_first(torch_device):
    (ours, stock), x = pair(UNet(), torch_device), volume(torch_device)
    with torch.inference_mode():
        assert_same(ours, stock, x.contiguous(memory_format=LAST), layers=7)
    assert_near(gradients(ours, x), gradients(stock, x), 1e-4)


def test_a_gradient_penalty_is_differentiated(torch_device):
    def penalty(model, x):
        return torch.autograd.grad(model(2 * x).square().sum(), x, create_graph=True)[0]

    x, models = volume(torch_device), pair(chain(), torch_device)
    assert_near(*(gradients(each, x, functools.partial(penalty, each)) for each in models), 1e-4)


@pytest.mark.parametrize(
    "transform",
    [
        lambda model, x: torch.vmap(model)(torch.stack([x, -x])),
        lambda model, x: torch.func.jvp(model, (x,), (x.cos(),))[1],
        lambda model, x: torch.func.grad(lambda x: model(x).square().sum())(x),
    ],
    ids=["vmap", "jvp", "grad"],
)
def test_function_transforms_stay_on_pytorch(torch_device, transform):
    (ours, stock), x = pair(UNet(), torch_device), volume(torch_device)
    assert_same(functools.partial(transform, ours), functools.partial(transform, stock), x, layers=0)
    assert_same(ours, stock, x, layers=7)


@pytest.mark.parametrize("order", [torch.contiguous_format, LAST])
@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_a_first_call_may_be_in_a_checkpoint(torch_device, kind, order):
    (ours, stock), x = pair(UNet(), torch_device), volume(torch_device).contiguous(memory_format=order)
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        kept = [torch.ops.aten.convolution.default, torch.ops.aten.max_pool3d_with_indices.default]
        options["context_fn"] = functools.partial(checkpoints.create_selective_checkpoint_contexts, kept)
    found = gradients(ours, x, lambda x: checkpoints.checkpoint(ours, x, **options))
    assert_near(found, gradients(stock, x), 1e-4)


@torch.no_grad()
def test_one_threads_region_does_not_cover_anothers_call(torch_device):
    (ours, stock), x = pair(UNet(), torch_device), volume(torch_device)
    calls = [ours, Viewing(ours.stem), Viewing(ours.head)] * 8
    expected = [stock(x), stock.stem(x), stock.head(x)] * 8
    with ThreadPoolExecutor(3) as pool:
        for found, wanted in zip(pool.map(lambda call: call(x), calls), expected, strict=True):
            assert_near(found, wanted, 1e-4)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("by_vmap", [False, True])
def test_a_batch_of_gradients_goes_back_at_once(torch_device, by_vmap):
    def batch(model):
        y = model(2 * x)
        back = functools.partial(torch.autograd.grad, y, [x, *model.parameters()], retain_graph=True)
        return torch.vmap(back)(seeds) if by_vmap else back(seeds, is_grads_batched=True)

    x, seeds = volume(torch_device, requires_grad=True), torch.stack([volume(torch_device) for _ in range(2)])
    for found, expected in zip(*map(batch, pair(chain(), torch_device)), strict=True):
        assert_near(found, expected, 1e-4)
