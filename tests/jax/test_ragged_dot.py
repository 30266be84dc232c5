import functools
import gc
import inspect
import itertools
import re
import types

import numpy as np
import pytest
from ragged import assert_matches, gradient_reference, reference
from support import FP8, ROOT, normal, run_python

import gpurt as rt

pytest.importorskip("jax.numpy", reason="needs JAX, which --full installs")

import jax
import jax.numpy as jnp
from jax.lax import DotAlgorithmPreset, Precision
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec as P

from gpurt.jax import primitive, ragged_dot
from gpurt.operands import Spec

FLOATS = ["bfloat16", "float16", "float32"]
M, K, N = 40, 16, 24
SIZES = np.array([9, 0, 21, 4], np.int32)  # an empty group, and rows past the last

exact = functools.partial(ragged_dot, precision="highest")


def operands(lhs_type="float32", rhs_type=None, seed=0):
    return normal((M, K), lhs_type, seed), normal((len(SIZES), K, N), rhs_type or lhs_type, seed + 1)


def gradients_of(lhs, rhs, d_out, sizes=SIZES):
    return reference(d_out, rhs.mT, sizes), gradient_reference(lhs.T, d_out, sizes)


def check(got, expected, dtype="float32"):
    assert (got.dtype, got.shape) == (jnp.dtype(dtype), expected.shape)
    assert_matches(np.asarray(got), expected, M)


def assert_close(got, expected):
    for mine, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert np.any(theirs)
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max(), equal_nan=False)


@pytest.fixture
def launches(monkeypatch):
    """The arguments of each call of gpurt's op."""
    seen = []

    def spy(lhs, rhs, sizes, **options):
        seen.append({"lhs": lhs, "rhs": rhs, **options})
        return rt.ragged_dot(lhs, rhs, sizes, **options)

    monkeypatch.setattr(primitive, "ragged_dot", spy)
    return seen


@pytest.fixture
def cpus():
    """Two devices for a mesh, which few machines have as GPUs."""
    devices = jax.devices("cpu")
    with jax.default_device(devices[0]):
        yield devices[:2]


def test_the_arguments_are_those_of_jax():
    mine, theirs = (
        [(each.name, each.default) for each in inspect.signature(function).parameters.values()]
        for function in (ragged_dot, jax.lax.ragged_dot)
    )
    assert theirs in (mine, mine[:-1])  # JAX 0.10.0 has no out_sharding


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_the_product_and_its_gradients(jax_device, launches, dtype, wrap):
    def both_ways(lhs, rhs, sizes, d_out):
        out, backward = jax.vjp(lambda lhs, rhs: exact(lhs, rhs, sizes), lhs, rhs)
        return out, *backward(d_out)

    (lhs, rhs), d_out = operands(dtype), normal((M, N), dtype, 2)
    results = wrap(both_ways)(*map(jnp.asarray, (lhs, rhs, SIZES, d_out)))
    for got, expected in zip(results, (reference(lhs, rhs, SIZES), *gradients_of(lhs, rhs, d_out)), strict=True):
        check(got, expected, dtype)
        assert got.devices() == {jax_device}
    assert [call["out"].device.backend == "cpu" for call in launches] == [jax_device.platform == "cpu"] * 3


def test_without_jit(jax_device):
    with jax.disable_jit():
        check(exact(*operands(), SIZES), reference(*operands(), SIZES))


def test_rows_that_need_scratch(jax_device):
    lhs, rhs, d_out = normal((M, 13), "bfloat16"), normal((4, 13, 7), "bfloat16", 1), normal((M, 7), "bfloat16", 2)
    out, backward = jax.vjp(lambda lhs, rhs: ragged_dot(lhs, rhs, SIZES), lhs, rhs)
    expected = reference(lhs, rhs, SIZES), *gradients_of(lhs, rhs, d_out)
    for got, right in zip((out, *backward(d_out)), expected, strict=True):
        check(got, right, "bfloat16")


def test_one_program_follows_the_sizes(jax_device):
    run, (lhs, rhs) = jax.jit(ragged_dot), operands("bfloat16")
    for sizes in ([40, 0, 0, 0], [0, 0, 0, 0], [-3, 5, 0, 7], [30, 30, 30, 2**31 - 1]):
        check(run(lhs, rhs, np.array(sizes, np.int32)), reference(lhs, rhs, sizes), "bfloat16")


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64"])
def test_types_of_sizes(jax_device, dtype):
    with jax.enable_x64():
        got = ragged_dot(*operands("bfloat16"), SIZES.astype(dtype))
    check(got, reference(*operands("bfloat16"), SIZES), "bfloat16")


@pytest.mark.parametrize("empty", "mkng")
def test_an_empty_axis(jax_device, empty):
    m, k, n, g = (0 if axis == empty else 3 for axis in "mkng")
    lhs, rhs, sizes = np.ones((m, k), "float32"), np.ones((g, k, n), "float32"), np.full(g, m // 3)
    out, backward = jax.vjp(lambda lhs, rhs: ragged_dot(lhs, rhs, sizes), lhs, rhs)
    for got, shape in zip((out, *backward(jnp.ones((m, n)))), ((m, n), lhs.shape, rhs.shape), strict=True):
        check(got, np.zeros(shape))


@pytest.mark.parametrize("preferred", [None, *FLOATS, "float8_e5m2"])
def test_the_type_of_the_result_is_that_of_jax(preferred):
    for pair in itertools.product([*FLOATS, *FP8[:3]], repeat=2):
        mine, theirs = (
            jax.eval_shape(functools.partial(each, preferred_element_type=preferred), *operands(*pair), SIZES)
            for each in (ragged_dot, jax.lax.ragged_dot)
        )
        assert mine == theirs, pair


@pytest.mark.parametrize(
    ("lhs_type", "rhs_type", "preferred", "out_type"),
    [
        ("bfloat16", "bfloat16", "float32", "float32"),
        ("float32", "float32", "bfloat16", "bfloat16"),
        ("bfloat16", "float32", None, "float32"),
        ("float16", "bfloat16", None, "bfloat16"),
        ("bfloat16", "float8_e4m3fn", None, "bfloat16"),
    ],
)
def test_mixed_types_round_once(jax_device, lhs_type, rhs_type, preferred, out_type):
    (lhs, rhs), d_out = operands(lhs_type, rhs_type), normal((M, N), out_type, 2)
    out, backward = jax.vjp(lambda lhs, rhs: exact(lhs, rhs, SIZES, preferred_element_type=preferred), lhs, rhs)
    check(out, reference(lhs, rhs, SIZES), out_type)
    for got, expected, dtype in zip(backward(d_out), gradients_of(lhs, rhs, d_out), (lhs_type, rhs_type), strict=True):
        kind = jnp.finfo(dtype)
        assert got.dtype == kind.dtype
        tolerance = {"rtol": 0.51 * float(kind.eps), "atol": 2e-5 + float(kind.smallest_subnormal)}
        np.testing.assert_allclose(np.asarray(got).astype(np.float64), expected, **tolerance)


@pytest.mark.parametrize(
    ("precision", "default", "expected"),
    [
        (None, None, "tf32"),
        (None, "highest", "highest"),
        (None, "F32_F32_F32", "highest"),
        (Precision.DEFAULT, "highest", "tf32"),
        (Precision.HIGH, None, "tf32"),
        ("float32", None, "highest"),
        (("default", "highest"), None, "highest"),
        (DotAlgorithmPreset.TF32_TF32_F32, "highest", "tf32"),
    ],
    ids=str,
)
def test_precision_reaches_every_product(jax_device, launches, precision, default, expected):
    step = jax.value_and_grad(lambda lhs, rhs: ragged_dot(lhs, rhs, SIZES, precision).sum(), (0, 1))
    with jax.default_matmul_precision(default):
        _, (d_lhs, _) = jax.block_until_ready(jax.jit(step)(*operands()))
    assert [call["precision"] for call in launches] == [expected] * 3
    np.testing.assert_allclose(d_lhs, gradients_of(*operands(), np.ones((M, N)))[0], atol=2e-2)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("wanted", [0, 1])
def test_only_the_wanted_gradient_runs(jax_device, launches, wrap, wanted):
    gradient = jax.grad(lambda lhs, rhs: (ragged_dot(lhs, rhs, SIZES) ** 2).sum(), wanted)
    got = wrap(gradient)(*operands("bfloat16")).block_until_ready()
    assert [call["out"].shape for call in launches] == [(M, N), got.shape]


def test_gradients_read_the_operands_in_place(jax_device, launches):
    lhs, rhs = map(jnp.asarray, operands("bfloat16"))
    gradients = jax.grad(lambda lhs, rhs: ragged_dot(lhs, rhs, SIZES).sum(), (0, 1))
    jax.block_until_ready(jax.jit(gradients)(lhs, rhs))
    by_shape = {call["out"].shape: call for call in launches}
    assert by_shape[lhs.shape]["rhs"].ptr == rhs.unsafe_buffer_pointer()
    assert by_shape[rhs.shape]["lhs"].ptr == lhs.unsafe_buffer_pointer()


def dense_ragged_dot(lhs, rhs, sizes):
    """JAX's own cannot transpose its weight gradient, nor map over only some operands."""
    group_of_row = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(lhs)), side="right", method="compare_all")
    return jnp.einsum("mg,mk,gkn->mn", jax.nn.one_hot(group_of_row, len(sizes)), lhs, rhs)


def loss(dot, lhs, rhs):
    return jnp.sin(dot(lhs, rhs, SIZES) / 4).sum()


def first_order(dot):
    return jax.grad(functools.partial(loss, dot), (0, 1))


def forward_mode(dot):
    return lambda *primals: jax.jvp(lambda lhs, rhs: dot(lhs, rhs, SIZES), primals, operands(seed=5))


def checkpointed(dot):
    return jax.grad(jax.checkpoint(functools.partial(loss, dot)), (0, 1))


def scanned(dot):
    def layers(lhs, rhs):
        def layer(tokens, weights):
            return jnp.tanh(dot(tokens, weights, SIZES) / 4), None

        return jax.lax.scan(layer, lhs, jnp.stack([rhs[..., :K], rhs[..., -K:]]))[0].sum()

    return jax.value_and_grad(layers, (0, 1))


def second_order(dot):
    return jax.grad(lambda *primals: sum((each**2).sum() for each in first_order(dot)(*primals)), (0, 1))


def hessian_product(dot):
    return lambda *primals: jax.jvp(first_order(dot), primals, operands(seed=5))[1]


def per_example(dot):
    return lambda lhs, rhs: jax.vmap(first_order(dot), (0, None))(jnp.stack([lhs, lhs[::-1]]), rhs)


@pytest.mark.parametrize(
    ("transform", "peer"),
    [
        *((each, jax.lax.ragged_dot) for each in (first_order, forward_mode, checkpointed, scanned)),
        *((each, dense_ragged_dot) for each in (second_order, hessian_product, per_example)),
    ],
)
def test_transforms_agree_with_jax(jax_device, transform, peer):
    with jax.default_matmul_precision("highest"):
        got = jax.jit(transform(ragged_dot))(*operands())
        with jax.default_device(jax.devices("cpu")[0]):  # where nothing is autotuned
            assert_close(got, jax.jit(transform(peer))(*operands()))


@pytest.mark.parametrize("axes", [(0, 0, 0), (1, None, None), (None, 3, None), (None, None, 1)], ids=str)
def test_vmap(jax_device, axes):
    first, second = (*operands(), SIZES), (*operands(seed=5), SIZES[::-1])
    second = [one if axis is None else other for one, other, axis in zip(first, second, axes, strict=True)]
    stacked = [
        pair[0] if axis is None else np.stack(pair, axis) for *pair, axis in zip(first, second, axes, strict=True)
    ]
    check(jax.vmap(exact, axes)(*stacked), np.stack([reference(*first), reference(*second)]))


def test_a_chain_of_calls_keeps_its_order_among_those_of_xla(jax_device):
    """Each step moves the columns along and adds one. XLA reuses the same few buffers throughout."""
    start = np.random.default_rng(0).integers(100, size=(2048, 64)).astype("bfloat16")
    shift = np.stack([np.roll(np.eye(64), 1, 1)] * 2).astype("bfloat16")

    def step(_, tokens):
        return ragged_dot(tokens, shift, np.array([700, 1348])) + 1

    got = jax.jit(lambda tokens: jax.lax.fori_loop(0, 50, step, tokens))(start)
    np.testing.assert_array_equal(np.asarray(got, np.float32), np.roll(start, 50, 1).astype(np.float32) + 50)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_sums_the_gradient_of_shared_weights(cpus, axis_type, check_vma):
    mesh, halves = Mesh(cpus, ("x",), axis_types=(axis_type,)), np.array([[5, 0, 9, 4], [1, 8, 0, 11]])
    (lhs, rhs), d_out, specs = operands(), normal((M, N), "float32", 2), (P("x"), P(), P("x"))
    sharded = jax.shard_map(ragged_dot, mesh=mesh, in_specs=specs, out_specs=P("x"), check_vma=check_vma)

    def both_ways(lhs, rhs, sizes, d_out):
        out, backward = jax.vjp(lambda lhs, rhs: sharded(lhs, rhs, sizes), lhs, rhs)
        return out, *backward(d_out)

    with jax.set_mesh(mesh):
        given = jax.device_put((lhs, rhs, halves.ravel(), d_out), (*specs, P("x")))
        out, d_lhs, d_rhs = jax.jit(both_ways)(*given)
    parts = [
        (reference(tokens, rhs, sizes), *gradients_of(tokens, rhs, d_rows, sizes))
        for tokens, d_rows, sizes in zip(np.split(lhs, 2), np.split(d_out, 2), halves, strict=True)
    ]
    outs, d_tokens, d_weights = zip(*parts, strict=True)
    check(out, np.concatenate(outs))
    check(d_lhs, np.concatenate(d_tokens))
    check(d_rhs, sum(d_weights))


def test_operands_on_an_automatic_mesh_are_gathered(cpus):
    (lhs, rhs), sharding = operands(), NamedSharding(Mesh(cpus, ("x",)), P("x"))
    check(jax.jit(ragged_dot)(*jax.device_put((lhs, rhs, SIZES), sharding)), reference(lhs, rhs, SIZES))


def test_operands_on_an_explicit_mesh_must_be_whole(cpus):
    lhs, rhs = operands()
    with jax.set_mesh(Mesh(cpus, ("x",), axis_types=(AxisType.Explicit,))):
        d_rhs = jax.grad(lambda rhs: ragged_dot(lhs, rhs, SIZES).sum())(jax.device_put(rhs, P()))
        check(d_rhs, gradients_of(lhs, rhs, np.ones((M, N)))[1])
        with pytest.raises(rt.UnsupportedError, match=r"lhs is .*explicit mesh axis.*shard_map"):
            ragged_dot(jax.device_put(lhs, P("x")), rhs, SIZES)
        with pytest.raises(rt.UnsupportedError, match=r"rhs is .*reduced"):
            ragged_dot(lhs, jax.device_put(rhs, P(reduced={"x"})), SIZES)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lhs": np.ones(K, "f4")}, ValueError, r"lhs has shape \(16,\), and must be \[m, k\]"),
        ({"rhs": np.ones((K, N), "f4")}, ValueError, r"rhs has shape \(16, 24\), and must be \[g, k, n\]"),
        ({"rhs": np.ones((4, N, K), "f4")}, ValueError, "k = 16 but rhs .* has k = 24"),
        ({"group_sizes": SIZES[:3]}, ValueError, "rhs has 4 groups but group_sizes has 3 entries"),
        ({"group_sizes": SIZES[None]}, ValueError, r"group_sizes has shape \(1, 4\)"),
        ({"group_sizes": SIZES.astype("f4")}, TypeError, "group_sizes is float32; use one of int8"),
        ({"group_sizes": [1, 2, 3, 4]}, TypeError, "group_sizes is a list"),
        ({"lhs": np.ones((M, K), "i4")}, TypeError, "lhs is int32; use one of bfloat16"),
        ({"rhs": np.ones((4, K, N), "f8")}, TypeError, "rhs is float64"),
        ({"preferred_element_type": jnp.int32}, TypeError, "preferred_element_type is int32"),
        ({"precision": "best"}, ValueError, "precision is 'best'"),
        ({"precision": ("high",) * 3}, ValueError, "or a pair of those"),
        ({"precision": "BF16_BF16_F32_X3"}, rt.UnsupportedError, "precision is the algorithm BF16_BF16_F32_X3"),
        ({"precision": jax.lax.DotAlgorithm("f4", "f4", "f4")}, rt.UnsupportedError, "precision is the algorithm"),
        ({"group_offset": np.zeros(1, "i4")}, rt.UnsupportedError, "group_offset"),
        ({"out_sharding": P()}, rt.UnsupportedError, "out_sharding"),
    ],
)
def test_bad_arguments_raise_while_tracing(change, error, message):
    given = dict(zip(("lhs", "rhs"), operands(), strict=True), group_sizes=SIZES) | change
    with jax.enable_x64(), pytest.raises(error, match=message):
        jax.eval_shape(lambda: ragged_dot(**given))


def test_too_many_rows_raise_while_tracing():
    with pytest.raises(ValueError, match="no axis may pass"):
        jax.eval_shape(ragged_dot, jax.ShapeDtypeStruct((2**31, K), "float32"), operands()[1], SIZES)


class XlaBuffer:
    """Like XLA's, its capsule orders nothing and owns nothing."""

    def __init__(self, array):
        self.__dlpack_device__ = array.__dlpack_device__
        self.capsule = array.__dlpack__(stream=-1)

    def __dlpack__(self, **ignored):
        return self.capsule


def test_the_callback_keeps_to_its_stream_and_holds_nothing(gpu, monkeypatch):
    lhs, rhs = operands("bfloat16")
    stream = gpu.internal.driver.create_stream(0)  # unknown to gpurt, as XLA's is
    given = [rt.asarray(each, device=gpu) for each in (lhs, rhs, SIZES, np.full((M, N), np.nan, "bfloat16"))]
    launch = primitive.Launch(tuple(Spec.of(each.internal) for each in (given[-1], *given[:-1])), "highest")
    *inputs, out = map(XlaBuffer, given)
    gc.collect()  # or other tests' arrays may be freed meanwhile
    gpu.synchronize()
    calls = []

    def spy(name):
        real = getattr(gpu.internal.driver, name)
        return lambda *arguments, **named: calls.append((name, arguments[:1])) or real(*arguments, **named)

    with monkeypatch.context() as patch:
        for name in ("wait", "record", "synchronize", "synchronize_stream", "synchronize_event"):
            patch.setattr(gpu.internal.driver, name, spy(name))
        patch.setattr(gpu.internal, "retire", lambda *held: calls.append(("retire", held)))
        launch(types.SimpleNamespace(stream=stream), out, *inputs)
    assert ("wait", (stream,)) not in calls
    assert {call for call in calls if call[0] != "wait"} == {("record", (stream,))}  # on AMD, a relay waits for it
    gpu.internal.driver.synchronize_stream(stream)
    check(given[-1].numpy(), reference(lhs, rhs, SIZES), "bfloat16")


def test_without_jax_the_import_names_the_extra():
    printed = run_python("""
        import sys
        sys.modules["jax"] = None
        try:
            import gpurt.jax
        except ModuleNotFoundError as error:
            print(error)
    """)
    assert "gpurt[jax]" in printed


@pytest.mark.full
@pytest.mark.parametrize(
    ("rival", "row"),
    [
        ("jax.lax.ragged_dot", r"( +[0-9.]+){3}"),
        ("exhausted", ": jax failed: RESOURCE_EXHAUSTED"),
        ("lambda *operands: 2 * jax.lax.ragged_dot(*operands)", ": jax failed: its relative error is 1"),
    ],
    ids=["sound", "exhausted", "wrong"],
)
def test_the_benchmark_reports_on_jax(rival, row):
    code = f"""
        import runpy, sys, jax
        def exhausted(*operands):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
        sys.path.insert(0, "{ROOT}/scripts/bench")
        bench = runpy.run_path("{ROOT}/scripts/bench/jax_ragged.py")
        bench["CONTESTANTS"]["jax"] = {rival}
        sys.argv[1:] = "--shrink 64 --only mixtral_up".split()
        bench["main"]()
    """
    assert re.search(f"mixtral_up{row}", run_python(code, JAX_PLATFORMS="cpu"))
