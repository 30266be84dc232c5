// Overwrites a buffer that is larger than the L2 cache, so that the next kernel finds none of its data there.
#include "gpurt/prelude.cuh"

using namespace gpurt;

extern "C" __global__ void evict(Chunk<u32>* chunks, int count) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) chunks[i] = {};
}
