// Reduces the partials of the tiles that gradient.cu split, in a fixed order. A block takes one strip.
#include "conv3d/hopper/gradient.cuh"

extern "C" __global__ void __launch_bounds__(kWarpgroupThreads)
reduce_partials(const __grid_constant__ Problem problem) {
  const Strip* strip = problem.partials + blockIdx.x;
  float total[4] = {};
#pragma unroll 16
  for (u32 split = 0; split < problem.splits; ++split, strip += problem.split_tiles.value * kTileStrips) {
    Chunk<float> partial = (*strip)[threadIdx.x];
#pragma unroll
    for (int i = 0; i < 4; ++i) total[i] += partial.items[i];
  }
  Tile tile = problem.tile(problem.whole_tiles + blockIdx.x / kTileStrips);
  TapGroupWriter(problem, tile, blockIdx.x % kTileStrips / kStripsPerGroup).write(blockIdx.x % kStripsPerGroup, total);
}
