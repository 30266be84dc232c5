// Writes each group's first row, and then the end of the last group, all clipped to `rows`. It runs as one warp.
#include "ragged_dot/sizes.cuh"

using namespace gpurt;

extern "C" __global__ void group_starts(int* starts, GroupSizes sizes, u32 rows) {
  if (lane_index() == 0) starts[0] = 0;
  u32 before = 0;
  for (u32 first = 0; first < u32(sizes.count); first += kWarpSize) {
    u32 group = first + lane_index(), end = running_sum(before, sizes.at(group, rows), rows);
    if (group < u32(sizes.count)) starts[group + 1] = end;
    before = shuffle(end, kWarpSize - 1);
  }
}
