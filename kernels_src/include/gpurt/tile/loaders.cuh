// The usual loaders of the portable main loop. Each starts a step's loads, and later finishes them.
#pragma once

#include "gpurt/scales.cuh"
#include "gpurt/tile/copies.cuh"

namespace gpurt {

// A loader for an operand that is a plain matrix, indexed (row of A or column of B, k).
template <class Tile, int kThreads, bool kChunked, class Source = typename Tile::Element>
class MatrixLoader : public TileLoad<Tile, kThreads, kChunked, Source> {
  using Part = typename TileLoad<Tile, kThreads, kChunked, Source>::Part;

 public:
  GPURT_INLINE MatrixLoader(Matrix<const Source> source, int extent, int depth)
      : own_(Part::of(source, extent, depth)) {}

  GPURT_INLINE void start_step(Tile& tile, int step) {
    bool k_major = Tile::kMajor == Major::k;
    this->start(tile, k_major ? own_.from(0, step * Tile::kColumns) : own_.from(step * Tile::kRows, 0));
  }

 private:
  Part own_;
};

// A loader for MXFP4 that is packed along k. It multiplies the scales in, which is exact in bfloat16 and float32.
template <class Tile, int kThreads, bool kChunked>
class Mxfp4Loader {
  using T = typename Tile::Element;
  using Map = ThreadMap<Tile, kThreads>;
  static constexpr int kBytes = kPerChunk<T> / 2;  // of codes, for one chunk
  using Word = Select<kBytes == 4, u32, u16>;

 public:
  static constexpr bool kAllowsPrefetch = false;

  GPURT_INLINE Mxfp4Loader(Matrix<const e2m1x2> codes, Matrix<const e8m0fnu> scales, int extent, int depth)
      : codes_(codes), scales_(scales), extent_(extent), depth_(depth) {}

  GPURT_INLINE void start_step(Tile&, int step) {
    u32 k = step * Tile::kColumns + Map::column();
#pragma unroll
    for (int i = 0; i < Map::kCount; ++i) {
      int row = Map::row() + i * Map::kRowStep;
      bool present = !Map::is_idle() && row < extent_ && k < depth_;
      held_[i] = present ? read(row, k / 2) : 0;
      factors_[i] = present ? scales_.at(row, k / 32).bits : 0;
    }
  }

  GPURT_INLINE void finish(Tile& tile) {
    if (Map::is_idle()) return;
#pragma unroll
    for (int i = 0; i < Map::kCount; ++i) {
      float scale = e8m0fnu{u8(factors_[i])}.widen();
      Chunk<T> chunk;
#pragma unroll
      for (int j = 0; j < kPerChunk<T>; ++j) {
        u32 word = bit_cast<u32>(e2m1{u8(held_[i] >> 4 * j & 15)}.widen() * scale);
        chunk.items[j] = bit_cast<T>(Select<sizeof(T) == 4, u32, u16>(word >> (32 - 8 * sizeof(T))));
      }
      Map::chunk(tile, i) = chunk;
    }
  }

 private:
  GPURT_INLINE Word read(int row, u32 byte) const {
    if (kChunked) return *reinterpret_cast<const Word*>(codes_.data + row * codes_.row_stride + byte);
    Word word = 0;
#pragma unroll
    for (int i = 0; i < kBytes; ++i) word |= u32(codes_.at(row, byte + i).bits) << 8 * i;
    return word;
  }

  Matrix<const e2m1x2> codes_;
  Matrix<const e8m0fnu> scales_;
  int extent_;
  u32 depth_, held_[Map::kCount], factors_[Map::kCount];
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
