// Tiles in shared memory, and the copies that fill and drain them.
#pragma once

#include "gpurt/matrix.cuh"
#include "gpurt/prelude.cuh"

namespace gpurt {

// Row-major, with each row's chunks permuted so that a column of chunks meets every bank once.
template <class T, int kRows, int kColumns>
struct SharedTile {
  static constexpr int kRowChunks = kColumns / kPerChunk<T>;
  static constexpr int kPermuted = smaller(kRowChunks, 8);  // the banks span eight chunks

  Chunk<T> chunks[kRows * kRowChunks];

  GPURT_INLINE Chunk<T>& chunk_at(u32 row, u32 column) {
    return chunks[row * kRowChunks + (column / kPerChunk<T> ^ row / (8 / kPermuted) % kPermuted)];
  }
  GPURT_INLINE T& at(u32 row, u32 column) { return chunk_at(row, column).items[column % kPerChunk<T>]; }

  // Calls visit(row, column) for this thread's share of the chunks.
  template <int kThreads, class Visit>
  static GPURT_INLINE void for_my_chunks(Visit visit) {
    constexpr int kRowStep = kThreads / kRowChunks;
    static_assert(kThreads % kRowChunks == 0 && (kRows % kRowStep == 0 || kRows < kRowStep));
    int first_row = threadIdx.x / kRowChunks, column = threadIdx.x % kRowChunks * kPerChunk<T>;
    if (kRows < kRowStep && first_row >= kRows) return;
#pragma unroll
    for (int row = 0; row < kRows; row += kRowStep) visit(first_row + row, column);
  }

  // Takes `rows` x `columns` of `source`, and zeros beyond. With kChunked, which needs
  // source.has_chunked_rows(), the copies are asynchronous.
  template <int kThreads, bool kChunked>
  GPURT_INLINE void load(Matrix<const T> source, int rows, int columns) {
    for_my_chunks<kThreads>([&](int row, int column) {
      int count = row < rows ? clamp(columns - column, 0, kPerChunk<T>) : 0;
      if constexpr (kChunked) {
        copy_async(&chunk_at(row, column), source.data + row * source.row_stride + column, count * sizeof(T));
      } else {
        Chunk<T> chunk = {};
        const T* element = &source.at(row, column);
#pragma unroll
        for (int i = 0; i < kPerChunk<T>; ++i, element += source.column_stride) {
          if (i < count) chunk.items[i] = *element;
        }
        chunk_at(row, column) = chunk;
      }
    });
  }

  template <int kThreads>
  GPURT_INLINE void store(Matrix<T> target, int rows, int columns) {
    for_my_chunks<kThreads>([&](int row, int column) {
      Chunk<T> chunk = chunk_at(row, column);
      if (row < rows) store_chunk(target, row, column, chunk, columns - column);
    });
  }
};

// One step of a product's operand: kExtent rows of A or columns of B, by kDepth of k.
// It keeps the memory order of its source, so loading it never transposes.
template <class T, int kExtent, int kDepth, Major kOrder>
struct OperandTile {
  static constexpr Major kMajor = kOrder;

  SharedTile<T, kMajor == Major::k ? kExtent : kDepth, kMajor == Major::k ? kDepth : kExtent> tile;

  GPURT_INLINE T& at(int index, int k) { return kMajor == Major::k ? tile.at(index, k) : tile.at(k, index); }

  // `source` is indexed (index, k), whatever its memory order.
  template <int kThreads, bool kChunked>
  GPURT_INLINE void load(Matrix<const T> source, int extent, int depth) {
    if constexpr (kMajor == Major::k) {
      tile.template load<kThreads, kChunked>(source, extent, depth);
    } else {
      tile.template load<kThreads, kChunked>(source.transposed(), depth, extent);
    }
  }
};

}  // namespace gpurt
