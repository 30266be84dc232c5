// One step of a merge sort of each row's `count` entries. Only the first k of a sorted run are kept.
#pragma once

#include "top_k/rows.cuh"

namespace gpurt {

struct Runs {
  const Entry* from;
  Entry* to;  // null in the last step, which writes the result
  u32 count, k;
  u32 length;  // of a run, a power of two
  u32 blocks;  // for each row

  GPURT_INLINE void write(Rows<Bits> x, Result result, u32 row, u32 place, Entry entry) const {
    if (to) {
      to[u64(row) * count + place] = entry;
    } else {
      result.write(row, place, x[row][entry.index], entry.index);
    }
  }
};

}  // namespace gpurt
