// Clips running totals that the host has not seen, and raises each to the largest before it. No two packed sequences
// then overlap. A block is one warp, and takes one side: the queries or the keys.
#include "attention/problem.cuh"

extern "C" __global__ void order_totals(int* out, Lengths queries, Lengths keys, u32 count) {
  Lengths given = blockIdx.x == 0 ? queries : keys;
  int before = 0;
  for (u32 first = 0; first < count; first += kWarpSize) {
    u32 index = first + lane_index();
    int total = larger(index < count ? given.of(index) : 0, before);
    for (int distance = 1; distance < kWarpSize; distance *= 2) total = larger(total, shuffle_up(total, distance));
    if (index < count) out[u64(blockIdx.x) * count + index] = total;
    before = shuffle(total, kWarpSize - 1);
  }
}
