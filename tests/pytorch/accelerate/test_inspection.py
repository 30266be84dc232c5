"""A module is a region only if no code in it can notice a memory order, or keep a tensor."""

import math  # noqa: F401 (the forwards below use it)

import pytest
from accelerate_support import F, Viewing, assert_same, conv, nn, pair, volume
from tensors import torch

from gpurt.torch.accelerate import inspection

KEPT, SCALES = [], (2, 2, 2)


def flat(x):
    return x.view(-1)


def keep(where, x):
    where[0] = x


def doubled(x, times=1):
    return doubled(2 * x, times - 1) if times else x


class Odd(nn.Module):
    """Its forward is harmless, but members with a tensor's names are not."""

    def forward(self, x):
        return x

    def split(self, x):
        return flat(x)


def module(source):
    """Its forward has this body. It is compiled here, since pytest rewrites the assertions of a test's own code."""
    exec(f"def forward(self, x):\n    y = self.layer(x)\n    {source}", members := dict(globals()))
    members = {
        "forward": members["forward"],
        "flatten": lambda self, x: flat(x),
        "twice": lambda self, x, again=True: self.twice(self.layer(x), False) if again else x,
        "latest": property(lambda self: KEPT.pop()),
        "count": property(lambda self: len(self.layers)),
        "square": staticmethod(lambda x: x * x),
    }
    found = type("Model", (nn.Module,), members)()
    found.layer, found.layers, found.named = conv(), nn.ModuleList([conv()]), nn.ModuleDict({"a": conv()})
    found.viewer, found.viewers, found.odd = Viewing(conv()), nn.ModuleList([Viewing(conv())]), Odd()
    found.features, found.slots, found.table, found.sizes = [], [None], {}, [2, 2, 2]
    found.function, found.identity, found.total, found.loose = flat, lambda x: x, torch.zeros(1), [found.viewer]
    found.register_buffer("offset", torch.zeros(1))
    return found


@pytest.mark.parametrize(
    "source",
    [
        *(f"return y.{name}" for name in ("view(-1)", "stride()", "is_contiguous()", "data_ptr()", "reshape(-1)")),
        "return torch.as_strided(y, (2,), (1,))",
        "return getattr(y, 'view')(-1)",
        "return [each.view(-1) for each in (y,)]",
        "return tuple(each.view(-1) for each in (y,))",
        "return (lambda each: each.view(-1))(y)",
        "return (y if x.ndim else self).view(-1)",
        "return (self if not x.ndim else y).view(-1)",
        "z = self; return y.view(-1)",
        "z = self, y.view(-1); return z[1]",
        "return flat(y)",
        "return defined_later(y)",
        "import numpy; return y",
        "return self.flatten(y)",
        "return self.function(y)",
        "return self.viewer(y)",
        "return self.viewers[0](y)",
        "return self.loose[0](y)",
        "return [self.viewer(y) for _ in range(2)]",
        "return self.odd.split(y)",
        "return self.latest",
        "self.last = y",
        "global LAST; LAST = y",
        "KEPT.append(y)",
        "self.features.append(y)",
        "kept = self.features; kept += [y]",
        "kept = self.slots; kept += [y]",
        "self.slots[0] = y",
        "self.slots[:] = [y]",
        "keep(self.slots, y)",
        "self.table['y'] = y",
        "self.total[0] = y.sum()",
        "return torch.utils.checkpoint.checkpoint(self.layer, y)",
    ],
)
def test_code_that_could_notice_is_refused(source):
    assert inspection.reached_from(module(source)) is None


@pytest.mark.parametrize(
    "source",
    [
        "y += x; return torch.nn.functional.relu(y, inplace=True)",
        "assert y.ndim == 5, f'{y.shape}'; return y",
        "return F.interpolate(y.float(), scale_factor=SCALES).to(x.dtype)",
        "return F.avg_pool3d(y, self.sizes) / math.sqrt(y.size(1))",
        "return torch.cat([layer(y) for layer in self.layers], 1)",
        "return sum(layer(y) for layer in self.named.values())",
        "skips = []; skips.append(y - self.offset); return skips.pop()",
        "return self.square(self.identity(self.twice(doubled(y)))) * self.count",
        "return self.absent(y) if hasattr(self, 'absent') else y[:, 1:].mean(2).unsqueeze(2).clone()",
    ],
)
def test_ordinary_code_is_accepted(source):
    model = module(source)
    assert model.layer in inspection.reached_from(model)
    model(volume())


def test_a_closure_is_read_like_the_globals():
    def build(function):
        return type("Model", (nn.Module,), {"forward": lambda self, x: function(x)})()

    assert inspection.reached_from(build(F.relu))
    assert not inspection.reached_from(build(flat))
    assert not inspection.reached_from(build([].append))


def test_a_child_may_refer_to_its_parent():
    model = module("return self.loose[0](y) if not y.ndim else y")
    model.loose = [model]
    assert inspection.reached_from(model)


@pytest.mark.usefixtures("gpurt_wins")
def test_tensors_in_an_iterator_are_restored():
    ours, stock = pair(module("return reversed([y, self.layer(y)])"))
    assert len(assert_same(lambda x: list(ours(x)), lambda x: list(stock(x)), volume(), layers=2)) == 1


def from_monai(name, **options):
    return getattr(pytest.importorskip("monai.networks.nets", reason="--full installs it"), name)(3, **options)


def from_bench(name, *arguments, **options):
    if name == "nnunet":
        pytest.importorskip("dynamic_network_architectures", reason="--full installs it")
    return getattr(pytest.importorskip("scripts.bench.networks"), name)(*arguments, [8, 8], 8, 8, **options)


ENDS = {"in_channels": 8, "out_channels": 8}
DYNAMIC = {"kernel_size": [3] * 4, "strides": [1, 2, 1, 2], "upsample_kernel_size": [2, 1, 2], "filters": [8] * 4}
U_NETS = {
    "PlainConvUNet": lambda: from_bench("nnunet"),
    "ResidualEncoderUNet": lambda: from_bench("nnunet", residual_blocks=[1, 2]),
    "instance norms": lambda: from_bench("unet", "instance"),
    "batch norms": lambda: from_bench("unet", "batch"),
    "group norms": lambda: from_bench("GroupNormUNet"),
    "SegResNet": lambda: from_monai("SegResNet", blocks_down=(1, 1), blocks_up=(1,), **ENDS),
    "UNet": lambda: from_monai("UNet", channels=(8, 8, 8), strides=(2, 2), num_res_units=1, **ENDS),
    "BasicUNet": lambda: from_monai("BasicUNet", features=(8,) * 6, **ENDS),
    "DynUNet": lambda: from_monai("DynUNet", res_block=True, **DYNAMIC, **ENDS),
}


@pytest.mark.full
@pytest.mark.usefixtures("gpurt_wins")
@pytest.mark.parametrize("name", U_NETS)
@torch.no_grad()
def test_a_common_u_net_is_one_region(torch_device, name):
    x = torch.randn(1, 8, 16, 32, 32, device=torch_device)
    found = assert_same(*pair(U_NETS[name](), torch_device), x, tolerance=1e-3)
    assert len(found) == (2 if name == "DynUNet" else 1)  # Its last layer is called beside a list of tensors.


@pytest.mark.full
@pytest.mark.usefixtures("gpurt_wins")
@torch.no_grad()
def test_deep_supervision_keeps_its_heads_outside_any_region(torch_device):
    ours, stock = pair(from_monai("DynUNet", deep_supervision=True, **DYNAMIC, **ENDS), torch_device)
    assert_same(ours, stock, torch.randn(1, 8, 8, 8, 8, device=torch_device), tolerance=1e-3)
    assert ours.heads[0].is_contiguous()
    assert ours.heads[0].shape[1] == 8
