// A stable sort of the (token, choice) pairs by expert. sort.cu sorts a single batch. For more, each block takes
// a run of batches: count.cu counts its pairs by expert, and place.cu turns all the counts into slots.
#pragma once

#include "moe/choices.cuh"

namespace gpurt {

constexpr int kBatch = GPURT_BATCH;

// Where the sort's results go. A skipped pair's slot, and an unused slot's token, are -1.
struct Routing {
  int *slots, *tokens, *sizes;  // of each pair, of each slot, and of each expert
};

// The pairs of this block, in whole batches.
struct Run {
  u32 begin, end;

  GPURT_INLINE explicit Run(u32 pairs) {
    u32 each = ceil_div(ceil_div(pairs, kBatch), gridDim.x) * kBatch;
    begin = smaller<u64>(u64(blockIdx.x) * each, pairs), end = begin + smaller(each, pairs - begin);
  }
};

// A value from each thread of a block, in shared memory.
struct Values {
  Chunk<u32> chunks[kBatch / 4];

  GPURT_INLINE void share(u32 mine) {
    __syncthreads();
    chunks[threadIdx.x / 4].items[threadIdx.x % 4] = mine;
    __syncthreads();
  }

  // Calls visit(thread, value) for at least the first `count` threads.
  template <class Visit>
  GPURT_INLINE void for_first(u32 count, Visit visit) const {
#pragma unroll 4
    for (u32 i = 0; i < ceil_div(count, 4); ++i) {
      Chunk<u32> four = chunks[i];
      for (u32 j = 0; j < 4; ++j) visit(4 * i + j, four.items[j]);
    }
  }
};

}  // namespace gpurt
