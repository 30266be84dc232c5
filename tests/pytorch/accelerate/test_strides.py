"""Code that gpurt does not know gets the strides and types that PyTorch would have given it."""

import pytest
from accelerate_support import LAST, UNet, Viewing, assert_same, chain, classifier, conv, nn, pair, volume
from tensors import torch

pytestmark = pytest.mark.usefixtures("gpurt_wins")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = chain()

    def forward(self, x):
        y = self.body(x)
        return {"sum": x + y, "others": [y, (y, x)]}


MODELS = {
    "convolution": conv,
    "transposed": lambda: nn.ConvTranspose3d(8, 8, 2, 2),
    "replicate": lambda: nn.Conv3d(8, 8, 3, padding=1, padding_mode="replicate"),
    "depthwise": lambda: nn.Conv3d(8, 8, 3, groups=8),
    "group norm": lambda: nn.GroupNorm(2, 8),
    "instance norm": lambda: nn.InstanceNorm3d(8, affine=True),
    "chain": chain,
    "ending in a norm": lambda: chain()[:3],
    "ending in a pad": lambda: nn.Sequential(conv(), nn.ReplicationPad3d(1), nn.Upsample(None, 2, "trilinear")),
    "one class": lambda: nn.Sequential(*chain(), nn.Conv3d(8, 1, 1)),
    "pooled": lambda: nn.Sequential(conv(), nn.AdaptiveAvgPool3d(1)),
    "u-net": UNet,
    "residual": Residual,
}
INPUTS = {
    "contiguous": lambda x: x,
    "channels-last": lambda x: x.contiguous(memory_format=LAST),
    "frames first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
}


@pytest.mark.parametrize("order", [*INPUTS, "channels-last weights"])
@pytest.mark.parametrize("name", MODELS)
def test_results_have_pytorchs_strides(torch_device, name, order):
    (ours, stock), x = pair(MODELS[name](), torch_device), volume(torch_device)
    assert_same(ours, stock, x)
    if order in INPUTS:
        x = INPUTS[order](x)
    else:
        ours, stock = (each.to(memory_format=LAST) for each in (ours, stock))
    assert_same(ours, stock, x)


@pytest.mark.parametrize("order", ["contiguous", "channels-last"])
@pytest.mark.parametrize("name", ["transposed", "group norm", "instance norm", "ending in a norm", "u-net"])
def test_results_have_pytorchs_types_under_autocast(torch_device, name, order):
    with torch.autocast(torch_device.type, torch.bfloat16), torch.no_grad():
        for dtype in (torch.float32, torch.bfloat16):
            x = INPUTS[order](volume(torch_device, dtype=dtype))
            assert_same(*pair(MODELS[name](), torch_device), x, tolerance=3e-2)


@pytest.mark.parametrize(
    "part", [lambda model: model, lambda model: model.stem, lambda model: model.stem[:2], lambda model: model.head]
)
def test_any_part_of_a_model_can_be_called_and_its_result_viewed(torch_device, part):
    assert_same(*(Viewing(part(each)) for each in pair(UNet(), torch_device)), volume(torch_device))


def test_a_chain_is_split_round_what_it_does_not_know(torch_device):
    model = nn.Sequential(*chain(), Viewing(nn.Identity()), *classifier())
    assert len(assert_same(*pair(model, torch_device), volume(torch_device), layers=6)) == 2


def test_a_layer_may_be_shared_between_a_region_and_unknown_code(torch_device):
    shared = chain()
    model = nn.Sequential(shared, conv(), Viewing(shared), Viewing(shared[0]))
    assert len(assert_same(*pair(model, torch_device), volume(torch_device), layers=8)) == 3


def look(module, inputs, result=None):
    for each in inputs if result is None else (*inputs, result):
        each.view(2, -1)


def wrap(module):
    forward = module.forward
    module.forward = lambda x: forward(x).view(2, -1).view(x.shape)


CHANGES = {
    "hook": lambda model: model.stem[1].register_forward_hook(look),
    "hook on an activation": lambda model: model.stem[2].register_forward_hook(look),
    "hook on the model": lambda model: model.register_forward_hook(look),
    "pre-hook": lambda model: model.head.register_forward_pre_hook(look),
    "global hook": lambda model: nn.modules.module.register_module_forward_hook(look),
    "wrapped forward": lambda model: wrap(model.middle),
    "new child": lambda model: model.stem.append(Viewing(nn.Identity())),
    "replaced child": lambda model: setattr(model, "middle", Viewing(model.middle)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_is_noticed(torch_device, change, request):
    (ours, stock), x = pair(UNet(), torch_device), volume(torch_device)
    assert len(assert_same(ours, stock, x, layers=7)) == 1
    if isinstance(handle := CHANGES[change](ours), torch.utils.hooks.RemovableHandle):
        request.addfinalizer(handle.remove)
    assert_same(ours, stock, x, layers=7)


def test_results_that_were_one_tensor_still_are(torch_device):
    x = volume(torch_device)
    first, (second, given) = pair(Residual(), torch_device)[0](x)["others"]
    assert first is second
    assert given is x


@pytest.mark.parametrize("name", ["convolution", "group norm", "residual"])
def test_a_gradient_leaves_in_its_tensors_order(torch_device, name):
    class Strict(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient.view(2, -1).view(gradient.shape))

    result = pair(MODELS[name](), torch_device)[0](Strict.apply(volume(torch_device, requires_grad=True)))
    result = result["sum"] if name == "residual" else result
    result.backward(torch.ones_like(result, memory_format=LAST))


@pytest.mark.full
@pytest.mark.parametrize("name", ["convolution", "instance norm", "transposed", "u-net", "residual"])
def test_monais_tensors_run_gpurt_and_keep_their_metadata(torch_device, name):
    data = pytest.importorskip("monai.data", reason="--full installs it")
    scans = [data.MetaTensor(x, 2 * torch.eye(4), {"patient": i}) for i, x in enumerate(volume(torch_device))]
    (ours, stock), x = pair(MODELS[name](), torch_device), data.list_data_collate(scans)
    assert len(assert_same(ours, stock, x)) == 1
    for result in torch.utils._pytree.tree_leaves(ours(x)):
        assert (result.is_batch, result.requires_grad or name == "residual") == (True, True)
        assert result[1].meta["patient"] == 1
        assert torch.equal(result.affine, x.affine)


def test_a_subclass_with_its_own_arithmetic_sees_every_op(torch_device):
    class Counted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    seen, ours = [], pair(chain(), torch_device)[0]
    assert type(ours(volume(torch_device).as_subclass(Counted))) is Counted
    assert seen.count(torch.conv3d) == 2
