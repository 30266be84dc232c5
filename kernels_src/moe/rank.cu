// Counts each batch's pairs by expert, and writes to `slots` each pair's rank within its sorted batch.
#include "moe/routing.cuh"

using namespace gpurt;

extern "C" __global__ void __launch_bounds__(kBatch) rank(Choices choices, ExpertCounts counts, int* slots) {
  __shared__ Chunk<u32> keys[kBatch / 4];
  u32 first = blockIdx.x * kBatch, pair = first + threadIdx.x, key = choices.expert(pair) * kBatch + threadIdx.x;
  keys[threadIdx.x / 4].items[threadIdx.x % 4] = key;
  __syncthreads();

  u32 chunks = ceil_div(smaller<u32>(choices.pairs - first, kBatch), 4);
  auto keys_below = [&](u32 limit) {
    int count = 0;
#pragma unroll 8
    for (u32 i = 0; i < chunks; ++i) {
      Chunk<u32> four = keys[i];
      for (u32 other : four.items) count += other < limit;
    }
    return count;
  };
  if (pair < choices.pairs) slots[pair] = keys_below(key);
  for (u32 expert = threadIdx.x; expert <= choices.experts; expert += kBatch) {
    counts.below(blockIdx.x, expert) = keys_below(expert * kBatch);
  }
}
