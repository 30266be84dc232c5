// The Hopper epilogue. It moves a warpgroup's accumulator out of registers, transposed: wgmma's N becomes the rows.
#pragma once

#include "gpurt/hopper/wgmma.cuh"

namespace gpurt::hopper {

// The part of the output that one warpgroup's accumulator covers: `rows` rows by kWgmmaM columns.
struct OutputTile {
  int matrix, row, rows, column;

  GPURT_INLINE OutputTile below(int skipped) const { return {matrix, row + skipped, rows - skipped, column}; }
  GPURT_INLINE OutputTile top(int most) const { return {matrix, row, smaller(rows, most), column}; }
};

// A warp stores four 8 x 8 blocks of 16-bit elements in shared memory. Eight lanes supply each block's row addresses.
template <bool kTransposed>
GPURT_INLINE void stmatrix(u32 my_row, Chunk<u32> blocks) {
#define GPURT_STMATRIX(how)                                                                     \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" how ".shared.b16 [%0], {%1, %2, %3, %4};"        \
               :: "r"(my_row), "r"(blocks.items[0]), "r"(blocks.items[1]), "r"(blocks.items[2]),      \
                  "r"(blocks.items[3]) : "memory")
  if constexpr (kTransposed) GPURT_STMATRIX(".trans");
  if constexpr (!kTransposed) GPURT_STMATRIX("");
#undef GPURT_STMATRIX
}

// The reverse of stmatrix.
GPURT_INLINE Chunk<u32> ldmatrix(u32 my_row) {
  Chunk<u32> blocks;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(blocks.items[0]), "=r"(blocks.items[1]), "=r"(blocks.items[2]), "=r"(blocks.items[3])
               : "r"(my_row) : "memory");
  return blocks;
}

// An epilogue subtile: a few rows of an output tile, staged in shared memory.
template <class Out_, int kBytes>
struct Subtile {
  using Out = Out_;
  static constexpr int kRows = kBytes / (kWgmmaM * sizeof(Out)), kBoxColumns = kSwizzleBytes / sizeof(Out);
  static constexpr int kWords = kBytes / 4 / kWarpgroupThreads;  // per thread

  Box<kRows> boxes[kWgmmaM / kBoxColumns];

  GPURT_INLINE Chunk<Out>& chunk_at(int row, int column) {
    return *static_cast<Chunk<Out>*>(boxes[column / kBoxColumns].chunk(row, column % kBoxColumns / kPerChunk<Out>));
  }

  // word(i) returns this thread's i-th word of accumulator values, rounded to Out and packed.
  template <class Word>
  GPURT_INLINE void write(Word word) {
    if constexpr (sizeof(Out) == 4) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        chunk_at(Accumulator::n(i), Accumulator::m(i)).items[Accumulator::m(i) % 4] = bit_cast<Out>(word(i));
      }
    } else {
      u32 lane = lane_index();
      u32 mine = shared_address(boxes[0].chunk(lane / 16 * 8 + lane % 8, warp_in_warpgroup() * 2 + lane / 8 % 2));
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        stmatrix<true>(mine + 4 * i * kSwizzleBytes, {word(i), word(i + 1), word(i + 2), word(i + 3)});
      }
    }
  }
};

// Sends an output tile to a sink, one subtile at a time. The last kHeld rows are rounded and kept in registers. Each
// advance() sends one subtile of them, which overlaps those stores with the next tile's main loop.
//
// A sink has a type Subtile, and a method send(out_tile, word) that writes a subtile and stores it.
template <class Sink, int kWidth, int kHeld>
class Epilogue {
  using Out = typename Sink::Subtile::Out;
  static constexpr int kRows = Sink::Subtile::kRows, kWords = Sink::Subtile::kWords;
  static constexpr int kHeldWords = kHeld / kRows * kWords, kImmediateWords = (kWidth - kHeld) / kRows * kWords;
  static_assert(kWidth % kRows == 0 && kHeld % kRows == 0);

 public:
  GPURT_INLINE explicit Epilogue(Sink sink) : sink_(sink) {}

  // finish(value, i) returns what to store for the accumulator's i-th value, which lies in column Accumulator::m(i).
  template <class Finish>
  GPURT_INLINE void store(OutputTile out_tile, const Accumulator& acc, Finish finish) {
    auto word = [&](int i) {
      auto value = [&](int j) { return finish(acc.values[j], j); };
      if constexpr (sizeof(Out) == 4) {
        return bit_cast<u32>(value(i));
      } else {
        return bit_cast<u32>(round_pair<Out>(value(2 * i), value(2 * i + 1)));
      }
    };
    flush();
#pragma unroll
    for (int first = 0; first < kImmediateWords; first += kWords, out_tile = out_tile.below(kRows)) {
      if (out_tile.rows <= 0) return;
      sink_.send(out_tile.top(kRows), [&](int i) { return word(first + i); });
    }
#pragma unroll
    for (int i = 0; i < kHeldWords; ++i) held_[i] = word(kImmediateWords + i);
    pending_ = out_tile;
  }

  GPURT_INLINE void advance() {
    if constexpr (kHeld > 0) {
      if (pending_.rows <= 0) return;
      sink_.send(pending_.top(kRows), [&](int i) { return held_[i]; });
      pending_ = pending_.below(kRows);
#pragma unroll
      for (int i = kWords; i < kHeldWords; ++i) held_[i - kWords] = held_[i];  // shift, as registers have no index
    }
  }

  GPURT_INLINE void drain() {
    flush();
    sink_.drain();
  }

 private:
  GPURT_INLINE void flush() {
#pragma unroll 1
    while (kHeld > 0 && pending_.rows > 0) advance();
  }

  Sink sink_;
  OutputTile pending_ = {};
  u32 held_[larger(kHeldWords, 1)] = {};
};

}  // namespace gpurt::hopper
