import numpy as np
import pytest

import gpurt as rt


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"dilation": (1, 3, 1)},
            ValueError,
            r"in height, the padded input is 0 \+ 5 \+ 0 = 5, but .* 3 \* \(3 - 1\) \+ 1 = 7",
        ),
        ({"x": ones(4, 5, 6, 2)}, ValueError, "each needs five axes"),
        ({"x": ones(1, 0, 5, 6, 2), "padding": 2}, ValueError, "in depth, x has 0 elements"),
        ({"layout": "NCDHW"}, ValueError, "x has 4 channels in layout NCDHW, but w takes 3"),
        ({"layout": "NHWC"}, ValueError, "layout"),
        ({"groups": 3}, ValueError, "divisor of w's 8 filters"),
        ({"groups": 2}, ValueError, "takes 2 in each of 2 group"),
        ({"stride": 0}, ValueError, "stride is 0"),
        ({"stride": (1, 1)}, ValueError, "one or three integers"),
        ({"stride": 1.5}, TypeError, "stride"),
        ({"padding": -1}, ValueError, "none negative"),
        ({"padding": (1, 1)}, ValueError, "three integers"),
        ({"padding": 2**31}, ValueError, "the limit is"),
        ({"padding": "full"}, ValueError, "same, valid"),
        ({"padding_mode": "circular"}, ValueError, "zeros, replicate"),
        ({"padding_mode": ("zeros", "reflect")}, ValueError, "one name or three"),
        ({"padding": (0, (0, 5), 0), "padding_mode": "reflect"}, ValueError, r"in height, .* \(0, 5\), but to reflect"),
        ({"upsample": 0}, ValueError, "upsample is 0"),
        ({"upsample": 1.5}, TypeError, "upsample"),
        ({"upsample": 2**30}, ValueError, "the limit is"),
        ({"history": ones(1, 2, 5, 6, 2), "upsample": 2}, ValueError, r"must be \(1, frames, 10, 12, 2\)"),
        ({"history": ones(5, 6, 2)}, ValueError, "history has shape"),
        ({"history": ones(1, 2, 5, 6, 2, dtype=np.float16)}, TypeError, "x is float32 but history is float16"),
        ({"activation": "tanh"}, ValueError, "relu, gelu, silu"),
        ({"w": ones(8, 3, 3, 3, 2, dtype=np.float16)}, TypeError, "x is float32 but w is float16"),
        ({"bias": ones(1, 8)}, ValueError, r"must be \(8,\)"),
        ({"residual": ones(8)}, ValueError, r"must be \(1, 2, 3, 4, 8\)"),
        ({"out": ones(1, 8, 2, 3, 4)}, ValueError, "out has shape"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=f"conv3d: .*{message}"):
        rt.conv3d(**{"x": ones(1, 4, 5, 6, 2), "w": ones(8, 3, 3, 3, 2), **changes})


def test_a_plan_takes_other_sizes():
    plan = rt.plan(rt.conv3d, ones(1, 4, 5, 6, 2), ones(8, 3, 3, 3, 2), padding="same")
    assert plan(ones(2, 3, 3, 3, 2), ones(8, 3, 3, 3, 2)).numpy()[1, 1, 1, 1, 7] == 54


@pytest.mark.parametrize("option", ["activation", "upsample", "history", "strides"])
def test_a_plan_names_the_op_when_an_option_is_unknown(option):
    ones = np.ones((1, 1, 1, 1, 1), np.float32)
    with pytest.raises(TypeError, match=rf"^conv3d_backward_data\(\) got an unexpected keyword argument '{option}'"):
        rt.plan(rt.conv3d_backward_data, ones, ones, ones.shape, **{option: None})
