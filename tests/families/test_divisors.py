import numpy as np

import gpurt as rt
from gpurt.families.structs import Divisor

LIMIT = 2**31 - 1
VALUES = sorted({*range(1, 70), *(2**bits + step for bits in range(2, 31) for step in (-1, 0, 1)), 641, 6700417, LIMIT})

DIVIDE = """#include "gpurt/divisor.cuh"
extern "C" __global__ void divide(unsigned* cases, int count) {
  for (unsigned* at = cases + 5 * threadIdx.x; at < cases + 5 * count; at += 5 * blockDim.x) {
    at[4] = gpurt::Divisor{at[0], at[1], at[2]}.divide(at[3]);
  }
}"""


def boundaries():
    """The error is largest just below the last multiple."""
    for value in VALUES:
        for multiple in (value, LIMIT // value * value):
            yield from ((value, number) for number in (0, multiple - 1, multiple, min(multiple + 1, LIMIT), LIMIT))


def test_on_the_host():
    for value, number in boundaries():
        divisor = Divisor.of(value)
        assert divisor.multiplier < 2**32
        assert number * divisor.multiplier >> divisor.shift == number // value


def test_on_the_device(device):
    cases = rt.asarray(
        np.array([(*Divisor.of(value), number, LIMIT) for value, number in boundaries()], np.uint32), device=device
    )
    rt.compile(DIVIDE, device=device)["divide"].launch(1, 64, cases, len(cases))
    assert cases.numpy()[:, 3:].tolist() == [list(divmod(number, value)) for value, number in boundaries()]
