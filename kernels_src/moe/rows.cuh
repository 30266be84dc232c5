// Common code of the kernels that stream over a layer's rows. gpurt/ops/moe/rows.py launches them.
#pragma once

#include "gpurt/matrix.cuh"
#include "gpurt/prelude.cuh"

namespace gpurt {

constexpr int kRowThreads = 256;

// Calls visit(row, column) for each chunk of `rows` x `columns`, one to a thread.
template <class T, class Visit>
GPURT_INLINE void for_each_chunk(u32 rows, u32 columns, Visit visit) {
  u32 across = ceil_div(columns, kPerChunk<T>);
  for (u64 item = u64(blockIdx.x) * kRowThreads + threadIdx.x; item < u64(rows) * across;
       item += u64(gridDim.x) * kRowThreads) {
    u32 row = item / across;
    visit(int(row), int(item - u64(row) * across) * kPerChunk<T>);
  }
}

}  // namespace gpurt

#define GPURT_ROW_KERNEL extern "C" __global__ void __launch_bounds__(gpurt::kRowThreads)
