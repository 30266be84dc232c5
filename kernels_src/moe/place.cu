// Writes each pair's slot, each slot's token, and each expert's size. Skipped pairs and unused slots get -1.
#include "moe/routing.cuh"

using namespace gpurt;

extern "C" __global__ void __launch_bounds__(kBatch)
place(Choices choices, ExpertCounts counts, int* slots, int* tokens, int* sizes) {
  if (gridDim.x == 1) {
    rank_batch(choices, counts, slots);
    __syncthreads();
  }
  // Within one expert, the pairs of earlier batches come before those of this batch.
  auto sum_over_batches = [&](u32 expert, u32 earlier) {
    int count = 0;
#pragma unroll 16
    for (u32 batch = 0; batch < gridDim.x; ++batch) count += counts.below(batch, expert + (batch < earlier));
    return count;
  };
  u32 pair = blockIdx.x * kBatch + threadIdx.x, expert = choices.expert(pair);
  if (pair < choices.pairs) {
    int slot = expert < choices.experts
                   ? sum_over_batches(expert, blockIdx.x) - counts.below(blockIdx.x, expert) + slots[pair]
                   : -1;
    slots[pair] = slot;
    if (slot >= 0) tokens[slot] = pair / choices.per_token;
    if (int(pair) >= sum_over_batches(choices.experts, 0)) tokens[pair] = -1;
  }
  for (u32 e = threadIdx.x * gridDim.x + blockIdx.x; e < choices.experts; e += gridDim.x * kBatch) {
    sizes[e] = sum_over_batches(e, gridDim.x) - sum_over_batches(e, 0);
  }
}
