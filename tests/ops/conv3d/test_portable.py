"""The tilings and the ways to find a tap, which the default choice for a small problem does not all reach."""

import pytest
from convolutions import check_gradients, reference
from matmul_support import assert_close, sum_error
from support import BF16, normal, poisoned

import gpurt as rt
from gpurt.ops.conv3d import portable
from gpurt.ops.conv3d.problem import describe


def check(device, x_shape, w_shape, runners, **options):
    values = normal(x_shape, BF16), normal(w_shape, BF16, 1), normal(w_shape[0], BF16, 2)
    expected = reference(*values, **options)
    problem, operands = describe(*(rt.asarray(each, device=device) for each in values), **options)
    for runner in runners(problem):
        out = poisoned(expected.shape, BF16, device)
        runner(operands, out.internal, device.stream().internal)
        assert_close(out, expected, 1.2 * sum_error(values[1][0].size))


@pytest.mark.parametrize("filters", [3, 72, 184])
@pytest.mark.parametrize("few_tiles", [False, True])
def test_every_candidate(chip, monkeypatch, filters, few_tiles):
    tilings = portable.tilings
    monkeypatch.setattr(portable, "tilings", lambda *given: tilings(*given[:-1], few_tiles))
    check(
        chip,
        (2, 3, 5, 9, 48),
        (2 * filters, 2, 3, 2, 24),
        portable.PORTABLE.runners,
        padding=[(1, 0), (1, 1), (0, 1)],
        groups=2,
    )


@pytest.mark.parametrize("taps", [(29, 1, 1), (1, 1, 29), (2, 27, 2), (1, 1, 30), (33, 2, 1)])
def test_filters_either_side_of_the_limit_of_the_masks(chip, taps):
    padding = [(count - 1, count - 1) for count in taps]
    check(
        chip,
        (2, 2, 3, 4, 8),
        (8, *taps, 8),
        lambda problem: [next(portable.PORTABLE.runners(problem))],
        padding=padding,
    )


@pytest.mark.parametrize(
    ("filters", "taps", "dilation"),
    [(88, (2, 3, 2), 1), (120, (2, 3, 2), (1, 2, 3)), (8, (1, 1, 29), 1), (8, (1, 30, 1), 1)],
)
def test_the_weight_gradients_tilings_and_masks(chip, filters, taps, dilation):
    options = {"padding": [(count, count - 1) for count in taps], "dilation": dilation, "groups": 2}
    check_gradients((chip, "portable"), (2, 2, 3, 5, 16), (2 * filters, *taps, 8), **options)
