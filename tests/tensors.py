"""Compares functions of tensors, and their gradients. Importing it skips a test module if PyTorch is missing."""

import collections
import contextlib

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, which --full installs")

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2, torch.complex64: 2e-5}


def leaf(device, *shape, dtype=torch.float32, scale=1):
    return (scale * torch.randn(shape, device=device, dtype=dtype)).requires_grad_()


def wide(tensor):
    return tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def assert_near(got, expected, tolerance, what=""):
    assert got.shape == expected.shape, what
    assert (wide(got) - wide(expected)).norm() <= tolerance * wide(expected).norm() + 1e-7, what


def assert_alike(ours, reference, *leaves, tolerance=None):
    """In their results and gradients. The reference runs on the host in double precision."""
    exact = [wide(each).requires_grad_() for each in leaves]
    got, expected, tolerance = ours(*leaves), reference(*exact), tolerance or TOLERANCE[leaves[0].dtype]
    assert_near(got, expected, tolerance, "the result")
    incoming = torch.randn_like(got)
    found = torch.autograd.grad(got, leaves, incoming, materialize_grads=True)
    wanted = torch.autograd.grad(expected, exact, wide(incoming), materialize_grads=True)
    for position, pair in enumerate(zip(found, wanted, strict=True)):
        assert_near(*pair, tolerance, f"gradient {position}")


@contextlib.contextmanager
def recorded_ops():
    """The arguments of each call of gpurt's custom ops."""
    calls = collections.defaultdict(list)

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "gpurt":
                calls[op].append(args)
            return op(*args, **kwargs or {})

    with Recorder():
        yield calls


def names(calls):
    return {op._opname for op in calls}
