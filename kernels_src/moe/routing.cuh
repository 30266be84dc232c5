// A stable sort of the (token, choice) pairs by expert, without atomics.
// rank.cu sorts each batch of pairs on its own, and place.cu merges the batches. It ranks a lone batch itself.
#pragma once

#include "gpurt/integers.cuh"
#include "gpurt/prelude.cuh"

namespace gpurt {

constexpr int kBatch = GPURT_BATCH;

struct Choices {
  const void* data;
  i64 token_stride, choice_stride;
  IntegerType type;
  u32 per_token, pairs, experts;

  // A pair that is skipped or out of range gets the index `experts`, so that it sorts last.
  GPURT_INLINE u32 expert(u32 pair) const {
    if (pair >= pairs) return experts;
    return read_integer(data, type, pair / per_token * token_stride + pair % per_token * choice_stride, experts,
                        experts);
  }
};

// Prefix counts: for each batch, and each e up to the number of experts, how many of its pairs have an expert below e.
struct ExpertCounts {
  int* counts;
  i64 batch_stride;

  GPURT_INLINE int& below(u32 batch, u32 expert) const { return counts[batch * batch_stride + expert]; }
};

// Counts a batch's pairs by expert, and writes to `slots` each pair's rank within the sorted batch.
GPURT_INLINE void rank_batch(Choices choices, ExpertCounts counts, int* slots) {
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

}  // namespace gpurt
