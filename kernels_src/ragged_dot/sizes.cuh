// Group sizes on the device. The host has not validated them, so kernels clamp them.
#pragma once

#include "gpurt/integers.cuh"
#include "gpurt/prelude.cuh"

namespace gpurt {

struct GroupSizes {
  const void* data;  // If it is null there is one group, whose size is `stride`. That saves a launch.
  i64 stride;        // in elements
  int count;
  IntegerType type;

  // There must be at least one group.
  GPURT_INLINE u32 at(u32 group, u32 limit) const {
    u32 size = data ? read_integer(data, type, smaller<u32>(group, count - 1) * stride, 0, limit) : stride;
    return group < u32(count) ? size : 0;
  }
};

// A warp's inclusive prefix sum of `mine`, added to `before`. Saturating at `limit` both clips the groups and rules out
// overflow.
GPURT_INLINE u32 running_sum(u32 before, u32 mine, u32 limit) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    u32 theirs = shuffle_up(mine, distance);
    if (lane_index() >= distance) mine = smaller(mine + theirs, limit);
  }
  return smaller(before + mine, limit);
}

}  // namespace gpurt
