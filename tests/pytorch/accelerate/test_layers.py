"""A switched layer computes what it did, on gpurt's kernels where they can serve and on PyTorch's elsewhere."""

import copy

import pytest
from accelerate_support import Causal, F, UNet, assert_same, chain, conv, gradients, nn, pair, volume, watched
from tensors import assert_alike, assert_near, leaf, torch

import gpurt as rt
import gpurt.torch as ops
from gpurt.torch.accelerate import availability

pytestmark = pytest.mark.usefixtures("gpurt_wins")


class Direct(nn.Conv3d):
    def forward(self, x):
        return F.conv3d(x, 2 * self.weight, self.bias, padding=[1, 1, 1])


class Cropped(nn.ConvTranspose3d):
    def forward(self, x):
        return super().forward(x, output_size=[2 * size for size in x.shape[2:]])[:, :, 1:]


class Unpadded(nn.Conv3d):
    """PyTorch goes on padding it, since only the mode "zeros" reads that attribute."""

    def __init__(self):
        super().__init__(8, 8, 3, padding=(2, 0, 1), padding_mode="replicate")
        self.padding = (0, 0, 0)


LAYERS = {
    "plain": lambda: nn.Conv3d(8, 8, 3, (1, 2, 1), 1, groups=2),
    "replicate": lambda: nn.Conv3d(8, 8, (2, 3, 3), padding="same", padding_mode="replicate"),
    "circular": lambda: nn.Conv3d(8, 8, 3, padding=1, padding_mode="circular", bias=False),
    "reflect": lambda: nn.Conv3d(8, 8, (2, 3, 4), padding="same", padding_mode="reflect"),
    "unpadded": Unpadded,
    "transposed": lambda: nn.ConvTranspose3d(8, 8, 2, 2),
    "causal": lambda: Causal(8, 8, 3),
    "direct": lambda: Direct(8, 8, 3),
    "cropped": lambda: Cropped(8, 8, 3, 2, 1),
    "normed": lambda: nn.utils.parametrizations.weight_norm(nn.Conv3d(8, 8, 3)),
}


def as_function(model):
    """Of its input and its parameters."""
    named = dict(model.named_parameters())
    return lambda x, *values: torch.func.functional_call(model, dict(zip(named, values, strict=True)), x)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_switched_layer_runs_gpurt_and_gives_the_same(torch_device, kind):
    (layer, stock), x = pair(LAYERS[kind](), torch_device), leaf(torch_device, 2, 8, 4, 5, 6)
    assert_same(layer, stock, x, layers=1)
    assert_alike(as_function(layer), as_function(stock), x, *layer.parameters())


def test_each_norm_takes_in_its_activation(torch_device, monkeypatch):
    model = nn.Sequential(*chain(), nn.InstanceNorm3d(8), nn.Dropout3d(0), nn.LeakyReLU(0.2, inplace=True))
    (ours, stock), x = pair(model, torch_device), volume(torch_device)
    expected = gradients(stock, x)
    for name in ("silu", "leaky_relu"):
        monkeypatch.delattr(F, name)
    assert_near(gradients(ours, x), expected, 1e-4)


def test_an_activation_in_place_may_follow_a_lone_norm(torch_device):
    (ours, stock), x = pair(nn.GroupNorm(2, 8), torch_device), volume(torch_device)
    assert_near(*(gradients(each, x, lambda x, norm=each: norm(x).relu_()) for each in (ours, stock)), 1e-4)


def test_a_flat_convolution_runs_gpurt_only_with_its_channels_last(torch_device):
    model = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8))
    (ours, stock), x = pair(model, torch_device), volume(torch_device)[:, :, 0].contiguous()
    assert_same(ours[0], stock[0], x, layers=0)
    assert_same(ours[0], stock[0], x.contiguous(memory_format=torch.channels_last), layers=1)
    assert_same(ours, stock, x, layers=2)


def test_a_batch_norm_trains_as_before(torch_device):
    stock = nn.Sequential(nn.BatchNorm3d(8), nn.ReLU(inplace=True), nn.Conv3d(8, 8, 1)).to(torch_device)
    ours, x = copy.deepcopy(stock), leaf(torch_device, 2, 3, 4, 5, 8).movedim(4, 1)
    assert "as images" in ops.accelerate(ours).changed["0"]
    assert_alike(ours, stock.cpu().double(), x)
    assert_near(ours[0].running_var, stock[0].running_var, 1e-6)
    assert ours[0](x).stride() == x.stride()
    with pytest.raises(ValueError, match="expected 5D"):
        ours[0](x[:, :, 0])


@pytest.mark.parametrize("build", [conv, lambda: nn.Sequential(conv(), nn.ReLU(), nn.ConvTranspose3d(8, 8, 2, 2))])
@pytest.mark.parametrize("is_early", [False, True], ids=["after", "before"])
def test_fp8_weights_work_under_autocast(torch_device, build, is_early):
    stock = build().to(torch_device)
    ours, _ = pair(stock.to(torch.float8_e4m3fn) if is_early else stock, torch_device)
    for each in (ours, stock):
        each.to(torch.float8_e4m3fn)
    with torch.autocast(torch_device.type, torch.bfloat16), torch.no_grad():
        assert_same(ours, stock, volume(torch_device), layers=0)
    assert_same(ours.float(), stock.float(), volume(torch_device))


def test_float64_and_meta_tensors_stay_on_pytorch(torch_device):
    ours, stock = pair(UNet(), torch_device)
    assert_same(ours.double(), stock.double(), volume(torch_device).double(), layers=0)
    assert ours.to("meta", torch.float32)(volume("meta")).is_contiguous()


def test_empty_and_unbatched_inputs_work(torch_device):
    ours, stock = pair(nn.Sequential(conv(), nn.InstanceNorm3d(8), nn.ConvTranspose3d(8, 8, 2, 2)), torch_device)
    assert_same(ours, stock, volume(torch_device)[0], layers=0)
    assert_same(*pair(chain(), torch_device), volume(torch_device)[:0], layers=0)


@pytest.mark.parametrize("spoil", [torch.Tensor.to_sparse, torch.Tensor.half, lambda x: x[:, :7], lambda x: x[0, 0]])
@pytest.mark.parametrize("build", [conv, chain])
def test_a_bad_input_gets_pytorchs_own_error(torch_device, build, spoil):
    (ours, stock), x = pair(build(), torch_device), spoil(volume(torch_device))
    with pytest.raises(RuntimeError) as expected:
        stock(x)
    with pytest.raises(expected.type) as found:
        ours(x)
    assert str(found.value) == str(expected.value)
    assert_same(ours, stock, volume(torch_device))


def pruned(layer):
    return pytest.importorskip("torch.nn.utils.prune").l1_unstructured(layer, "weight", 0.5)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("is_early", [False, True], ids=["after", "before"])
@pytest.mark.parametrize(
    "change",
    [
        *(
            getattr(holder, f"{kind}_norm")
            for holder in (nn.utils, nn.utils.parametrizations)
            for kind in ("weight", "spectral")
        ),
        pruned,
    ],
)
def test_computed_weights_train_as_before(torch_device, change, is_early):
    def build(prepare):
        torch.manual_seed(0)
        model = chain().to(torch_device)
        for step in (prepare, lambda model: change(model[3]))[:: -1 if is_early else 1]:
            step(model)
        return model

    ours, stock, x = build(ops.accelerate), build(id), volume(torch_device)
    assert_same(ours, stock, x, layers=3)
    assert_near(gradients(ours, x), gradients(stock, x), 1e-4)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_a_kernel_that_cannot_be_built_gives_a_warning_and_pytorchs(torch_device, monkeypatch):
    def fail(*arguments, **options):
        raise rt.CompileError("no compiler")

    (ours, stock), x, errors = pair(nn.Sequential(conv(), conv()), torch_device), volume(torch_device), []
    monkeypatch.setattr("gpurt.ops.conv3d.training.FORWARD.call", fail)
    monkeypatch.setattr(availability, "warn_of", errors.append)
    assert_near(ours(x), stock(x), 1e-4)
    assert str(errors[0]) == "no compiler"
    assert not watched(ours, x)[1]
