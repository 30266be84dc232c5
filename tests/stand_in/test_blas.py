"""The BLAS stand-ins multiply as NumPy does, and refuse misuse. Every constant here is hip-python's, not gpurt's."""

import ctypes
import functools
import os
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import pytest
from support import BF16, chip, normal

hip = pytest.importorskip("rocm.bindings.hip", reason="needs hip-python")
blas = pytest.importorskip("rocm.bindings.hipblas", reason="needs hip-python[libraries], which --full installs")
lt = pytest.importorskip("rocm.bindings.hipblaslt", reason="needs hip-python[libraries], which --full installs")
pytestmark = pytest.mark.usefixtures("stand_in", "first_device_again")

Status = blas.hipblasStatus_t
N, T = blas.hipblasOperation_t.HIPBLAS_OP_N, blas.hipblasOperation_t.HIPBLAS_OP_T
COMPUTE_32F = blas.hipblasComputeType_t.HIPBLAS_COMPUTE_32F
RELAXED = hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed
E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ = "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"
TYPES = {"float16": "R_16F", "bfloat16": "R_16BF", "float32": "R_32F", "float64": "R_64F"}
TYPES |= {"complex64": "C_32F", "complex128": "C_64F", E4M3: "R_8F_E4M3", E5M2: "R_8F_E5M2"}
TYPES |= {E4M3_FNUZ: "R_8F_E4M3_FNUZ", E5M2_FNUZ: "R_8F_E5M2_FNUZ"}


def ok(result):
    assert result[0] == hip.hipError_t.hipSuccess
    return result[-1]


@functools.cache
def library(name):
    return ctypes.CDLL(f"{os.environ['ROCM_PATH']}/lib/lib{name}.so")


def call(name, *args):
    function = getattr(library("hipblaslt" if name.startswith("Lt") else "hipblas"), f"hipblas{name}")
    return Status(function(*args))


def new(name, *args):
    handle = c_void_p()
    assert not call(name, byref(handle), *args)
    return handle


def new_stream():
    return c_void_p(int(ok(hip.hipStreamCreateWithPriority(hip.hipStreamNonBlocking, 0))))


def refused(status):
    return status.name.removeprefix("HIPBLAS_STATUS_")


@pytest.fixture
def first_device_again():
    yield
    ok(hip.hipSetDevice(0))


class Uploaded:
    """A batch of column-major matrices on the current device. A batch of one has stride zero."""

    def __init__(self, values):
        self.values, self.type = values, hip.hipDataType[f"HIP_{TYPES[values.dtype.name]}"]
        batch, self.rows, self.columns = values.shape
        self.stride = c_int64(self.rows * self.columns * (batch > 1))
        properties = hip.hipMemPoolProps()
        properties.allocType = hip.hipMemAllocationType.hipMemAllocationTypePinned
        properties.location.type = hip.hipMemLocationType.hipMemLocationTypeDevice
        properties.location.id = ok(hip.hipGetDevice())
        pool, staged = ok(hip.hipMemPoolCreate(properties)), values.mT.copy()
        self.address = c_void_p(int(ok(hip.hipMallocFromPoolAsync(values.nbytes, pool, 0))))
        self._copy(self.address.value, staged.ctypes.data, 0)

    def _copy(self, to, source, stream):
        ok(hip.hipMemcpyAsync(to, source, self.values.nbytes, hip.hipMemcpyKind.hipMemcpyDefault, stream))
        ok(hip.hipStreamSynchronize(stream))

    def read(self, stream):
        staged = self.values.mT.copy()
        self._copy(staged.ctypes.data, self.address.value, stream.value)
        return staged.mT

    def layout(self, batch, leading=None):
        sizes = c_size_t(self.rows), c_size_t(self.columns), c_int64(leading or self.rows)
        layout = new("LtMatrixLayoutCreate", self.type, *sizes)
        for name, value in {"BATCH_COUNT": c_int(batch), "STRIDED_BATCH_OFFSET": self.stride}.items():
            attribute = lt.hipblasLtMatrixLayoutAttribute_t[f"HIPBLASLT_MATRIX_LAYOUT_{name}"]
            assert not set_attribute("MatrixLayout", layout, attribute, value)
        return layout


def set_attribute(kind, handle, attribute, value):
    return call(f"Lt{kind}SetAttribute", handle, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


class LtProduct:
    """d [2, 5, 7] = 0.5 a.T @ b + 2 c, with one b for the batch."""

    def __init__(self, a="float16", b=None, out="float32", arch="gfx942"):
        ok(hip.hipSetDevice(chip(arch).index))
        self.a, self.b = Uploaded(normal((2, 70, 5), a)), Uploaded(normal((1, 70, 7), b or a, 1))
        self.c, self.d = Uploaded(normal((2, 5, 7), out, 2)), Uploaded(np.zeros((2, 5, 7), out))
        self.layouts = [each.layout(2) for each in (self.a, self.b, self.c, self.d)]
        self.workspace = Uploaded(np.zeros((1, 1, 1 << 16), np.float32))
        self.handle, self.stream = new("LtCreate"), new_stream()
        self.operation = new("LtMatmulDescCreate", COMPUTE_32F, hip.hipDataType.HIP_R_32F)
        assert not self.describe("TRANSA", c_int(T))

    def describe(self, name, value):
        attribute = lt.hipblasLtMatmulDescAttributes_t[f"HIPBLASLT_MATMUL_DESC_{name}"]
        return set_attribute("MatmulDesc", self.operation, attribute, value)

    def algorithms(self):
        preference = new("LtMatmulPreferenceCreate")
        attribute = lt.hipblasLtMatmulPreferenceAttributes_t.HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES
        assert not set_attribute("MatmulPreference", preference, attribute, c_size_t(1 << 18))
        results, count = (ctypes.c_char * lt.hipblasLtMatmulHeuristicResult_t().c_sizeof() * 8)(), c_int()
        problem = self.handle, self.operation, *self.layouts, preference
        assert not call("LtMatmulAlgoGetHeuristic", *problem, len(results), results, byref(count))
        return [each.raw for each in results[: count.value]]

    def run(self, algorithm=None, workspace_bytes=1 << 18, stream=None):
        a, b, c, d = zip((each.address for each in (self.a, self.b, self.c, self.d)), self.layouts, strict=True)
        operands = byref(c_float(0.5)), *a, *b, byref(c_float(2)), *c, *d
        workspace = self.workspace.address, c_size_t(workspace_bytes)
        return call("LtMatmul", self.handle, self.operation, *operands, algorithm, *workspace, stream or self.stream)

    def expected(self, scale=1):
        a, b, c = (each.values.astype(np.float64) for each in (self.a, self.b, self.c))
        return 0.5 * scale * a.mT @ b + 2 * c

    def assert_gives(self, expected):
        found = self.d.read(self.stream)
        np.testing.assert_allclose(found.astype(float), expected.astype(found.dtype).astype(float), 1e-6, 1e-12)


def gemm(a, b, c, scalars, compute=COMPUTE_32F, op=T, name="GemmStridedBatchedEx_v2"):
    """The status of c = alpha a @ b.T + beta c, and the stream that it runs on."""
    handle, stream = new("Create"), new_stream()
    assert not call("SetStream", handle, stream)
    first, second, result = ((each.address, each.type, each.rows, each.stride) for each in (a, b, c))
    alpha, beta = (each.tobytes() for each in scalars)
    rest = len(c.values), compute, blas.hipblasGemmAlgo_t.HIPBLAS_GEMM_DEFAULT
    return call(name, handle, N, op, c.rows, c.columns, a.columns, alpha, *first, *second, beta, *result, *rest), stream


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"])
def test_hipblas_multiplies(name):
    turn = 1 + 0.5j if "complex" in name else 1
    shapes = (3, 5, 9), (1, 7, 9), (3, 5, 7)
    a, b, c = (Uploaded((normal(shape, float, seed) * turn).astype(name)) for seed, shape in enumerate(shapes))
    scalars = np.array([0.5 * turn, 2 * turn], name if c.values.itemsize >= 4 else "float32")
    compute = blas.hipblasComputeType_t["HIPBLAS_COMPUTE_64F"] if name in ("float64", "complex128") else COMPUTE_32F
    status, stream = gemm(a, b, c, scalars, compute)
    assert not status
    x, y, z = (each.values.astype(type(turn * 1.0)) for each in (a, b, c))
    expected = (0.5 * turn * x @ y.mT + 2 * turn * z).astype(name)
    np.testing.assert_allclose(c.read(stream).astype(complex), expected.astype(complex), 1e-6)


def test_hipblas_refuses_the_old_name_and_nvidias_values():
    operands = *(Uploaded(normal((1, 4, 4), "float32")) for _ in range(3)), np.ones(2, "float32")
    assert refused(gemm(*operands, name="GemmStridedBatchedEx")[0]) == "INVALID_ENUM"
    assert refused(gemm(*operands, op=1)[0]) == "INVALID_ENUM"
    assert refused(gemm(*operands, compute=68)[0]) == "NOT_SUPPORTED"


@pytest.mark.parametrize(
    "types",
    [
        ("float16", None, "float16"),
        (BF16, None, BF16),
        ("float32", None, "float32"),
        (E4M3_FNUZ, E5M2_FNUZ, BF16),
        (E5M2_FNUZ, None, E4M3_FNUZ),
        (E4M3_FNUZ, None, E5M2_FNUZ),
        (E5M2, E4M3, E4M3, "gfx950"),
        (E4M3, None, E5M2, "gfx950"),
    ],
)
def test_hipblaslt_multiplies(types):
    product = LtProduct(*types)
    assert not product.run(product.algorithms()[0])
    product.assert_gives(product.expected())


@pytest.mark.parametrize("activation", ["RELU", "GELU"])
def test_scales_bias_and_activation(activation):
    product = LtProduct(E4M3_FNUZ)
    bias, scale = Uploaded(normal((1, 5, 1), BF16)), Uploaded(np.full((1, 1, 1), 0.75, "float32"))
    assert not product.describe("EPILOGUE", c_int(lt.hipblasLtEpilogue_t[f"HIPBLASLT_EPILOGUE_{activation}_BIAS"]))
    for name, operand in {"BIAS": bias, "A_SCALE": scale, "B_SCALE": scale}.items():
        assert not product.describe(f"{name}_POINTER", operand.address)
    assert not product.run()
    x = product.expected(0.75**2) + bias.values.astype(float)
    gelu = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    product.assert_gives(gelu if activation == "GELU" else np.maximum(x, 0))


@pytest.mark.parametrize(
    ("types", "now", "in_6_0"),
    [
        ((E4M3_FNUZ, None, "float32"), True, True),
        ((E4M3_FNUZ, None, BF16), True, False),
        ((E4M3_FNUZ, None, E4M3_FNUZ), True, False),
        ((E5M2_FNUZ, None, "float32"), True, False),
        ((BF16, None, "float32"), True, False),
        ((E4M3, None, "float32"), False, False),
        ((E4M3_FNUZ, None, "float32", "gfx90a"), False, False),
        (("float16", BF16, "float32"), False, False),
    ],
)
def test_only_some_types_have_algorithms(types, now, in_6_0, monkeypatch):
    product = LtProduct(*types)
    assert bool(product.algorithms()) == now
    monkeypatch.setenv("STAND_IN_ROCM", "6.0")
    assert bool(product.algorithms()) == in_6_0
    monkeypatch.setenv("STAND_IN_NO_ALGORITHM", "1")
    assert not product.algorithms()


@pytest.mark.parametrize(("arch", "rocm", "version"), [("gfx908", "", 100_000), ("gfx1100", "6.0", 600)])
def test_some_chips_have_no_kernels(arch, rocm, version, monkeypatch):
    monkeypatch.setenv("STAND_IN_ROCM", rocm)
    product = LtProduct(arch=arch)
    found = c_int()
    assert not call("LtGetVersion", product.handle, byref(found))
    assert (found.value, refused(product.run())) == (version, "INTERNAL_ERROR")


def test_bad_descriptors_are_refused():
    product = LtProduct()
    assert refused(product.describe("TRANSB", c_int(1))) == "INVALID_VALUE"
    assert refused(product.describe("TRANSB", c_int64(N))) == "INVALID_VALUE"
    for leading in (69, 71):  # too small, and reaching beyond the allocation
        product.layouts[0] = product.a.layout(2, leading)
        assert refused(product.run()) == "INVALID_VALUE"
    assert not call("LtMatrixLayoutDestroy", product.layouts[0])
    assert refused(product.run()) == "NOT_INITIALIZED"


def test_an_algorithm_needs_its_own_problem_device_and_workspace():
    product = LtProduct()
    hungry, frugal, _ = product.algorithms()
    assert refused(product.run(LtProduct("float32").algorithms()[0])) == "INTERNAL_ERROR"
    assert refused(product.run(hungry, workspace_bytes=16)) == "INVALID_VALUE"
    assert refused(product.run(frugal, workspace_bytes=1 << 19)) == "INVALID_VALUE"
    assert not product.run(frugal, workspace_bytes=0)
    assert not product.run(hungry)
    assert product.workspace.read(product.stream).any()
    ok(hip.hipSetDevice(chip("gfx950").index))
    assert refused(product.run(frugal)) == "INVALID_VALUE"


def test_a_handle_moves_to_another_stream_only_after_its_work():
    product, other = LtProduct(), new_stream()
    assert not product.run()
    assert not product.d.read(other).any()
    assert refused(product.run(stream=other)) == "EXECUTION_FAILED"
    event = ok(hip.hipEventCreateWithFlags(0))
    ok(hip.hipEventRecord(event, product.stream.value))
    ok(hip.hipStreamWaitEvent(other.value, event, 0))
    assert not product.run(stream=other)
    ok(hip.hipStreamSynchronize(other.value))
    assert not product.run()


def test_a_product_can_be_captured():
    product = LtProduct()
    stream = product.stream.value
    ok(hip.hipStreamBeginCapture(stream, RELAXED))
    assert not product.run()
    graph = ok(hip.hipGraphInstantiateWithFlags(ok(hip.hipStreamEndCapture(stream)), 0))
    assert not product.d.read(product.stream).any()
    ok(hip.hipGraphLaunch(graph, stream))
    product.assert_gives(product.expected())
    ok(hip.hipFreeAsync(product.workspace.address.value, stream))
    assert hip.hipGraphLaunch(graph, stream)[0] == hip.hipGetLastError()[0] == hip.hipError_t.hipErrorIllegalAddress


def test_making_a_hipblaslt_handle_spoils_any_capture():
    stream = new_stream().value
    ok(hip.hipStreamBeginCapture(stream, RELAXED))
    status = call("LtCreate", byref(c_void_p()))
    ended = hip.hipStreamEndCapture(stream)[0]
    hip.hipGetLastError()
    assert (refused(status), ended) == ("INTERNAL_ERROR", hip.hipError_t.hipErrorStreamCaptureInvalidated)
