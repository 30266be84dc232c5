// The usual loaders of the portable main loop. Each starts a step's loads, and later finishes them.
#pragma once

#include "gpurt/scales.cuh"
#include "gpurt/tile/copies.cuh"

namespace gpurt {

// A loader for an operand that is a plain matrix, indexed (row of A or column of B, k).
template <class Tile, int kThreads, bool kChunked, class Source = typename Tile::Element>
struct MatrixLoader : TileLoad<Tile, kThreads, kChunked, Source> {
  static constexpr int kDepth = Tile::kMajor == Major::k ? Tile::kColumns : Tile::kRows;

  Matrix<const Source> source;
  int extent, depth;

  GPURT_INLINE MatrixLoader(decltype(source) source, int extent, int depth)
      : source(source), extent(extent), depth(depth) {}

  GPURT_INLINE void start_step(Tile& tile, int step) {
    if (kChunked && Tile::kMajor == Major::k) source.column_stride = 1;
    this->start(tile, source.from(0, step * kDepth), extent, depth - step * kDepth);
  }
};

// Loads one step's scales: those of a tile's rows, and then those of its columns.
template <class Shape>
class ScaleLoader {
  static constexpr int kCount = Shape::kRows + Shape::kColumns, kEach = ceil_div(kCount, Shape::kThreads);

 public:
  using Tile = float[kCount];

  // Rows and columns past `rows` and `columns` repeat the last.
  GPURT_INLINE ScaleLoader(const Scales& a, const Scales& b, int matrix, int row, int rows, int column, int columns)
      : a_(a), b_(b) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      lines_[i] = index(i) < Shape::kRows ? a.line(matrix, row + smaller(index(i), rows - 1))
                                          : b.line(matrix, column + smaller(index(i) - Shape::kRows, columns - 1));
    }
  }

  GPURT_INLINE void start_step(int step) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      held_[i] =
          index(i) < Shape::kRows ? a_.at(lines_[i], step * Shape::kDepth) : b_.at(lines_[i], step * Shape::kDepth);
    }
  }

  GPURT_INLINE void finish(Tile& tile) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (index(i) < kCount) tile[index(i)] = held_[i];
    }
  }

 private:
  static GPURT_INLINE int index(int i) { return threadIdx.x + i * Shape::kThreads; }

  const Scales &a_, &b_;
  const float* lines_[kEach];
  float held_[kEach];
};

}  // namespace gpurt
