#include <float.h>

__constant__ float taps[3];
__device__ int clipped;

__global__ void filter(const float* in, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n - 2) return;
  float sum = taps[0] * in[i] + taps[1] * in[i + 1] + taps[2] * in[i + 2];
  if (sum < FLT_MIN) atomicAdd(&clipped, 1);
  out[i] = sum < FLT_MIN ? 0 : sum;
}
