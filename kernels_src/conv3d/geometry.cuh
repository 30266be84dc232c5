// Where a convolution's taps fall. gpurt/ops/conv3d/structs.py packs it.
#pragma once

#include "gpurt/activations.cuh"
#include "gpurt/divisor.cuh"

namespace gpurt {

struct Axis {
  Divisor outputs, taps;
  int size, stride, dilation, before;

  GPURT_INLINE int origin(int output) const { return output * stride - before; }

  // Clamps `at` into the input if the padding replicates. Returns whether it is then inside the input.
  GPURT_INLINE bool apply_padding(int& at) const {
    if (GPURT_REPLICATE) at = clamp(at, 0, size - 1);
    return u32(at) < u32(size);
  }
};

struct Geometry {
  Axis axes[3];  // depth, height, width
};

}  // namespace gpurt
