// A stable sort of the (token, choice) pairs by expert, in two launches and without atomics.
// rank.cu sorts each batch of pairs on its own, and place.cu merges the batches.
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

}  // namespace gpurt
