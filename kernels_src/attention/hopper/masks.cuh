// Which keys of a step a thread's rows may see, on Hopper.
#pragma once

#include "attention/hopper/schedule.cuh"

// A bit for each of the keys of a step that this thread has scores of.
using KeyBits = Select<(kKeys > 128), u64, u32>;
constexpr int kOwnKeys = kKeys / 4;
constexpr KeyBits kAllKeys = ~KeyBits{} >> (8 * sizeof(KeyBits) - kOwnKeys);

// Those among the step's first `count` keys.
GPURT_INLINE KeyBits keys_below(int count) {
  int past = clamp(count - lane_index() % 4 * 2, 0, kKeys), own = past / 8 * 2 + smaller(past % 8, 2);
  return own ? kAllKeys >> (kOwnKeys - own) : 0;
}

// What hides a key from all the queries: a boolean mask, or a page that is out of range. It is read before a step's
// product, and used after it.
class KeyMask {
  static_assert(!(kPaged || GPURT_HAS_MASK) || kOwnKeys <= kWarpSize);

 public:
  GPURT_INLINE KeyMask(const Matrix<const u8>& mask, const PageTable& table, const Work& work, int first_key) {
    int key = first_key + smaller(lane_index(), kOwnKeys - 1) / 2 * 8 + lane_index() % 2;
    if constexpr (kPaged) shown_[0] = table.pages - page_of(table, work, key);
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
