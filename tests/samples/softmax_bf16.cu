#include <cmath>
#include <cuda_bf16.h>

// One warp takes each row.
extern "C" __global__ void softmax(const __nv_bfloat16* in, __nv_bfloat16* out, int n) {
  in += blockIdx.x * n, out += blockIdx.x * n;
  float top = -INFINITY, sum = 0;
  for (int i = threadIdx.x; i < n; i += warpSize) top = fmaxf(top, __bfloat162float(in[i]));
  for (int d = warpSize / 2; d > 0; d /= 2) top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, d));
  for (int i = threadIdx.x; i < n; i += warpSize) sum += std::exp(float(in[i]) - top);
  for (int d = warpSize / 2; d > 0; d /= 2) sum += __shfl_xor_sync(0xffffffff, sum, d);
  for (int i = threadIdx.x; i < n; i += warpSize) out[i] = __float2bfloat16(__expf(float(in[i]) - top) / sum);
}
