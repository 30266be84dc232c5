// The arithmetic of quantization, which gpurt/ops/quantize/reference.py repeats in NumPy.
#pragma once

#include "gpurt/elementwise.cuh"

namespace gpurt {

template <class Fp8>
GPURT_INLINE float scale_for(u32 amax_bits) {
  float scale = bit_cast<float>(amax_bits) / Fp8{Fp8::kLargest}.widen();
  return scale == 0 ? 1 : scale;
}

// quotient(value, i) divides the i-th value.
template <class Fp8, class T, int kCount, class Quotient>
GPURT_INLINE Vector<Fp8, kCount> quantize(const Vector<T, kCount>& values, Quotient quotient) {
  auto divided = [&](int i) { return quotient(convert<float>(values.items[i]), i); };
  if constexpr (kCount == 1) {
    return {Fp8::saturate(divided(0))};
  } else {
    Vector<Vector<Fp8, 2>, kCount / 2> pairs;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) pairs.items[i] = saturate_pair<Fp8>(divided(2 * i), divided(2 * i + 1));
    return bit_cast<Vector<Fp8, kCount>>(pairs);
  }
}

// Quantizes values that share a scale. One correction of the product with the reciprocal gives the rounded
// quotient in half the instructions, as long as nothing overflows or underflows.
class SharedScale {
 public:
  GPURT_INLINE explicit SharedScale(float scale) : scale_(scale), inverse_(1 / scale) {}

  // kFound says that the scale was computed from these values. Otherwise they may be far larger than it allows.
  template <class Fp8, bool kFound, class T, int kCount>
  GPURT_INLINE Vector<Fp8, kCount> quantized(const Vector<T, kCount>& values) const {
    if (!(scale_ > 0x1p-60f && scale_ < 0x1p60f)) {
      return quantize<Fp8>(values, [&](float x, int) { return x / scale_; });
    }
    return quantize<Fp8>(values, [&](float x, int) {
      float guess = x * inverse_;
      float quotient = fmaf(-fmaf(scale_, guess, -x), inverse_, guess);  // this form keeps the sign of a zero
      return kFound || fabsf(guess) < 0x1p20f ? quotient : guess;
    });
  }

 private:
  float scale_, inverse_;
};

}  // namespace gpurt
