// Common code of the naive kernels, which follow the definitions directly. They keep every offset in 64 bits.
#pragma once

#include "conv3d/geometry.cuh"
#include "conv3d/tensor.cuh"

using namespace gpurt;
using T = GPURT_TYPE;

constexpr int kThreads = 256;

GPURT_INLINE i64 take_remainder(u64& number, u64 divisor) {
  u64 before = number;
  number /= divisor;
  return before - number * divisor;
}

template <class Visit>
GPURT_INLINE void for_each_item(u64 items, Visit visit) {
  u64 threads = u64(gridDim.x) * kThreads;
  for (u64 item = u64(blockIdx.x) * kThreads + threadIdx.x; item < items; item += threads) visit(item);
}

#define GPURT_NAIVE extern "C" __global__ void __launch_bounds__(kThreads, 1)
