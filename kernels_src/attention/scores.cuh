// Turns products into scores: the scale, the softcap, the mask and the window. It also has the sinks.
#pragma once

#include "attention/rows.cuh"

using Mask = GPURT_MASK;
constexpr bool kHasMask = GPURT_HAS_MASK, kAddsMask = kHasMask && !is_same<Mask, bool>;
constexpr bool kCaps = GPURT_CAPS, kHasSinks = GPURT_HAS_SINKS;

// Scores are scaled for exp2, except with an additive mask. That may hold the lowest float, which would overflow.
constexpr float kToScore = kAddsMask ? 1 : kLog2E;
GPURT_INLINE float weight_of(float score) { return fast_exp2(kAddsMask ? score * kLog2E : score); }

struct Operands {
  Heads<const T> q, k, v, dout;
  Heads<const Mask> mask;
  int head, value;  // the number of features in q and k, and in v and dout
};

// Turns a product into a score. `checks` may be false where the lengths and the window hide nothing. With a softcap,
// `cap_slope` gets its derivative.
GPURT_INLINE float score_of(float product, const Operands& in, const Sequence& sequence, Query query, int key,
                            bool checks, float& cap_slope) {
  const Problem& problem = sequence.problem;
  float score = product * (problem.scale * kToScore);
  if constexpr (kCaps) {
    float ratio = accurate_tanh(product * (problem.scale * sequence.extras.inverse_softcap));
    score = ratio * (sequence.extras.softcap * kToScore), cap_slope = 1 - ratio * ratio;
  }
  if (checks && !sequence.sees(query.position, key)) return -infinity();
  if constexpr (kHasMask) {
    Mask entry = sequence.row_of(in.mask, query)[key * in.mask.strides[3]];
    return kAddsMask ? score + convert<float>(entry) : convert<float>(entry) > 0 ? score : -infinity();
  } else {
    return score;
  }
}

// Calls use(checks) with a constant, so that the steps inside the window run without the checks.
template <class Use>
GPURT_INLINE void with_checks(bool checks, Use use) {
  if (checks || kHasMask) {
    use(true);
  } else {
    use(false);
  }
}

GPURT_INLINE float sink_of(const Extras& extras, int head) {
  return convert<float>(static_cast<const GPURT_SINK*>(extras.sinks)[head * extras.sink_stride]);
}

// Adds a sink to a row's softmax, whose maximum is not scaled for exp2. Returns the factor that rescales its weights.
GPURT_INLINE float add_sink(float sink, float& row_max, float& sum) {
  float both = max_float(row_max, sink), base = both == -infinity() ? 0 : both;
  float rescale = fast_exp2((row_max - base) * kLog2E);
  row_max = both, sum = sum * rescale + fast_exp2((sink - base) * kLog2E);
  return rescale;
}
