// Counts each block's pairs by expert, in its own row of `counts`.
#include "moe/routing.cuh"

using namespace gpurt;

extern "C" __global__ void __launch_bounds__(kBatch) count(Choices choices, u32* counts) {
  counts += blockIdx.x * choices.experts;
  for (u32 expert = threadIdx.x; expert < choices.experts; expert += kBatch) counts[expert] = 0;
  __syncthreads();
  Run run(choices.pairs);
#pragma unroll 4
  for (u32 pair = run.begin + threadIdx.x; pair < run.end; pair += kBatch) {
    if (u32 expert = choices.expert(pair); expert < choices.experts) atomicAdd(counts + expert, 1u);
  }
}
