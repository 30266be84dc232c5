"""Views are held against NumPy's own."""

import numpy as np
import pytest

import gpurt as rt
from gpurt import layout


def random_key(rng, shape):
    def item(extent):
        if extent and rng.random() < 0.2:
            return int(rng.integers(-extent, extent))
        ends = [None if rng.random() < 0.6 else int(rng.integers(-extent - 1, extent + 2)) for _ in range(2)]
        return slice(*ends, int(rng.choice([1, 1, 1, 2, -1, -3])))

    key = [item(extent) for extent in shape]
    cut = int(rng.integers(len(key) + 1))
    key[cut : cut + int(rng.integers(2))] = [Ellipsis]
    key.insert(int(rng.integers(len(key) + 1)), None)
    return tuple(key)


def random_factors(rng, size):
    factors = []
    while size > 1:
        factors.append(int(rng.choice([d for d in range(1, size + 1) if size % d == 0])))
        size //= factors[-1]
    return factors if size else [0, 3]


def test_slices_transposes_and_reshapes_match_numpy():
    rng = np.random.default_rng(0)
    for _ in range(1500):
        shape = rng.integers(1, 7, rng.integers(0, 5))
        base = np.arange(shape.prod(), dtype=np.int32).reshape(shape)
        key = random_key(rng, base.shape)
        axes = rng.permutation(base[key].ndim)
        expected, array = base[key].transpose(axes), rt.asarray(base)[key].transpose(axes)
        np.testing.assert_array_equal(array.numpy(), expected, strict=True)
        assert not layout.may_repeat(array.shape, array.strides, 4)

        target = random_factors(rng, expected.size)
        reshaped = array.reshape(target)
        np.testing.assert_array_equal(reshaped.numpy(), expected.reshape(target), strict=True)
        assert np.shares_memory(np.asarray(reshaped), base) == np.shares_memory(expected.reshape(target), base)


@pytest.mark.parametrize(
    ("view", "error", "message"),
    [
        (lambda a: a[2], IndexError, "outside axis 0"),
        (lambda a: a[0, 0, 0], IndexError, "too many"),
        (lambda a: a[[0, 1]], TypeError, "not list"),
        (lambda a: a[np.array([0, 1])], TypeError, "not ndarray"),
        (lambda a: a[True], TypeError, "not bool"),
        (lambda a: a[::0], ValueError, "zero"),
        (lambda a: a.reshape(4, -1), ValueError, "6 elements"),
        (lambda a: a.reshape(-2, -3), ValueError, "6 elements"),
        (lambda a: a.transpose(0, 0), ValueError, "permutation"),
        (lambda a: a[0].mT, ValueError, "two axes"),
    ],
)
def test_bad_views_are_refused(view, error, message):
    with pytest.raises(error, match=message):
        view(rt.zeros((2, 3), "float32", "cpu"))
