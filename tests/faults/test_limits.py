"""Absurd shapes, made of one broadcast element or none, against docs/limits.md."""

import numpy as np
import pytest
from support import BF16, ROOT, broadcast

import gpurt as rt
from gpurt.operands import limits
from gpurt.ops.conv3d import geometry

pytestmark = pytest.mark.timeout(60)

M, G, FP8 = 2**20, 2**30, "float8_e4m3fn"
ELEMENTS, CONV, GROUPS, HEAD, AXIS = (
    f"{limit:,}"
    for limit in (limits.MAX_ELEMENTS, limits.MAX_CONV_ELEMENTS, limits.MAX_GROUPS, limits.MAX_HEAD, limits.MAX_EXTENT)
)


@pytest.fixture
def of(device):
    return lambda *shape, dtype=BF16: broadcast(rt.zeros(1, dtype, device), shape)


def layer(of, tokens, choices, experts, width):
    ids = of(tokens, choices, dtype="int32")
    return rt.moe(of(tokens, 8), of(experts, 8, 2 * width), of(experts, width, 8), ids, of(tokens, choices))


ABSURD = {
    "ragged result": (lambda of: rt.ragged_dot(of(G, 8), of(1, 8, G), [1]), ELEMENTS),
    "ragged k": (lambda of: rt.ragged_dot(of(M, G), of(1, G, 8), [1]), ELEMENTS),
    "ragged axis": (lambda of: rt.ragged_dot(of(2**31, 1), of(1, 1, 1), [1]), AXIS),
    "ragged groups": (lambda of: rt.ragged_dot(of(8, 8), of(G, 8, 8), of(G, dtype="int32")), GROUPS),
    "ragged groups on the host": (lambda of: rt.ragged_dot(of(8, 8), of(8, 8), np.broadcast_to(0, G)), GROUPS),
    "ragged groups in a range": (lambda of: rt.ragged_dot(of(8, 8), of(8, 8), range(2**70)), GROUPS),
    "ragged gradient of nothing": (lambda of: rt.ragged_dot(of(M, 0), of(0, M), [0, 0]), ELEMENTS),
    "moe experts": (lambda of: layer(of, 8, 2, G, 8), GROUPS),
    "moe choices": (lambda of: layer(of, 8, G, 2, 8), AXIS),
    "moe choices of no token": (lambda of: layer(of, 0, 2**50, 2, 8), AXIS),
    "moe width": (lambda of: layer(of, 8, M, 2, M), ELEMENTS),
    "matmul result": (lambda of: rt.matmul(of(G, 8), of(8, G)), ELEMENTS),
    "matmul batch": (lambda of: rt.matmul(of(M, 1, 8, 8), of(M, 8, 8)), AXIS),
    "matmul of nothing": (lambda of: rt.matmul(of(G, 0, G), of(G, 1)), ELEMENTS),
    "quantize": (lambda of: rt.quantize(of(G, G), FP8), ELEMENTS),
    "quantize nothing": (lambda of: rt.quantize(of(0, 2**60), FP8, block=(1, 128)), ELEMENTS),
    "attention head": (lambda of: rt.attention(*[of(1, 1, 1, M)] * 3), HEAD),
    "attention keys": (lambda of: rt.attention(of(M, 1, 0, 8), *[of(M, 1, G, 8)] * 2), ELEMENTS),
    "attention heads of no sample": (lambda of: rt.attention(*[of(0, 2**32, 1, 8)] * 3), AXIS),
    "attention lengths": (lambda of: rt.attention(*[of(1, 1, 1, 8)] * 3, lengths=(range(2**70), None)), r"\(1,\)"),
    "attention lengths on the host": (
        lambda of: rt.attention(*[of(1, 1, 1, 8)] * 3, lengths=(np.broadcast_to(0, G), None)),
        r"\(1,\)",
    ),
    "top_k rows": (lambda of: rt.top_k(of(G, G), 1), ELEMENTS),
    "top_k k": (lambda of: rt.top_k(of(8), 2**70), "use 0 to 8"),
}


@pytest.mark.parametrize("name", ABSURD)
def test_it_is_refused_with_the_limit(of, name):
    call, limit = ABSURD[name]
    with pytest.raises(ValueError, match=limit):
        call(of)


def convolutions(of, x, w, impl=None, **options):
    """The three ops, as calls."""
    axes = geometry.resolve(
        x[1:4], w[1:4], options.get("stride", 1), options.get("padding", 0), options.get("dilation", 1)
    )
    dy = of(x[0], *(axis.outputs for axis in axes), w[0])
    return [
        lambda: rt.plan(rt.conv3d, of(*x), of(*w), impl=impl, **options),
        lambda: rt.plan(rt.conv3d_backward_weight, of(*x), dy, w, impl=impl, **options),
        lambda: rt.plan(rt.conv3d_backward_data, dy, of(*w), x, impl=impl, **options),
    ]


@pytest.mark.parametrize(
    ("x", "w", "options", "limit"),
    [
        ((1, 4, 4, 4, 8), (8, 3, 3, 3, 8), {"padding": 2**29}, CONV),
        ((G, 64, 64, 64, 8), (8, 3, 3, 3, 8), {}, CONV),
        ((1, G, G, G, 8), (8, 3, 3, 3, 8), {"stride": 2**28}, CONV),
        ((1, G, G, G, 0), (0, 3, 3, 3, 0), {}, CONV),
        ((1, 1, 1, 1, M), (M, 1, 1, 1, M), {}, CONV),
        ((1, 1024, 1024, 1024, 1), (1, 1024, 1024, 1024, 1), {}, AXIS),
        ((1, 1, 1, 1, 0), (0, 1, 1, 1, 0), {"groups": 2**70}, "groups"),
    ],
    ids=["padding", "batch", "stride", "no channels", "filters", "taps", "groups"],
)
def test_a_convolution_and_its_gradients_are_refused(of, x, w, options, limit):
    for call in convolutions(of, x, w, **options):
        with pytest.raises(ValueError, match=limit):
            call()


def test_a_window_larger_than_a_slab_is_not_cut_pixel_by_pixel(of):
    for call in convolutions(of, (1, 512, 512, 512, 64), (64, 3, 3, 3, 64), "portable", dilation=100):
        with pytest.raises(rt.UnsupportedError, match=f"{limits.MAX_SLABS:,} slabs"):
            call()


def test_a_data_gradient_is_not_planned_in_millions_of_phases(of):
    *_, data_gradient = convolutions(of, (1, 1, 1, 2**26, 8), (8, 1, 1, 2**25, 8), "portable", stride=2**25)
    with pytest.raises(rt.UnsupportedError, match=f"{limits.MAX_LAUNCHES:,} launches"):
        data_gradient()


def test_what_is_at_a_limit_is_planned(of):
    assert rt.plan(rt.matmul, of(M, 8), of(8, M))
    assert rt.plan(rt.ragged_dot, of(8, 8), of(8, 8), of(limits.MAX_GROUPS, dtype="int32"))
    assert rt.plan(rt.attention, *[of(1, 1, 1, limits.MAX_HEAD)] * 3)
    assert all(call() for call in convolutions(of, (2**15, 64, 64, 64, 8), (8, 3, 3, 3, 8), padding=1))


def test_a_result_within_the_limits_that_does_not_fit_is_out_of_memory(of, device):
    if device.backend == "cpu":
        pytest.skip("the host may promise more memory than it has")
    with pytest.raises(rt.OutOfMemoryError, match=f"{2 * M * M:,} bytes"):
        rt.matmul(of(M, 8), of(8, M))


def test_the_manual_states_every_limit():
    page = (ROOT / "docs" / "limits.md").read_text()
    stated = {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}
    assert [name for name, value in stated.items() if f"{value:,}" not in page] == []
