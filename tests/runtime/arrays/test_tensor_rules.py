"""PyTorch's own rules for its tensors hold when gpurt uses them."""

import pytest
from support import FP8, add

import gpurt as rt


@pytest.mark.parametrize("calls_before", [0, 4])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, whole: rt.matmul(x, whole),
        lambda x, whole: rt.matmul(whole, whole.clone(), out=x),
        lambda x, whole: rt.top_k(x, 1),
        lambda x, whole: add(rt.asarray(whole), x),
    ],
)
def test_a_tensor_that_reaches_past_its_storage_is_refused(torch, torch_device, use, calls_before):
    x, whole = torch.ones(2048, device=torch_device)[1024:].view(32, 32), torch.ones(32, 32, device=torch_device)
    for _ in range(calls_before):
        use(x, whole)
    for nbytes in (8188, 4096, 0):
        x.untyped_storage().resize_(nbytes)
        with pytest.raises(TypeError, match="storage has shrunk"):
            use(x, whole)


@pytest.mark.parametrize("use", [lambda a: rt.matmul(a, a), lambda a: add(a, a), lambda a: a.numpy()])
def test_an_array_notices_that_its_tensor_s_storage_has_gone(torch, torch_device, use):
    array = rt.asarray(x := torch.ones(32, 32, device=torch_device))
    for _ in range(4):
        use(array)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been resized"):
        use(array)


@pytest.mark.parametrize("calls_before", [0, 4])
@pytest.mark.parametrize(
    "write",
    [
        lambda a, b, out: rt.matmul(a, b, out=out),
        lambda a, b, out: rt.matmul(a, b, out=rt.asarray(out.detach()).T),
        lambda a, b, out: rt.top_k(a, 8, out=(out, a.long())),
        lambda a, b, out: rt.quantize(a, FP8[0], block=(1, 1), out=rt.Scaled(rt.asarray(b, FP8[0]), out, (1, 1))),
        lambda a, b, out: rt.asarray(out).copy_from(a),
    ],
)
def test_autograd_sees_that_a_tensor_was_overwritten(torch, torch_device, write, calls_before):
    a, b, out, w = (torch.ones(8, 8, device=torch_device) for _ in range(4))
    for _ in range(calls_before):
        write(a, b, out)
    loss = (w.requires_grad_() * out).sum()
    write(a, b, out)
    assert a._version == 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_inference_tensor_can_be_written(torch, torch_device):
    with torch.inference_mode():
        a, out = (torch.ones(8, 8, device=torch_device) for _ in range(2))
        rt.matmul(a, a, out=out)
    assert (out == 8).all()
