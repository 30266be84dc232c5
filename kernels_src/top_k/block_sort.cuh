// A block's sort of entries in shared memory.
#pragma once

#include "top_k/order.cuh"

namespace gpurt {

constexpr u32 kMaxRankedByCounting = 192;  // up to this, comparing all pairs beats a network's barriers

// A bitonic network whose exchanges all point one way, so that entries past `count` need not exist.
GPURT_INLINE void sort_in_place(Entry* entries, u32 count) {
#pragma unroll 1
  for (u32 half = 1; half < count; half *= 2) {
#pragma unroll 1
    for (u32 distance = half; distance; distance /= 2) {
      u32 flipped = distance == half ? 2 * half - 1 : distance;
#pragma unroll 1
      for (u32 pair = threadIdx.x;; pair += blockDim.x) {
        u32 low = pair + (pair & -distance), high = low ^ flipped;
        if (low >= count) break;
        if (high >= count) continue;
        Entry first = entries[low], second = entries[high];
        if (second.precedes(first)) entries[low] = second, entries[high] = first;
      }
      __syncthreads();
    }
  }
}

// Calls emit(rank, entry) for the first k entries in sorted order.
template <class Emit>
GPURT_INLINE void emit_sorted(Entry* entries, u32 count, u32 k, Emit emit) {
  bool counts = count <= kMaxRankedByCounting;
  if (!counts) sort_in_place(entries, count);
#pragma unroll 1
  for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
    Entry mine = entries[i];
    u32 rank = counts ? 0 : i;
#pragma unroll 8
    for (u32 other = 0; other < (counts ? count : 0); ++other) rank += entries[other].precedes(mine);
    if (rank < k) emit(rank, mine);
  }
}

}  // namespace gpurt
