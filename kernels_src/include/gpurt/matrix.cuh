// A matrix in global memory, as kernels take it. gpurt/ops/matrices.py packs it.
#pragma once

#include "gpurt/basics.cuh"

namespace gpurt {

template <class T>
struct Matrix {
  T* data;
  i64 row_stride, column_stride;  // in elements

  GPURT_INLINE T& at(i64 row, i64 column) const { return data[row * row_stride + column * column_stride]; }
  GPURT_INLINE Matrix from(i64 row, i64 column) const { return {&at(row, column), row_stride, column_stride}; }
  GPURT_INLINE Matrix transposed() const { return {data, column_stride, row_stride}; }

  // Whether every row is contiguous and starts on a chunk.
  GPURT_INLINE bool has_chunked_rows() const {
    return column_stride == 1 && (u64(data) | u64(row_stride) * sizeof(T)) % kChunkBytes == 0;
  }
};

// Writes the first `count` elements of `chunk` from (row, column) on. `column` starts a chunk.
template <class T>
GPURT_INLINE void store_chunk(Matrix<T> to, i64 row, int column, const Chunk<T>& chunk, int count) {
  if (count >= kPerChunk<T> && to.has_chunked_rows()) {
    *reinterpret_cast<Chunk<T>*>(to.data + row * to.row_stride + column) = chunk;
    return;
  }
#pragma unroll
  for (int i = 0; i < kPerChunk<T>; ++i) {
    if (i < count) to.at(row, column + i) = chunk.items[i];
  }
}

}  // namespace gpurt
