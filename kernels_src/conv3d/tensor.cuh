// An operand with any strides. gpurt/ops/conv3d/structs.py packs it.
#pragma once

#include "gpurt/divisor.cuh"

namespace gpurt {

// Indexed (sample or filter, depth, height, width, channel).
template <class Element>
struct Tensor {
  Element* data;
  i64 strides[5];

  GPURT_INLINE Element& at(i64 first, i64 d, i64 h, i64 w, i64 channel) const {
    return data[first * strides[0] + d * strides[1] + h * strides[2] + w * strides[3] + channel * strides[4]];
  }
};

// An input, and the frames of history that come before it in depth.
template <class Element>
struct Frames {
  Tensor<Element> history, x;
  int history_frames;
};

// Divisor::divide, for an index that may pass 31 bits.
GPURT_INLINE u32 take_remainder(u64& number, const Divisor& divisor) {
  u64 before = number;
  if (number >> 31) {
    number /= divisor.value;
    return before - number * divisor.value;
  }
  u32 quotient = number, remainder = divisor.divide(quotient);
  number = quotient;
  return remainder;
}

}  // namespace gpurt
