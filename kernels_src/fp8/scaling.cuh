// The arithmetic of quantization, which gpurt/ops/fp8/host.py repeats in NumPy.
#pragma once

#include "gpurt/elementwise.cuh"

namespace gpurt {

template <class Fp8>
GPURT_INLINE float scale_for(u32 largest_magnitude) {
  float scale = bit_cast<float>(largest_magnitude) / Fp8{Fp8::kLargest}.widen();
  return scale == 0 ? 1 : scale;
}

template <class Fp8, class T, int kCount, class Scale>
GPURT_INLINE Vector<Fp8, kCount> quantize(const Vector<T, kCount>& values, Scale scale_of) {
  auto quotient = [&](int i) { return convert<float>(values.items[i]) / scale_of(i); };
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
