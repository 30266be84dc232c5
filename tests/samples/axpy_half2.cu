#include <cuda_fp16.h>

extern "C" __global__ void axpy(half a, const half2* x, half2* y, int pairs) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < pairs) y[i] = __hfma2(__half2half2(a), x[i], y[i]);
}
