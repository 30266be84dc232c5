// Finishes a library's grouped product: each row gets its group's bias, and rows past the last group become zeros. If
// acc is null, the products are already in out. A block takes a row at a time.
#include "gpurt/matrix.cuh"
#include "gpurt/prelude.cuh"

using namespace gpurt;

// The last group that starts at or before the row. Any others that start where it does are empty.
GPURT_INLINE u32 group_of(u32 row, const int* starts, u32 groups) {
  u32 low = 0, high = groups;
  while (high - low > 1) {
    u32 middle = low + (high - low) / 2;
    (u32(starts[middle]) <= row ? low : high) = middle;
  }
  return low;
}

extern "C" __global__ void finish_rows(Matrix<GPURT_OUT> out, Matrix<const GPURT_IN> acc, Matrix<const GPURT_BIAS> bias,
                                       const int* starts, u32 groups, u32 rows, u32 columns) {
  u32 covered = starts[groups];
  for (u32 row = (acc.data ? 0 : covered) + blockIdx.x; row < rows; row += gridDim.x) {
    u32 group = bias.data ? group_of(row, starts, groups) : 0;
    for (u32 column = threadIdx.x; column < columns; column += blockDim.x) {
      float total = 0;
      if (row < covered) total = convert<float>(acc.at(row, column));
      if (row < covered && bias.data) total += convert<float>(bias.at(group, column));
      out.at(row, column) = convert<GPURT_OUT>(total);
    }
  }
}
