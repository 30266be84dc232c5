// Activation functions. Each propagates NaN.
#pragma once

#include "gpurt/numbers.cuh"

#ifndef GPURT_SLOPE
#define GPURT_SLOPE 0  // Only leaky_relu has one.
#endif

namespace gpurt {

enum class Activation { none, relu, gelu, silu, leaky_relu };

GPURT_INLINE float exponential(float x) { return expf(x); }
GPURT_INLINE double exponential(double x) { return exp(x); }

template <Activation kKind, class T>
GPURT_INLINE T activate(T x) {
  if constexpr (kKind == Activation::relu) {
    return x < 0 ? 0 : x;
  } else if constexpr (kKind == Activation::gelu) {
    // The tanh approximation, as cuBLASLt and hipBLASLt use, rearranged to avoid cancellation.
    constexpr T kTwiceRoot = 1.5957691216057308;  // 2 sqrt(2 / pi)
    return x / (1 + exponential(-kTwiceRoot * (x + T(0.044715) * x * x * x)));
  } else if constexpr (kKind == Activation::silu) {
    return x / (1 + exponential(-x));
  } else if constexpr (kKind == Activation::leaky_relu) {
    return x > 0 ? x : x * T(GPURT_SLOPE);
  } else {
    return x;
  }
}

}  // namespace gpurt
