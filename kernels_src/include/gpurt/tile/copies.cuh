// Moves tiles between global and shared memory. All of a block's threads take part.
#pragma once

#include "gpurt/tile/shared_tile.cuh"

namespace gpurt {

// Loads an OperandTile in two phases, start() and finish(), so that a multiplication can run between them. On a device
// without asynchronous copies, the chunks are held in registers meanwhile.
//
// kChunked promises that the source's rows, in its memory order, are contiguous and start on chunks.
// A Source narrower than the tile's type is widened on the way.
template <class Tile, int kThreads, bool kChunked, class Source>
class TileLoad {
  using T = typename Tile::Element;
  using Map = ThreadMap<Tile, kThreads>;
  using Piece = Vector<Source, kPerChunk<T>>;  // what becomes one chunk
  static constexpr bool kAsync = kChunked && kHasAsyncCopies && is_same<Source, T>;

 public:
  // Loads `extent` x `depth` of `source`, which is indexed (index, k), and fills the rest of the tile with zeros.
  GPURT_INLINE void start(Tile& tile, Matrix<const Source> source, int extent, int depth) {
    if (Map::is_idle()) return;
    if constexpr (Tile::kMajor == Major::k) {
      start_rows(tile, source, extent - Map::row(), depth - Map::column());
    } else {
      start_rows(tile, source.transposed(), depth - Map::row(), extent - Map::column());
    }
  }

  GPURT_INLINE void finish(Tile& tile) {
    if constexpr (!kAsync) {
      if (Map::is_idle()) return;
#pragma unroll
      for (int i = 0; i < Map::kCount; ++i) Map::chunk(tile, i) = widened(bit_cast<Piece>(held_[i]));
    }
  }

 private:
  // `rows` and `columns` count from this thread's first chunk.
  GPURT_INLINE void start_rows(Tile& tile, Matrix<const Source> source, int rows, int columns) {
    if (kChunked) source.column_stride = 1;
    const Source* from = &source.at(Map::row(), Map::column());
    i64 step = Map::kRowStep * source.row_stride;
    if (columns <= 0) rows = 0;

    if (kChunked && (columns >= kPerChunk<T> || rows <= 0)) {
#pragma unroll
      for (int i = 0; i < Map::kCount; ++i, from += step) {
        bool present = i * Map::kRowStep < rows;
        if constexpr (kAsync) {
          copy_async(&Map::chunk(tile, i), from, present);
        } else {
          held_[i] = present ? *reinterpret_cast<const Words*>(from) : Words{};
        }
      }
    } else {
      constexpr int kUnrolled = kAsync ? 1 : Map::kCount;  // with kAsync, only a matrix's edge comes here
#pragma unroll kUnrolled
      for (int i = 0; i < Map::kCount; ++i, from += step) {
        Piece chunk = gather(from, source.column_stride, i * Map::kRowStep < rows ? columns : 0);
        if constexpr (kAsync) {
          Map::chunk(tile, i) = chunk;
        } else {
          held_[i] = bit_cast<Words>(chunk);
        }
      }
    }
  }

  static GPURT_INLINE Chunk<T> widened(Piece piece) {
    if constexpr (is_same<Source, T>) {
      return piece;
    } else {
      Vector<Vector<T, 2>, kPerChunk<T> / 2> pairs;
#pragma unroll
      for (int i = 0; i < kPerChunk<T> / 2; ++i) {
        pairs.items[i] = widen_pair<T>(piece.items[2 * i], piece.items[2 * i + 1]);
      }
      return bit_cast<Chunk<T>>(pairs);
    }
  }

  static GPURT_INLINE Piece gather(const Source* from, i64 stride, int count) {
    Piece chunk = {};
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i, from += stride) {
      if (i < count) chunk.items[i] = *from;
    }
    return chunk;
  }

  using Words = Vector<u32, sizeof(Piece) / 4>;  // so that narrow elements stay packed
  Words held_[Map::kCount];
};

// Writes `rows` x `columns` of a tile to `target`.
template <int kThreads, class Tile>
GPURT_INLINE void store_tile(Matrix<typename Tile::Element> target, Tile& tile, int rows, int columns) {
  using Map = ThreadMap<Tile, kThreads>;
#pragma unroll 4
  for (int row = Map::row(); row < rows; row += Map::kRowStep) {
    auto chunk = tile.chunk_at(row, Map::column());
    store_chunk(target, row, Map::column(), chunk, columns - Map::column());
  }
}

}  // namespace gpurt
