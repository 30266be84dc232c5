// What the norms add up, and how a block does so. The order is fixed, so every run gives the same bits.
#pragma once

#include "gpurt/prelude.cuh"

namespace gpurt {

// Some values' count, their mean, and the sum of their squared distances from it.
struct Moments {
  float count, mean, squares;

  // This is Chan's formula, which subtracts no large sums.
  GPURT_INLINE void operator+=(const Moments& other) {
    float distance = other.mean - mean, share = other.count / larger(count + other.count, 1.0f);
    mean += distance * share;
    squares += other.squares + distance * (count * share) * distance;
    count += other.count;
  }
};

struct alignas(8) Statistics {
  float mean, rstd;
};

// The sums of a gradient, and of its product with the normalised input. For one channel they are dbias and dweight.
struct alignas(8) GradientSums {
  float plain, weighted;

  GPURT_INLINE void operator+=(const GradientSums& other) { plain += other.plain, weighted += other.weighted; }
};

// Adds the rows of a table in shared memory into its first. The whole block calls it, after filling the table.
template <class T>
GPURT_INLINE void add_rows(T* table, int rows, int width) {
  __syncthreads();
  while (rows > 1) {
    int kept = (rows + 1) / 2;
#pragma unroll 1
    for (int i = threadIdx.x; i < (rows - kept) * width; i += blockDim.x) table[i] += table[i + kept * width];
    __syncthreads();
    rows = kept;
  }
}

// Adds up `width` adjacent columns of `rows` rows in global memory. Each of the first `width` threads returns a total.
template <int kThreads, class T>
GPURT_INLINE T add_columns(const T* first, i64 rows, i64 stride, int width) {
  constexpr int kInFlight = 8;
  __shared__ T table[kThreads];
  int down = kThreads / width, row = threadIdx.x / width, column = threadIdx.x % width;
  T total = {};
  for (i64 start = row; start < rows && row < down; start += kInFlight * down) {
    T read[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (start + i * down < rows) read[i] = first[(start + i * down) * stride + column];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) total += read[i];
  }
  table[threadIdx.x] = total;
  add_rows(table, int(smaller<i64>(down, rows)), width);
  return table[threadIdx.x];
}

}  // namespace gpurt
