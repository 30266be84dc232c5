// What the formats of hopper_widening.cuh have in common.
#pragma once

#include "gpurt/scales.cuh"
#include "ragged_dot/hopper.cuh"

using WeightScales = ScalesOf<Rhs>;

constexpr bool kFoldsScales = is_same<Lhs, bf16>;  // whether a scale's power of two is multiplied into the weights
constexpr int kRoundDepth = larger(kDepth, 128);   // The main loops take this much of k at a time.

// The two columns of the tile for which this thread widens weights.
GPURT_INLINE int own_column(int warpgroup, int which) { return warpgroup * kWgmmaM + Accumulator::m(2 * which); }
