// The online softmax of a thread's two rows, on Hopper.
#pragma once

#include "attention/hopper/masks.cuh"

using Scores = float[kKeys / 2];

struct Scoring {
  float to_cap;       // With a softcap, a product times this is the argument of tanh.
  float to_exponent;  // A product, or that tanh, times this is its weight's logarithm to base 2. It is positive.
};

class OnlineSoftmax {
  // A row's offset follows its maximum only once that is this far ahead, so the accumulator seldom needs rescaling.
  static constexpr float kSlack = 6, kHuge = 0x1p20f;

 public:
  float offsets[2] = {-3e38f, -3e38f}, sums[2] = {};  // A weight is exp2(exponent - offset).

  // `positions` are those of this thread's rows.
  GPURT_INLINE OnlineSoftmax(const Scoring& scoring, const Work& work, const int (&positions)[2])
      : scoring_(scoring), work_(work), positions_(positions), first_inner_(work.low + work.queries - 1),
        last_inner_(smaller(work.high + 1, work.keys) - kKeys) {}

  // Turns a step's products into weights.
  GPURT_INLINE void advance(Scores& scores, int first_key, const KeyMask& mask) {
#pragma unroll
    for (int i = 0; GPURT_CAPS && i < kKeys / 2; ++i) scores[i] = accurate_tanh(scores[i] * scoring_.to_cap);
    hide(scores, first_key, mask.shown());
    float tops[2];
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      float top = fold(scores, own, [](float a, float b) { return fmaxf(a, b); });
      for (int lanes = 1; lanes < 4; lanes *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, lanes));
      tops[own] = top * scoring_.to_exponent;
    }
    bool moves[2] = {tops[0] > offsets[0] + kSlack, tops[1] > offsets[1] + kSlack};
    float to_exponent = scoring_.to_exponent;
    has_moved_ = __any_sync(~0u, moves[0] || moves[1] || is_huge_);
    if (has_moved_) {
#pragma unroll
      for (int own = 0; own < 2; ++own) {
        factors_[own] = moves[own] ? fast_exp2(offsets[own] - tops[own]) : 1;
        sums[own] *= factors_[own];
        if (moves[own]) offsets[own] = tops[own], is_huge_ |= fabsf(tops[own]) > kHuge;
      }
      // A huge offset's rounding error would overflow a weight, unless the exponents are rounded alike.
      if (__any_sync(~0u, is_huge_)) {
#pragma unroll
        for (float& score : scores) score = __fmul_rn(score, scoring_.to_exponent);
        to_exponent = 1;
      }
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i] = fast_exp2(fmaf(scores[i], to_exponent, -offsets[i / 2 % 2]));
#pragma unroll
    for (int own = 0; own < 2; ++own) sums[own] += fold(scores, own, [](float a, float b) { return a + b; });
  }

  // Brings an accumulator to the offsets of the latest step.
  template <int kCount>
  GPURT_INLINE void rescale(float (&acc)[kCount]) const {
    if (!has_moved_) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) acc[i] *= factors_[i / 2 % 2];
  }

 private:
  // Combines this thread's scores of one row, in two chains that hide each other's latency.
  template <class Combine>
  static GPURT_INLINE float fold(const Scores& scores, int own, Combine combine) {
    float even = scores[2 * own], odd = scores[2 * own + 1];
#pragma unroll
    for (int i = 4 + 2 * own; i < kKeys / 2; i += 4) even = combine(even, scores[i]), odd = combine(odd, scores[i + 1]);
    return combine(even, odd);
  }

  GPURT_INLINE void hide(Scores& scores, int first_key, KeyBits shown) const {
    bool is_inner = first_key >= first_inner_ && first_key <= last_inner_;
    if (is_inner && (!(kPaged || GPURT_HAS_MASK) || __all_sync(~0u, shown == kAllKeys))) return;
    KeyBits seen[2];
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      int begin = work_.low + positions_[own], end = smaller(work_.high + positions_[own] + 1, work_.keys);
      seen[own] = shown & keys_below(end - first_key) & ~keys_below(begin - first_key);
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (!(seen[i / 2 % 2] >> (i / 4 * 2 + i % 2) & 1)) scores[i] = -infinity();
    }
  }

  const Scoring& scoring_;
  const Work& work_;
  const int (&positions_)[2];
  int first_inner_, last_inner_;  // the bounds of a step's first key, if every query sees all its keys
  float factors_[2];
  bool has_moved_, is_huge_ = false;
};
