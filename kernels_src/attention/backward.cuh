// The backward pass is two kernels, one for dq and one for dk and dv. Each recomputes the softmax weights. That costs
// seven products where five would do, but it needs no atomics, so the results are deterministic.
//
// An additive mask can be so large that a float32 log-sum-exp loses the logarithm of its row's sum. So with such a
// mask, the dq kernel redoes the softmax, and saves each row's maximum and the inverse of its sum for the other kernel.
#pragma once

#include "attention/main_loop.cuh"

GPURT_INLINE float weight_of(float score, const RowStats& row_stats) {
  float weight = weight_of(score - row_stats.stat * kToScore);
  return kAddsMask ? weight * row_stats.inverse_sum : weight;
}

// Turns the gradient of a weight into that of its score, and zeroes the weight if dropout drops it.
GPURT_INLINE void differentiate(float& weight, float& gradient, const RowStats& row_stats, const Dropout& dropout,
                                int key) {
  bool is_kept = !kDrops || dropout.keeps(row_stats.row_seed, key);
  gradient = weight * ((kDrops ? gradient * (is_kept * dropout.gain) : gradient) - row_stats.delta);
  weight = is_kept ? weight : 0;
}
