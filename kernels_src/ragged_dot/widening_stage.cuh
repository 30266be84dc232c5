// What the formats of hopper_widening.cuh have in common.
#pragma once

#include "gpurt/scales.cuh"
#include "ragged_dot/hopper.cuh"

using WeightScales = ScalesOf<Rhs>;

constexpr bool kFoldsScales = is_same<Lhs, bf16>;  // whether a scale's power of two is multiplied into the weights
constexpr int kScaleWords = GPURT_SCALE_WORDS;     // for each of a stage's columns
constexpr int kColumnsPerHelper = ceil_div(kColumns, kHelperThreads);

struct WideningStage : Stage {
  u32 scales[kScaleWords][kColumns];
};

// The two columns of the tile for which this thread widens weights.
GPURT_INLINE int own_column(int warpgroup, int which) { return warpgroup * kWgmmaM + Accumulator::m(2 * which); }

// Multiplies two pairs of 16-bit floats, subnormals included.
template <class T>
GPURT_INLINE u32 multiply_pairs(u32 a, u32 b) {
  asm("mul.rn.%2x2 %0, %0, %1;" : "+r"(a) : "r"(b), "C"(kTypeName<T>));
  return a;
}
