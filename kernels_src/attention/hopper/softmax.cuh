// The masks and the online softmax of a thread's two rows, on Hopper.
#pragma once

#include "attention/hopper/schedule.cuh"

using Scores = float[kKeys / 2];

// A bit for each of the keys of a step that this thread has scores of.
using KeyBits = Select<(kKeys > 128), u64, u32>;
constexpr int kOwnKeys = kKeys / 4;
constexpr KeyBits kAllKeys = ~KeyBits{} >> (8 * sizeof(KeyBits) - kOwnKeys);

// Those among the step's first `count` keys.
GPURT_INLINE KeyBits keys_below(int count) {
  int past = clamp(count - lane_index() % 4 * 2, 0, kKeys), own = past / 8 * 2 + smaller(past % 8, 2);
  return own ? kAllKeys >> (kOwnKeys - own) : 0;
}

struct PageTable {
  const void* data;
  i64 batch_stride, stride;
  IntegerType type;
  u32 pages;
  Divisor page_size;
  int unused;

  // Returns `pages` for an entry that is out of range, and for a key past the length, whose entry is not read.
  GPURT_INLINE u32 page_of(const Work& work, u32 key) const {
    if (key >= u32(work.keys)) return pages;
    page_size.divide(key);
    return read_integer(data, type, work.batch * batch_stride + key * stride, pages, pages);
  }
};

// What hides a key from all the queries: a boolean mask, or a page that is out of range. It is read before a step's
// product, and used after it.
class KeyMask {
  static_assert(!(kPaged || GPURT_HAS_MASK) || kOwnKeys <= kWarpSize);

 public:
  GPURT_INLINE KeyMask(const Matrix<const u8>& mask, const PageTable& table, const Work& work, int first_key) {
    int key = first_key + smaller(lane_index(), kOwnKeys - 1) / 2 * 8 + lane_index() % 2;
    if constexpr (kPaged) shown_[0] = table.pages - table.page_of(work, key);
#pragma unroll
    for (int i = 0; GPURT_HAS_MASK && i < 4; ++i) shown_[i] = mask.at(work.batch, smaller(key + 2 * i, work.keys - 1));
  }

  GPURT_INLINE KeyBits shown() const {
    KeyBits bits = kPaged ? __ballot_sync(~0u, shown_[0]) : kAllKeys;
#pragma unroll
    for (int i = 0; GPURT_HAS_MASK && i < 4; ++i) {
      if (u32 theirs = __ballot_sync(~0u, shown_[i]); lane_index() % 4 == i) bits = theirs;
    }
    return bits & kAllKeys;
  }

 private:
  u32 shown_[4];  // Lane j has the j-th key of each thread of a quad.
};

struct Scoring {
  float to_cap;       // With a softcap, a product times this is the argument of tanh.
  float to_exponent;  // A product, or that tanh, times this is its weight's logarithm to base 2. It is positive.
};

class OnlineSoftmax {
  // A row's offset follows its maximum only once that is this far ahead, so the accumulator seldom needs rescaling.
  static constexpr float kSlack = 6;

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
    has_moved_ = __any_sync(~0u, tops[0] > offsets[0] + kSlack || tops[1] > offsets[1] + kSlack);
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      float offset = tops[own] > offsets[own] + kSlack ? tops[own] : offsets[own];
      factors_[own] = fast_exp2(offsets[own] - offset), offsets[own] = offset;
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scoring_.to_exponent, -offsets[i / 2 % 2]));
    }
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      sums[own] = sums[own] * factors_[own] + fold(scores, own, [](float a, float b) { return a + b; });
    }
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
  bool has_moved_;
};
