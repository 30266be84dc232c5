#include <cassert>
#include <cstddef>

template <typename T, unsigned TILE>
static __global__ void transpose(const T* in, T* out, std::size_t rows, std::size_t columns) {
  __shared__ T tile[TILE][TILE + 1];
  assert(blockDim.x == TILE && blockDim.y == TILE);
  size_t top = blockIdx.y * TILE, left = blockIdx.x * TILE, x = threadIdx.x, y = threadIdx.y;
  if (top + y < rows && left + x < columns) tile[y][x] = in[(top + y) * columns + left + x];
  __syncthreads();
  if (left + y < columns && top + x < rows) out[(left + y) * rows + top + x] = tile[x][y];
}
