"""DLPack and __cuda_array_interface__, both ways."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from support import FP8, add, fill, normal, stall

import gpurt as rt
from gpurt.runtime.arrays import dlpack

EXOTIC = ["bfloat16", *FP8]


class OnlyDLPack:
    """A producer that gpurt has never heard of, from before DLPack 1.0."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def only_interface(array):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__, owner=array)


def assert_same_view(first, second):
    assert (first.ptr, first.shape, first.strides, first.dtype) == (
        second.ptr,
        second.shape,
        second.strides,
        second.dtype,
    )
    assert first.device is second.device


@pytest.mark.parametrize("name", [*EXOTIC, "bool", "int16", "complex64"])
def test_dlpack_keeps_the_address_strides_and_type(device, name):
    view = rt.zeros((4, 6), name, device)[1:, ::2].T
    assert_same_view(rt.asarray(OnlyDLPack(view)), view)


@pytest.mark.parametrize("name", [*EXOTIC, "float32"])
def test_the_cuda_array_interface_keeps_them_too(gpu, name):
    view = rt.zeros((4, 6), name, gpu)[1:, ::2].T
    assert_same_view(rt.asarray(only_interface(view)), view)


def test_untyped_bytes_need_a_dtype(gpu):
    array = rt.zeros(4, "float8_e5m2fnuz", gpu)
    untyped = only_interface(array)
    del untyped.__cuda_array_interface__["descr"]
    with pytest.raises(TypeError, match="untyped"):
        rt.asarray(untyped)
    assert_same_view(rt.asarray(untyped, "float8_e5m2fnuz"), array)
    assert not hasattr(rt.zeros(1, "int8", "cpu"), "__cuda_array_interface__")


def test_numpy_is_viewed_both_ways_and_kept_alive():
    host = normal((4, 6), np.float32)
    expected, alive = host[::2].copy(), weakref.ref(host)
    exported = np.from_dlpack(rt.asarray(host)[::2])
    assert np.shares_memory(exported, host)
    del host
    np.testing.assert_array_equal(exported, expected)
    del exported
    assert alive() is None


def test_read_only_stays_read_only():
    array = rt.asarray(np.broadcast_to(np.float32(1), 3))
    assert not np.from_dlpack(array).flags.writeable
    assert not np.asarray(array).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        array.__dlpack__()


def test_numpy_arrays_that_kernels_cannot_address_are_copied_and_never_written():
    packed = np.zeros(3, [("tag", "u1"), ("value", "f4")])
    packed["value"] = [1, 2, 3]
    for awkward in (packed["value"], np.array([1, 2, 3], ">f4")):
        assert rt.asarray(awkward).numpy().tolist() == [1, 2, 3]
        with pytest.raises(ValueError, match="read-only"):
            rt.asarray(awkward).copy_from(0)


def test_an_export_that_dies_during_an_exception_leaves_it_alone():
    with pytest.raises(ZeroDivisionError):
        _ = [np.from_dlpack(rt.zeros(4, "float32", "cpu")), 1 / 0]


def test_an_export_outlives_close():
    buffer = rt.device("cpu").allocate(4 << 20)
    exported = np.from_dlpack(buffer.view(1 << 20, "int32"))
    buffer.close()
    exported[:] = 1
    assert exported.sum() == 1 << 20


@pytest.mark.parametrize("wrap", [OnlyDLPack, only_interface])
def test_the_consumer_sees_an_array_that_was_still_being_written(gpu, wrap):
    array, total, producer = rt.zeros(8, "float32", gpu), rt.zeros(8, "float32", gpu), gpu.stream()
    stall(gpu, producer)
    fill(array, 3, producer)
    with gpu.stream():
        add(total, rt.asarray(wrap(array)))
    assert (total.numpy() == 3).all()


def test_an_imported_array_is_kept_until_its_stream_is_done(gpu):
    total, stream = rt.zeros(8, "float32", gpu), gpu.stream()
    lent = rt.asarray(np.full(8, 3, np.float32), device=gpu)
    alive, foreign = weakref.ref(lent), only_interface(lent)
    stall(gpu, stream)
    add(total, foreign, stream)
    del lent, foreign
    assert alive() is not None
    stream.synchronize()
    gc.collect()
    assert alive() is None


class TestPyTorch:
    @pytest.mark.parametrize("name", [*EXOTIC, "float16", "int64"])
    def test_both_ways_without_a_copy(self, torch, torch_device, device, name):
        tensor = torch.arange(24.0).reshape(4, 6).to(getattr(torch, name)).to(torch_device)[1:, ::2].T
        array = rt.asarray(tensor)
        assert (array.ptr, array.device, array.dtype.name) == (tensor.data_ptr(), device, name)
        np.testing.assert_array_equal(array.numpy().astype(np.float32), tensor.float().cpu())
        assert_same_view(rt.asarray(OnlyDLPack(tensor)), array)
        back = torch.from_dlpack(array)
        assert (back.data_ptr(), back.stride(), back.dtype) == (tensor.data_ptr(), tensor.stride(), tensor.dtype)

    def test_negative_strides_are_exported_as_a_copy(self, torch, torch_device, device):
        array = rt.asarray(np.arange(4, dtype=np.float32), device=device)[::-1]
        assert torch.from_dlpack(array).tolist() == [3, 2, 1, 0]

    def test_tensors_without_plain_memory_are_refused(self, torch):
        for tensor in (
            torch.ones(2, device="meta"),
            torch.ones(2).to_sparse(),
            torch.ones(2, dtype=torch.cfloat).conj(),
        ):
            with pytest.raises(TypeError, match="x: this tensor"):
                rt.asarray(tensor)

    @pytest.mark.parametrize("take", ["from_dlpack", "as_tensor"])
    def test_it_sees_an_array_that_was_still_being_written(self, torch, torch_gpu, gpu, take):
        array, producer = rt.zeros(8, "float32", gpu), gpu.stream()
        torch.ones(8, device=torch_gpu).sum().item()  # loads its kernels
        stall(gpu, producer)
        fill(array, 3, producer)
        with torch.cuda.stream(torch.cuda.Stream()):
            assert getattr(torch, take)(array).sum().item() == 24

    def test_memory_that_it_drops_while_reading_is_not_reused(self, torch, torch_gpu, gpu):
        array, consumer = rt.asarray(np.full(8, 3, np.float32), device=gpu), torch.cuda.Stream()
        with torch.cuda.stream(consumer):
            torch.ones(8, device=torch_gpu).sum()
            tensor = torch.from_dlpack(array)
            fill(array, 3, gpu.stream())
            gpu.synchronize()
            stall(gpu, consumer)
            total = tensor.sum()
        del array, tensor
        with gpu.stream():
            fill(rt.empty(8, "float32", gpu), 9)
        consumer.synchronize()
        assert total.item() == 24

    def test_an_exported_array_stays_ordered_with_its_consumer(self, torch, torch_gpu, gpu):
        array, total, side = rt.zeros(8, "float32", gpu), rt.zeros(8, "float32", gpu), gpu.stream()
        tensor = torch.from_dlpack(array)
        for value in (1, 10, 100):
            stall(gpu, torch.cuda.current_stream())
            tensor.fill_(value)
            add(total, array, side)
        assert (total.numpy() == 111).all()

    def test_only_its_own_streams_are_trusted_to_last(self, torch, torch_gpu, gpu):
        handle = gpu.internal.driver.create_stream(0)
        for stream, transient in [(torch.cuda.Stream(), False), (torch.cuda.ExternalStream(handle), True)]:
            with torch.cuda.stream(stream):
                array = rt.asarray(torch.ones(8, device=torch_gpu)).astype("float16")
            assert array.internal.memory.usage.writer.transient == transient
        gpu.internal.driver.destroy_stream(handle)
        assert (array.numpy() == 1).all()

    def test_a_tensor_whose_storage_was_freed_is_refused(self, torch):
        tensor = torch.ones(8)
        tail = tensor[4:]
        tensor.untyped_storage().resize_(0)
        for freed in (tensor, tail):
            with pytest.raises(TypeError, match="x: this tensor has no"):
                rt.asarray(freed)

    def test_a_tensor_used_off_its_stream_is_ordered_both_ways(self, torch, torch_gpu, gpu):
        source, total = torch.zeros(8, device=torch_gpu), torch.zeros(8, device=torch_gpu)
        side = gpu.stream()
        stall(gpu, torch.cuda.current_stream())
        source.fill_(3)
        stall(gpu, side), stall(gpu, side)
        add(rt.asarray(total), source, side)
        source.fill_(5)
        assert total.tolist() == [3] * 8


def test_cupy_both_ways_on_its_current_stream(gpu):
    cupy = pytest.importorskip("cupy", reason="needs CuPy")
    if cupy.cuda.runtime.is_hip != (gpu.backend == "hip"):
        pytest.skip("needs a build of CuPy for this GPU")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        theirs = cupy.zeros(8, "float32")
        stall(gpu, stream)
        fill(rt.asarray(theirs), 3)
        assert theirs.tolist() == [3] * 8
        ours = rt.zeros(8, "float32", gpu)
        assert cupy.asarray(ours).data.ptr == cupy.from_dlpack(ours).data.ptr == ours.ptr


def test_dlpack_says_when_it_has_copied(device):
    array = rt.asarray(np.arange(4.0), device=device)

    def is_copied(exported, **options):
        return bool(dlpack._contents(capsule := exported.__dlpack__(max_version=(1, 0), **options))[1] & 2 and capsule)

    assert [is_copied(array), is_copied(array, copy=False)] == [False, False]
    assert [is_copied(array, copy=True), is_copied(array[::-1])] == [True, True]
    assert is_copied(array, dl_device=(1, 0)) == (device.backend != "cpu")


def test_dlpack_copies_to_the_host_on_request(gpu):
    array = rt.asarray(np.arange(6.0).reshape(2, 3), device=gpu).T
    for copy in (None, True):
        assert np.from_dlpack(array, device="cpu", copy=copy).tolist() == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(BufferError, match="move it"):
        np.from_dlpack(array, device="cpu", copy=False)
