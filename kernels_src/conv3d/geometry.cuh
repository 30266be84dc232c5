// Where a convolution's taps fall. gpurt/ops/conv3d/structs.py packs it.
#pragma once

#include "gpurt/activations.cuh"
#include "gpurt/divisor.cuh"

namespace gpurt {

enum class Padding { zeros, replicate, reflect };

constexpr Padding kDepthPadding = Padding::GPURT_DEPTH_PADDING, kHeightPadding = Padding::GPURT_HEIGHT_PADDING;
constexpr Padding kWidthPadding = Padding::GPURT_WIDTH_PADDING;

GPURT_CONSTEXPR Padding padding_of(int axis) {
  return axis == 0 ? kDepthPadding : axis == 1 ? kHeightPadding : kWidthPadding;
}

struct Axis {
  Divisor outputs, taps;
  int size, stride, dilation, before;

  GPURT_INLINE int origin(int output) const { return output * stride - before; }

  // Moves `at` to the input that the padding copies, if any. Returns whether it is then inside the input.
  GPURT_INLINE bool apply_padding(Padding mode, int& at) const {
    if (mode == Padding::replicate) at = clamp(at, 0, size - 1);
    if (mode == Padding::reflect) {
      u32 distance = at < 0 ? -u32(at) : at;
      at = smaller(distance, 2 * u32(size - 1) - distance);  // Both lie outside if one reflection is not enough.
    }
    return u32(at) < u32(size);
  }
};

struct Geometry {
  Axis axes[3];  // depth, height, width
};

}  // namespace gpurt
