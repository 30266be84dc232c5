// Sorting networks on keys in registers, the greatest first. Sizes are powers of two.
#pragma once

#include "top_k/order.cuh"

namespace gpurt {

GPURT_INLINE void put_in_order(Key& first, Key& second) {
  Key greater = larger(first, second);
  second = smaller(first, second);
  first = greater;
}

// Batcher's odd-even merge of the two sorted halves of every kStep-th key.
template <int kSize, int kStep = 1>
GPURT_INLINE void merge_halves(Key* keys) {
  if constexpr (2 * kStep < kSize) {
    merge_halves<kSize, 2 * kStep>(keys);
    merge_halves<kSize, 2 * kStep>(keys + kStep);
#pragma unroll
    for (int i = kStep; i + kStep < kSize; i += 2 * kStep) put_in_order(keys[i], keys[i + kStep]);
  } else {
    put_in_order(keys[0], keys[kStep]);
  }
}

template <int kSize>
GPURT_INLINE void sort_keys(Key* keys) {
  if constexpr (kSize > 1) {
    sort_keys<kSize / 2>(keys);
    sort_keys<kSize / 2>(keys + kSize / 2);
    merge_halves<kSize>(keys);
  }
}

template <int kSize>
GPURT_INLINE void sort_bitonic(Key* keys) {
  if constexpr (kSize > 1) {
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) put_in_order(keys[i], keys[i + kSize / 2]);
    sort_bitonic<kSize / 2>(keys);
    sort_bitonic<kSize / 2>(keys + kSize / 2);
  }
}

// Leaves in `best` the greater half of two sorted lists.
template <int kSize>
GPURT_INLINE void keep_best(Key* best, const Key* others) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) best[i] = larger(best[i], others[kSize - 1 - i]);
  sort_bitonic<kSize>(best);
}

}  // namespace gpurt
