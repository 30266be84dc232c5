// The backward pass is two kernels, one for dq and one for dk and dv. Each works the weights out again, which
// costs seven products where five would do, but no sum needs an atomic and so the results never vary.
//
// An added mask can be so large that a float32 stat loses the logarithm of its row's sum. So with one, the dq kernel
// takes the softmax again, and leaves each row's largest score and the inverse of its sum for the other kernel.
#pragma once

#include "attention/sweep.cuh"

GPURT_INLINE float weight_of(float score, const RowFacts& facts) {
  float weight = weight_of(score - facts.stat * kToScore);
  return kAddsMask ? weight * facts.inverse_sum : weight;
}

// Turns the gradient of a weight into that of its score, and zeroes the weight if dropout drops it.
GPURT_INLINE void differentiate(float& weight, float& gradient, const RowFacts& facts, const Dropout& dropout, int key) {
  bool is_kept = !kDrops || dropout.keeps(facts.noise, key);
  gradient = weight * ((kDrops ? gradient * (is_kept * dropout.gain) : gradient) - facts.delta);
  weight = is_kept ? weight : 0;
}
