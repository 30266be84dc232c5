// Adds up the shares of the tiles that gradient.cu split, in a fixed order. A block takes one strip.
#include "conv3d/hopper/gradient.cuh"

extern "C" __global__ void __launch_bounds__(kWarpgroupThreads) add_shares(const __grid_constant__ Problem problem) {
  const Strip* strip = problem.shares + blockIdx.x;
  float total[4] = {};
#pragma unroll 16
  for (u32 split = 0; split < problem.splits; ++split, strip += problem.shared_tiles.value * kTileStrips) {
    Chunk<float> share = (*strip)[threadIdx.x];
#pragma unroll
    for (int i = 0; i < 4; ++i) total[i] += share.items[i];
  }
  Tile tile = problem.tile(problem.whole_tiles + blockIdx.x / kTileStrips);
  UnitWriter(problem, tile, blockIdx.x % kTileStrips / kUnitStrips).write(blockIdx.x % kUnitStrips, total);
}
