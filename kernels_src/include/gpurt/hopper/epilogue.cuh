// Takes a warpgroup's sums out of its registers, transposed: wgmma's N becomes the rows.
#pragma once

#include "gpurt/hopper/wgmma.cuh"

namespace gpurt::hopper {

// The part of the output that one warpgroup's sums cover: kWgmmaM columns of some rows.
struct Patch {
  int matrix, row, rows, column;

  GPURT_INLINE Patch below(int skipped) const { return {matrix, row + skipped, rows - skipped, column}; }
  GPURT_INLINE Patch top(int most) const { return {matrix, row, smaller(rows, most), column}; }
};

// A warp stores four 8 x 8 blocks of 16-bit elements in shared memory. Eight lanes name the rows of each.
template <bool kTransposed>
GPURT_INLINE void store_blocks(u32 my_row, Chunk<u32> blocks) {
#define GPURT_STMATRIX(how)                                                                     \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" how ".shared.b16 [%0], {%1, %2, %3, %4};"        \
               :: "r"(my_row), "r"(blocks.items[0]), "r"(blocks.items[1]), "r"(blocks.items[2]),      \
                  "r"(blocks.items[3]) : "memory")
  if constexpr (kTransposed) GPURT_STMATRIX(".trans");
  if constexpr (!kTransposed) GPURT_STMATRIX("");
#undef GPURT_STMATRIX
}

// A few rows of a patch, in shared memory.
template <class Out_, int kBytes>
struct Slab {
  using Out = Out_;
  static constexpr int kRows = kBytes / (kWgmmaM * sizeof(Out)), kBoxColumns = kSwizzleBytes / sizeof(Out);
  static constexpr int kWords = kBytes / 4 / kWarpgroupThreads;  // of each thread

  Box<kRows> boxes[kWgmmaM / kBoxColumns];

  GPURT_INLINE Chunk<Out>& chunk_at(int row, int column) {
    return *static_cast<Chunk<Out>*>(boxes[column / kBoxColumns].chunk(row, column % kBoxColumns / kPerChunk<Out>));
  }

  // word(i) gives this thread's sums in order, rounded to Out and packed.
  template <class Word>
  GPURT_INLINE void write(Word word) {
    if constexpr (sizeof(Out) == 4) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) chunk_at(Sums::n(i), Sums::m(i)).items[Sums::m(i) % 4] = bit_cast<Out>(word(i));
    } else {
      u32 lane = lane_index();
      u32 mine = shared_address(boxes[0].chunk(lane / 16 * 8 + lane % 8, warp_in_warpgroup() * 2 + lane / 8 % 2));
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        store_blocks<true>(mine + 4 * i * kSwizzleBytes, {word(i), word(i + 1), word(i + 2), word(i + 3)});
      }
    }
  }
};

// Hands a patch to a sink, slab by slab. The last kHeld rows wait in registers, rounded, and leave
// one slab for each advance(), while the tensor cores are already busy with the next tile.
//
// A sink has a type Slab, and send(patch, word), which writes a slab and passes it on.
template <class Sink, int kWidth, int kHeld>
class Epilogue {
  using Out = typename Sink::Slab::Out;
  static constexpr int kRows = Sink::Slab::kRows, kWords = Sink::Slab::kWords;
  static constexpr int kHeldWords = kHeld / kRows * kWords, kPromptWords = (kWidth - kHeld) / kRows * kWords;
  static_assert(kWidth % kRows == 0 && kHeld % kRows == 0);

 public:
  GPURT_INLINE explicit Epilogue(Sink sink) : sink_(sink) {}

  // finish(sum, i) gives the value to store for a sum in column Sums::m(i).
  template <class Finish>
  GPURT_INLINE void store(Patch patch, const Sums& sums, Finish finish) {
    auto word = [&](int i) {
      auto value = [&](int j) { return finish(sums.values[j], j); };
      if constexpr (sizeof(Out) == 4) {
        return bit_cast<u32>(value(i));
      } else {
        return bit_cast<u32>(round_pair<Out>(value(2 * i), value(2 * i + 1)));
      }
    };
    flush();
#pragma unroll
    for (int first = 0; first < kPromptWords; first += kWords, patch = patch.below(kRows)) {
      if (patch.rows <= 0) return;
      sink_.send(patch.top(kRows), [&](int i) { return word(first + i); });
    }
#pragma unroll
    for (int i = 0; i < kHeldWords; ++i) held_[i] = word(kPromptWords + i);
    pending_ = patch;
  }

  GPURT_INLINE void advance() {
    if constexpr (kHeld > 0) {
      if (pending_.rows <= 0) return;
      sink_.send(pending_.top(kRows), [&](int i) { return held_[i]; });
      pending_ = pending_.below(kRows);
#pragma unroll
      for (int i = kWords; i < kHeldWords; ++i) held_[i - kWords] = held_[i];  // registers cannot be indexed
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
  Patch pending_ = {};
  u32 held_[larger(kHeldWords, 1)] = {};
};

}  // namespace gpurt::hopper
