// The activation and its derivative, in few enough instructions to keep up with memory.
#pragma once

#include "gpurt/activations.cuh"
#include "gpurt/vendor/fast_math.cuh"

namespace gpurt {

constexpr Activation kActivation = Activation::GPURT_ACTIVATION;

// SiLU and GELU are both z * sigmoid(kLinear * z + kCubic * z^3).
constexpr bool kIsGelu = kActivation == Activation::gelu, kIsGated = kIsGelu || kActivation == Activation::silu;
constexpr float kLinear = kIsGelu ? 1.5957691216057308 : 1, kCubic = 0.044715 * kLinear;

GPURT_INLINE float gate(float z) {
  constexpr float kLog2e = 1.4426950408889634;
  float exponent = z * (kIsGelu ? fmaf(z * z, -kLog2e * kCubic, -kLog2e * kLinear) : -kLog2e);
  return fast_reciprocal(1 + fast_exp2(exponent));
}

GPURT_INLINE float activated(float z) { return kIsGated ? z * gate(z) : activate<kActivation>(z); }

// The gradient of `z`, given that of activated(z).
GPURT_INLINE float before_activation(float z, float gradient) {
  if constexpr (kIsGated) {
    float open = gate(z), growth = kIsGelu ? z * fmaf(z * z, 3 * kCubic, kLinear) : z;
    return gradient * open * fmaf(growth, 1 - open, 1);
  } else if constexpr (kActivation == Activation::relu) {
    return z <= 0 ? 0 : gradient;
  } else if constexpr (kActivation == Activation::leaky_relu) {
    return z > 0 ? gradient : gradient * float(GPURT_SLOPE);
  } else {
    return gradient;
  }
}

}  // namespace gpurt
