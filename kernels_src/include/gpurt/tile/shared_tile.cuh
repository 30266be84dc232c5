// Tiles in shared memory.
#pragma once

#include "gpurt/matrix.cuh"
#include "gpurt/prelude.cuh"

namespace gpurt {

// A row-major tile. Each row's chunks are swizzled, so that reading a column of chunks has no bank conflicts.
template <class T, int kRows_, int kColumns_>
struct SharedTile {
  using Element = T;
  static constexpr int kRows = kRows_, kColumns = kColumns_, kRowChunks = kColumns / kPerChunk<T>;
  static constexpr int kPermuted = smaller(kRowChunks, 8);  // the banks span eight chunks

  Chunk<T> chunks[kRows * kRowChunks];

  // The swizzle repeats every eight rows. Passing a constant step as `further_rows` lets it fold into the address.
  GPURT_INLINE Chunk<T>& chunk_at(u32 row, u32 column, u32 further_rows = 0) {
    row += further_rows % 8;
    u32 position = row * kRowChunks + (column / kPerChunk<T> ^ row / (8 / kPermuted) % kPermuted);
    return (chunks + position)[further_rows / 8 * 8 * kRowChunks];
  }
  GPURT_INLINE T& at(u32 row, u32 column, u32 further_rows = 0) {
    return chunk_at(row, column, further_rows).items[column % kPerChunk<T>];
  }
};

// Maps a block's threads to a tile's chunks: each thread takes one column of chunks, in every kRowStep-th row.
template <class Tile, int kThreads>
struct ThreadMap {
  static constexpr int kRowStep = kThreads / Tile::kRowChunks, kCount = ceil_div(Tile::kRows, kRowStep);
  static_assert(kThreads % Tile::kRowChunks == 0 && (Tile::kRows % kRowStep == 0 || kCount == 1));

  static GPURT_INLINE int row() { return threadIdx.x / Tile::kRowChunks; }
  static GPURT_INLINE int column() { return threadIdx.x % Tile::kRowChunks * kPerChunk<typename Tile::Element>; }
  static GPURT_INLINE bool is_idle() { return Tile::kRows < kRowStep && row() >= Tile::kRows; }
  static GPURT_INLINE auto& chunk(Tile& tile, int i) { return tile.chunk_at(row(), column(), i * kRowStep); }
};

// One step of a product's operand: kExtent rows of A or columns of B, by kDepth of k.
// It keeps the memory order of its source, so loading it never transposes.
template <class T, int kExtent, int kDepth, Major kOrder>
struct OperandTile : SharedTile<T, kOrder == Major::k ? kExtent : kDepth, kOrder == Major::k ? kDepth : kExtent> {
  static constexpr Major kMajor = kOrder;

  // The element at (first + index, first_k + k). Loops should step `first` and `first_k`.
  GPURT_INLINE T& element(int first, int index, int first_k, int k) {
    return kMajor == Major::k ? this->at(index, first_k + k, first) : this->at(k, first + index, first_k);
  }
};

}  // namespace gpurt
