// Sorts a single batch of pairs. A pair's slot is the number of pairs that sort before it.
#include "moe/routing.cuh"

using namespace gpurt;

extern "C" __global__ void __launch_bounds__(kBatch) sort(Choices choices, Routing routing) {
  __shared__ Values keys;
  u32 pair = threadIdx.x, expert = choices.expert(pair), key = expert * kBatch + pair;
  keys.share(key);
  if (pair < choices.pairs) {
    int slot = 0;
    keys.for_first(choices.pairs, [&](u32, u32 other) { slot += other < key; });
    bool is_used = expert < choices.experts;
    routing.slots[pair] = is_used ? slot : -1;
    routing.tokens[slot] = is_used ? int(pair / choices.per_token) : -1;
  }
  // The last threads count first, since the first ones have the pairs.
  for (u32 counted = kBatch - 1 - threadIdx.x; counted < choices.experts; counted += kBatch) {
    int size = 0;
    keys.for_first(choices.pairs, [&](u32, u32 other) { size += other / kBatch == counted; });
    routing.sizes[counted] = size;
  }
}
