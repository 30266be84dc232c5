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
  static constexpr bool kAllowsPrefetch = kAsync;

  // The part of a source from this thread's first chunk on, in the tile's memory order.
  struct Part {
    Matrix<const Source> source;
    int rows, columns;

    // It takes `extent` x `depth` of a source that is indexed (index, k).
    static GPURT_INLINE Part of(Matrix<const Source> source, int extent, int depth) {
      Part whole = Tile::kMajor == Major::k ? Part{source, extent, depth} : Part{source.transposed(), depth, extent};
      if (kChunked) whole.source.column_stride = 1;
      return whole.from(Map::row(), Map::column());
    }
    GPURT_INLINE Part from(int row, int column) const {
      return {{&source.at(row, column), source.row_stride, source.column_stride}, rows - row, columns - column};
    }
  };

  // Loads as much of the part as fits, and fills the rest of the tile with zeros.
  GPURT_INLINE void start(Tile& tile, Part part) {
    if (!Map::is_idle()) start_rows(tile, part.source, part.columns > 0 ? part.rows : 0, part.columns);
  }

  GPURT_INLINE void finish(Tile& tile) {
    if constexpr (!kAsync) {
      if (Map::is_idle()) return;
#pragma unroll
      for (int i = 0; i < Map::kCount; ++i) Map::chunk(tile, i) = widened(bit_cast<Piece>(held_[i]));
    }
  }

 private:
  GPURT_INLINE void start_rows(Tile& tile, Matrix<const Source> source, int rows, int columns) {
    const Source* from = source.data;
    i64 step = Map::kRowStep * source.row_stride;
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
