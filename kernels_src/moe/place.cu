// Gives each pair its slot. A block's row of `cursors` holds the slot of its next pair for each expert.
#include "moe/routing.cuh"

using namespace gpurt;

// The slots are in the order of the experts, and within an expert, of the blocks. Returns how many are used.
GPURT_INLINE u32 start_cursors(u32 experts, const u32* counts, u32* cursors, int* sizes, Values& shared) {
  u32 used = 0;
  for (u32 first = 0; first < experts; first += kBatch) {
    u32 expert = first + threadIdx.x, size = 0, cursor = used;
#pragma unroll 16
    for (u32 block = 0; block < (expert < experts ? gridDim.x : 0); ++block) {
      u32 count = counts[block * experts + expert];
      size += count, cursor += block < blockIdx.x ? count : 0;
    }
    shared.share(size);
    shared.for_first(smaller<u32>(experts - first, kBatch), [&](u32 thread, u32 theirs) {
      used += theirs, cursor += thread < threadIdx.x ? theirs : 0;
    });
    if (expert < experts) cursors[expert] = cursor;
    if (expert < experts && blockIdx.x == 0) sizes[expert] = size;
  }
  return used;
}

extern "C" __global__ void __launch_bounds__(kBatch)
place(Choices choices, const u32* counts, u32* cursors, Routing routing) {
  __shared__ Values shared;
  cursors += blockIdx.x * choices.experts;
  Run run(choices.pairs);
  u32 next = choices.expert(run.begin + threadIdx.x);
  u32 used = start_cursors(choices.experts, counts, cursors, routing.sizes, shared);
  for (u32 first = run.begin; first < run.end; first += kBatch) {
    u32 pair = first + threadIdx.x, expert = next, earlier = 0;
    bool is_used = expert < choices.experts;
    next = choices.expert(pair + kBatch);
    shared.share(expert);
    u32 cursor = is_used ? cursors[expert] : 0;
    shared.for_first(threadIdx.x, [&](u32 thread, u32 theirs) { earlier += theirs == expert && thread < threadIdx.x; });
    if (pair < run.end) routing.slots[pair] = is_used ? int(cursor + earlier) : -1;
    if (pair < run.end && pair >= used) routing.tokens[pair] = -1;
    if (is_used) routing.tokens[cursor + earlier] = pair / choices.per_token;
    __syncthreads();
    if (is_used) atomicAdd(cursors + expert, 1u);
  }
}
