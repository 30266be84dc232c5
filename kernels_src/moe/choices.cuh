// The router's choices: an expert for each (token, choice) pair. The host has not validated them.
#pragma once

#include "gpurt/integers.cuh"

namespace gpurt {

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

}  // namespace gpurt
