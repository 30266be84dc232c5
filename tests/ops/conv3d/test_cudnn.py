"""What is particular to the cudnn implementation. The other files run it through their ``convolver``."""

import fake_cudnn
import numpy as np
import pytest
from convolutions import check, check_gradients, random_geometry
from support import BF16, normal, run_python

import gpurt as rt
from gpurt.dispatch import calls
from gpurt.dtypes import BFLOAT16
from gpurt.families import cudnn
from gpurt.libraries.cudnn_graph import Engine
from gpurt.ops.conv3d import CONV3D, CONV3D_BACKWARD_DATA, CONV3D_BACKWARD_WEIGHT, slabs
from gpurt.ops.conv3d.cudnn import FORWARD
from gpurt.ops.conv3d.cudnn.graphs import Convolution
from gpurt.ops.conv3d.problem import describe

X, W = (2, 4, 6, 5, 32), (32, 3, 3, 3, 32)


@pytest.fixture(params=fake_cudnn.RUNNERS, ids="-".join)
def on_cudnn(request):
    if request.param[0] == "cpu":
        fake_cudnn.install(request)
    return rt.device(request.param[0]), "cudnn"


def test_dense_operands_with_their_channels_last_are_not_copied(on_cudnn):
    x, w, bias = (rt.empty(shape, BF16, on_cudnn[0]) for shape in (X, W, W[:1]))
    options = {"padding": [(2, 0), 1, 1], "impl": "cudnn"}
    for plan in (
        rt.plan(rt.conv3d, x, w, bias, residual=x, **options),
        rt.plan(rt.conv3d_backward_data, x, w, X, **options),
        rt.plan(rt.conv3d_backward_weight, x, x, W, **options),
    ):
        assert plan.internal.dry_run().notes == {}


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("addends", [["bias"], ["residual"], ["bias", "residual"]], ids="-".join)
def test_fused_addends_are_rounded_once(on_cudnn, addends, activation):
    """The sum is 257, which bfloat16 lacks, and each addend would cancel it if it had been rounded to 256."""
    x, w = np.zeros(X, BF16), np.zeros(W, BF16)
    x[..., :2], w[:, 1, 1, 1, :2] = (256, 1), 1
    given = {"bias": np.full(W[:1], -256 / len(addends), BF16), "residual": np.full(X, -256 / len(addends), BF16)}
    arrays = {name: rt.asarray(each, device=on_cudnn[0]) for name, each in {"x": x, "w": w, **given}.items()}
    arrays = {name: arrays[name] for name in ("x", "w", *addends)}
    assert (rt.conv3d(**arrays, padding=1, activation=activation, impl="cudnn").numpy() == 1).all()


@pytest.mark.parametrize("most", [5000, 1000])
def test_tensors_past_the_limit_are_cut(on_cudnn, monkeypatch, forget, most):
    monkeypatch.setattr(cudnn, "MOST_ELEMENTS", most)
    x, w, options = (2, 7, 9, 8, 8), (8, 2, 3, 2, 8), {"stride": (1, 2, 1), "padding": [(1, 0), (1, 1), (0, 1)]}
    check(on_cudnn, x, w, **options)
    check_gradients(on_cudnn, x, w, **options)
    operands = (rt.empty(shape, BF16, on_cudnn[0]) for shape in (x, w))
    assert " slabs" in rt.plan(rt.conv3d, *operands, impl="cudnn").explain()


@pytest.mark.parametrize("nbytes", [1 << 20, 2500])
def test_random_slabs_with_every_padding(request, monkeypatch, nbytes):
    fake_cudnn.install(request)
    monkeypatch.setattr(slabs, "SLAB_BYTES", nbytes)
    rng, convolver = np.random.default_rng(nbytes), (rt.device("cpu"), "cudnn")
    for seed in range(12):
        x, w, options = random_geometry(rng, room=4)
        x, w, options["groups"] = (*x[:4], 8), (8, *w[1:4], 8), 1
        fitting = np.max(options["padding"], 1) < x[1:4]
        options["padding_mode"] = [str(rng.choice(["zeros", "replicate", "reflect"][: 2 + fits])) for fits in fitting]
        check(convolver, x, w, first=seed % 2, frames=seed % 3, **options)
        check_gradients(convolver, x, w, first=seed % 2, **options)


def test_tf32_is_used_only_when_permitted(on_cudnn):
    check(on_cudnn, X, W, np.float32, padding=1)
    x, w = (rt.asarray(normal(shape, np.float32), device=on_cudnn[0]) for shape in (X, W))
    exact, reduced = (rt.conv3d(x, w, precision=each, impl="cudnn").numpy() for each in ("highest", "tf32"))
    assert np.linalg.norm(reduced - exact) < 1e-3 * np.linalg.norm(exact)


def test_engines_that_break_the_contract_are_passed_over():
    plain, fast, slow = Convolution("x", 1, (), 8, 8, 1, BFLOAT16, True), frozenset(["TENSOR_CORE"]), frozenset()
    assert plain.suits(Engine(1, fast))
    assert not plain.suits(Engine(23, fast))
    assert not plain._replace(tensor_cores=False).suits(Engine(1, fast))
    assert not plain._replace(result="y", addends=("bias",)).suits(Engine(1, slow))


@pytest.mark.parametrize("channels", [3, 96])
def test_every_engine_that_the_autotuner_tries(on_cudnn, monkeypatch, channels):
    x, w = (1, 3, 6, 8, channels), (96, 3, 3, 3, channels)
    problem, _ = describe(*(rt.empty(shape, BF16, on_cudnn[0]) for shape in (x, w)))
    ranks, run = [runner.rank for runner in FORWARD.runners(problem)], cudnn.run
    assert len(set(ranks)) >= 10  # PyTorch tries that many, so with fewer it could find a faster one.
    for rank in ranks:
        monkeypatch.setattr(cudnn, "run", lambda stream, recipe, _, *rest, rank=rank: run(stream, recipe, rank, *rest))
        calls.forget_scripts()
        check(on_cudnn, x, w, padding=1)
        check_gradients(on_cudnn, x, w, padding=1)


def test_refusals_say_why(request):
    x, w = (rt.empty(shape, BF16, "cpu") for shape in (X, W))
    with pytest.raises(rt.UnsupportedError, match="cudnn needs an NVIDIA GPU"):
        rt.conv3d(x, w, impl="cudnn")
    library = fake_cudnn.install(request)
    with pytest.raises(rt.UnsupportedError, match="under one window, has over 2,147,483,647 elements"):
        rt.conv3d(x, w, dilation=1000, padding=1000, padding_mode="replicate", impl="cudnn")
    library.release, library.version = (9, 10, 2), "9.10.2"
    fake_cudnn.forget()
    with pytest.raises(rt.UnsupportedError, match=r"needs cuDNN 9\.15 or later, and this is 9\.10\.2"):
        rt.conv3d(x, w, impl="cudnn")


def test_the_autotuner_compares_implementations(on_cudnn):
    if on_cudnn[0].backend == "cpu":
        pytest.skip("the implementation never changes on cpu")
    plan = rt.plan(rt.conv3d, *(rt.empty(shape, BF16, on_cudnn[0]) for shape in (X, W)), padding=1).autotune()
    assert "rejected" not in plan.explain()
    assert plan.impl == "cudnn" or f"cudnn could serve, but {plan.impl} won the tuning" in plan.explain()


@pytest.mark.parametrize(
    ("channels", "filters", "dtype", "options", "default"),
    [
        (32, 64, "bfloat16", {}, "cudnn"),
        (32, 64, "bfloat16", {"padding_mode": "replicate", "upsample": 2}, "cudnn"),
        (32, 64, "float32", {"precision": "tf32"}, "cudnn"),
        (32, 64, "float32", {}, "portable"),
        (32, 64, "bfloat16", {"activation": "silu"}, "portable"),
        (3, 64, "bfloat16", {}, "portable"),
        (3, 64, "bfloat16", {"upsample": 2}, "portable"),
        (96, 3, "bfloat16", {}, "portable"),
        (48, 48, "bfloat16", {}, "portable"),
        (96, 192, "bfloat16", {}, "cudnn"),
    ],
)
def test_the_default_without_hopper(on_cudnn, monkeypatch, forget, channels, filters, dtype, options, default):
    monkeypatch.setattr(CONV3D, "automatic", CONV3D.automatic[2:])
    x, w = (rt.empty((*shape, channels), dtype, on_cudnn[0]) for shape in (X[:4], (filters, 3, 3, 3)))
    plan = rt.plan(rt.conv3d, x, w, padding=1, **options)
    assert plan.impl == default
    assert ("cudnn could serve, but" in plan.explain()) == (default == "portable")


@pytest.mark.parametrize(
    ("channels", "filters", "defaults"),
    [
        (4, 32, ["portable", "portable"]),
        (32, 32, ["cudnn", "portable"]),
        (40, 40, ["portable", "portable"]),
        (64, 64, ["cudnn", "cudnn"]),
        (96, 96, ["cudnn", "portable"]),
        (128, 16, ["portable", "cudnn"]),
    ],
)
def test_the_gradients_defaults_without_hopper(on_cudnn, monkeypatch, forget, channels, filters, defaults):
    for op in (CONV3D_BACKWARD_DATA, CONV3D_BACKWARD_WEIGHT):
        monkeypatch.setattr(op, "automatic", op.automatic[2:])
    shapes = (*X[:4], channels), (*X[:4], filters), (filters, 3, 3, 3, channels)
    x, dy, w = (rt.empty(shape, BF16, on_cudnn[0]) for shape in shapes)
    data = rt.plan(rt.conv3d_backward_data, dy, w, x.shape, padding=1)
    assert [data.impl, rt.plan(rt.conv3d_backward_weight, x, dy, w.shape, padding=1).impl] == defaults


@pytest.mark.parametrize(("width", "default"), [(32, "portable"), (64, "cudnn")])
def test_narrow_groups_are_kept_apart_by_default(on_cudnn, monkeypatch, forget, width, default):
    monkeypatch.setattr(CONV3D, "automatic", CONV3D.automatic[2:])
    x, w = (rt.empty(shape, BF16, on_cudnn[0]) for shape in ((*X[:4], 2 * width), (2 * width, 3, 3, 3, width)))
    plan = rt.plan(rt.conv3d, x, w, groups=2)
    assert plan.impl == default
    assert "cudnn could serve" not in plan.explain()  # So the autotuner cannot choose it either.


def test_a_library_that_does_not_start_leaves_the_default_to_portable(request, monkeypatch, caplog):
    def fail(*_):
        raise rt.DeviceError("cudnnCreate failed")

    library = fake_cudnn.install(request)
    monkeypatch.setattr(cudnn.handles, "for_planning", fail)
    monkeypatch.setattr(CONV3D, "automatic", CONV3D.automatic[2:])
    plan = rt.plan(rt.conv3d, *(rt.empty(shape, BF16, "cpu") for shape in (X, W)))
    assert plan.impl == "portable"
    assert "does not start (cudnnCreate failed)" in plan.explain()
    assert "cudnnCreate failed" in caplog.text
    monkeypatch.setattr(cudnn.handles, "for_planning", lambda *_: library)
    assert rt.plan(rt.conv3d, *(rt.empty(shape, BF16, "cpu") for shape in (X, W)), padding=1).impl == "cudnn"


def test_the_first_call_of_a_process_can_be_captured(gpu):
    if gpu.backend != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    code = f"""
        import numpy as np, gpurt as rt
        x, w = (rt.asarray(np.ones(shape), "bfloat16", rt.device()) for shape in ({X}, {W}))
        with rt.device().stream().capture() as graph:
            y = rt.conv3d(x, w, impl="cudnn")
        graph.launch()
        print(set(y.numpy().astype(int).ravel().tolist()))
    """
    assert run_python(code) == "{864}"
