// The backward pass is two kernels, one for dq and one for dk and dv. Each works the weights out again, which
// costs seven products where five would do, but no sum needs an atomic and so the results never vary.
#pragma once

#include "attention/sweep.cuh"

// Turns a score into its weight, without dropout's gain, and the gradient of that weight into the score's.
GPURT_INLINE void differentiate(float& score, float& gradient, const RowFacts& facts, const Dropout& dropout, int key) {
  float weight = weight_of(score - facts.stat * kToScore);
  bool is_kept = !kDrops || dropout.keeps(facts.noise, key);
  score = is_kept ? weight : 0;
  gradient = weight * ((kDrops ? gradient * (is_kept * dropout.gain) : gradient) - facts.delta);
}
