// The elements that one block searches: a whole row, or selected groups of a row.
#pragma once

#include "top_k/rows.cuh"

namespace gpurt {

struct AlreadyKeys {
  GPURT_INLINE Key operator()(Key key) const { return key; }
};

template <class T, class ToKey>
struct Candidates {
  static constexpr int kRun = 4, kInFlight = GPURT_IN_FLIGHT;

  Rows<T> rows;
  ToKey to_key;
  u32 row;
  u32 count;                    // including any part of a group that is past the row's end
  const u32* groups = nullptr;  // null for the whole row
  u32 group_bits = 0;

  // Calls `visit` with each of this thread's entries.
  template <class Visit>
  GPURT_INLINE void for_each(Visit visit) const {
#pragma unroll 1
    for (u32 first = threadIdx.x * kRun; first < count; first += blockDim.x * kRun * kInFlight) {
      u32 starts[kInFlight];
      Vector<T, kRun> runs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) starts[i] = index_of(first + i * blockDim.x * kRun);
      rows.read(row, starts, runs);
#pragma unroll
      for (int i = 0; i < kInFlight * kRun; ++i) {
        u32 index = starts[i / kRun] + i % kRun;
        if (index < rows.length) visit(Entry{index, to_key(runs[i / kRun].items[i % kRun])});
      }
    }
  }

  GPURT_INLINE u32 index_of(u32 place) const {
    if (place >= count) return rows.length;
    return groups ? groups[place >> group_bits] << group_bits | (place & ((1 << group_bits) - 1)) : place;
  }
};

}  // namespace gpurt
