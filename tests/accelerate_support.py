"""Small models for the tests of accelerate. Their layers are alike, so that they share a few kernels."""

import copy
from unittest import mock

from tensors import assert_near, torch

import gpurt.torch as ops
from gpurt.torch.accelerate import layer_tuning, regions
from gpurt.torch.ops import chains

nn, F = torch.nn, torch.nn.functional
LAST = torch.channels_last_3d


def conv():
    return nn.Conv3d(8, 8, 3, padding=1)


def chain():
    return nn.Sequential(conv(), nn.GroupNorm(2, 8), nn.SiLU(inplace=True), conv())


def classifier():
    return nn.Sequential(*chain(), nn.Flatten(), nn.Linear(8 * 4 * 6 * 8, 3))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.up, self.middle, self.head = chain(), nn.ConvTranspose3d(8, 8, 2, 2), conv(), conv()
        self.norm = nn.InstanceNorm3d(8, affine=True)

    def forward(self, x):
        skip = self.stem(x)
        x = self.up(self.middle(F.max_pool3d(skip, 2)))
        return self.head(F.relu(self.norm(x + skip), inplace=True))


class Causal(nn.Conv3d):
    def forward(self, x, frames=2):
        return super().forward(F.pad(x, (0, 0, 0, 0, frames, 0)))


class Viewing(nn.Module):
    """It works only on a contiguous result."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        y = self.inner(x)
        return y.view(len(y), -1).view(y.shape)


def volume(device="cpu", **options):
    return torch.randn(2, 8, 4, 6, 8, device=device, **options)


def pair(model, device="cpu"):
    """An accelerated copy, and the model."""
    ops.accelerate(ours := copy.deepcopy(model.to(device)))
    return ours, model


def watched(call, *arguments):
    """The result, and the region of each layer that ran gpurt's kernel outside a trial."""
    found, run = [], layer_tuning.run

    def spy(ours, *others):
        def noted(*operands):
            if torch.is_autocast_cache_enabled():  # Trials turn it off.
                is_chain = getattr(ours, "func", None) is chains.run  # It takes two parameters for each layer.
                found.extend([regions.current()] * (len(operands) // 2 if is_chain else 1))
            return ours(*operands)

        return run(noted, *others)

    with mock.patch.object(layer_tuning, "run", spy):
        return call(*arguments), found


def assert_same(ours, stock, *arguments, layers=None, tolerance=1e-4):
    """In type, strides and values. So many ``layers``, or else at least one, must run gpurt. Returns the regions."""
    expected, (result, found) = stock(*arguments), watched(ours, *arguments)
    leaves = torch.utils._pytree.tree_leaves
    for got, wanted in zip(leaves(result), leaves(expected), strict=True):
        assert (type(got), got.dtype, got.stride()) == (type(wanted), wanted.dtype, wanted.stride())
        assert_near(got, wanted, tolerance)
    assert found if layers is None else len(found) == layers
    return set(found)


def gradients(model, x, call=None):
    """Those of the input and of all the parameters, in one vector."""
    model.zero_grad()
    (model if call is None else call)(x := x.detach().requires_grad_()).square().sum().backward()
    return torch.cat([each.grad.flatten() for each in (x, *model.parameters()) if each.grad is not None])
