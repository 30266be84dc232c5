// The arithmetic of quantization, which gpurt/ops/quantize/reference.py repeats in NumPy.
#pragma once

#include "gpurt/elementwise.cuh"

namespace gpurt {

template <class Fp8>
GPURT_INLINE float scale_for(u32 largest_magnitude) {
  float scale = bit_cast<float>(largest_magnitude) / Fp8{Fp8::kLargest}.widen();
  return scale == 0 ? 1 : scale;
}

// Divides a block's values by its own scale. One correction of the product with the reciprocal gives
// the rounded quotient, in a third of the instructions, as long as nothing overflows or underflows.
struct Reciprocal {
  float scale, inverse;

  GPURT_INLINE explicit Reciprocal(float scale) : scale(scale), inverse(1 / scale) {}

  GPURT_INLINE bool is_exact() const { return scale > 0x1p-60f && scale < 0x1p60f; }
  GPURT_INLINE float times(float x) const {
    float guess = x * inverse;
    return fmaf(-fmaf(scale, guess, -x), inverse, guess);  // these signs keep that of a zero
  }
};

// divide(value, i) gives the i-th quotient.
template <class Fp8, class T, int kCount, class Divide>
GPURT_INLINE Vector<Fp8, kCount> quantize(const Vector<T, kCount>& values, Divide divide) {
  auto quotient = [&](int i) { return divide(convert<float>(values.items[i]), i); };
  if constexpr (kCount == 1) {
    return {Fp8::saturate(quotient(0))};
  } else {
    Vector<Vector<Fp8, 2>, kCount / 2> pairs;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) pairs.items[i] = saturate_pair<Fp8>(quotient(2 * i), quotient(2 * i + 1));
    return bit_cast<Vector<Fp8, kCount>>(pairs);
  }
}

}  // namespace gpurt
