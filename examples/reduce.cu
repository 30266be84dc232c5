// Sums an array of any float type. The same source runs on NVIDIA's GPUs, on AMD's and on the cpu device.
#include <cstdint>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

// Warps have 32 lanes or 64, and the full mask means all of them.
__device__ float warp_sum(float value) {
  for (int distance = warpSize / 2; distance > 0; distance /= 2) value += __shfl_down_sync(0xffffffff, value, distance);
  return value;
}

// Each block writes one partial sum.
template <class T, int kThreads>
__global__ void __launch_bounds__(kThreads) sum(float* partials, const T* values, int64_t count) {
  __shared__ float of_warps[kThreads / 32];
  float total = 0;
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) total += float(values[i]);

  int lane = threadIdx.x % warpSize, warp = threadIdx.x / warpSize;
  total = warp_sum(total);
  if (lane == 0) of_warps[warp] = total;
  __syncthreads();
  if (warp == 0) {
    total = warp_sum(lane < kThreads / warpSize ? of_warps[lane] : 0);
    if (lane == 0) partials[blockIdx.x] = total;
  }
}
