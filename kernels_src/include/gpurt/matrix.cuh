// A matrix in global memory, as kernels take it. gpurt/families/structs.py packs it.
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
};

template <class T>
struct Batch {
  Matrix<T> first;
  i64 stride;

  GPURT_INLINE Matrix<T> from(i64 index, i64 row, i64 column) const {
    Matrix<T> matrix = first.from(row, column);
    matrix.data += index * stride;
    return matrix;
  }
};

// A tile's place in a grid of tiles.
struct TileCoord {
  u32 down, across;

  // Maps a linear index to a tile, like a threadblock swizzle. Tiles go down a band of at most `most_band` rows before
  // they move across, so that blocks that run together share their operands in L2.
  static GPURT_INLINE TileCoord rasterize(u32 index, u32 height, u32 width, u32 most_band) {
    u32 band = ceil_div(height, ceil_div(height, most_band)), top = index / width / band * band;
    u32 in_band = index - top * width, this_band = smaller(band, height - top);
    return {top + in_band % this_band, in_band / this_band};
  }
};

// Reads `count` elements from (row, column) on, and gives zeros beyond.
template <class T>
GPURT_INLINE Chunk<T> load_chunk(Matrix<const T> from, i64 row, int column, int count) {
  const T* first = &from.at(row, column);
  if (count >= kPerChunk<T> && from.column_stride == 1 && u64(first) % kChunkBytes == 0) {
    return bit_cast<Chunk<T>>(*reinterpret_cast<const Chunk<u32>*>(first));
  }
  Chunk<T> chunk = {};
#pragma unroll
  for (int i = 0; i < kPerChunk<T>; ++i) {
    if (i < count) chunk.items[i] = first[i * from.column_stride];
  }
  return chunk;
}

// Writes the first `count` elements of `chunk` from (row, column) on.
template <class T>
GPURT_INLINE void store_chunk(Matrix<T> to, i64 row, int column, const Chunk<T>& chunk, int count) {
  T* first = &to.at(row, column);
  if (count >= kPerChunk<T> && to.column_stride == 1 && u64(first) % kChunkBytes == 0) {
    *reinterpret_cast<Chunk<T>*>(first) = chunk;
    return;
  }
#pragma unroll
  for (int i = 0; i < kPerChunk<T>; ++i) {
    if (i < count) first[i * to.column_stride] = chunk.items[i];
  }
}

}  // namespace gpurt
