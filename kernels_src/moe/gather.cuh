// How a layer's first product on Hopper gets its operands. TMA cannot gather, so the helper warps copy the tokens, and
// each block copies its own.
#pragma once

#include "moe/activation.cuh"
#include "ragged_dot/hopper.cuh"

using Activation = ExpertActivation<Expert::GPURT_ACTIVATION>;

// If the gates are the first half of a row, a tile takes half its columns from them, and half from the other half.
GPURT_INLINE WeightColumns input_columns(const Problem& problem, Tile tile) {
  if (Activation::kGated && !Activation::kInterleaved) return {first_column(tile) / 2, problem.n / 2};
  return WeightColumns::of(tile);
}

struct Tokens {
  const Chunk<Lhs>* x;
  const int* of_slot;
  u64 row_chunks;  // from one row of x to the next
};

// Copies a tile's tokens into each stage, and lets `Others` copy too. Eight threads copy a row of a box. Rows past the
// tile's end repeat its last.
template <class Others>
class TokenCopier {
  static constexpr int kRowStep = kHelperThreads / 8, kEach = ceil_div(kRows, kRowStep);

 public:
  GPURT_INLINE TokenCopier(const Problem& problem, const Tokens& tokens, Tile tile, Others others)
      : others_(others), x_(opaque(u64(tokens.x + chunk()))), rows_(tile.rows),
        left_(opaque(problem.k - chunk() * kPerChunk<Lhs>)) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      starts_[i] = opaque(tokens.of_slot[tile.row + smaller(row(i), tile.rows - 1)] * u32(tokens.row_chunks));
    }
    for (int i = 0; i < 2; ++i) offsets_[i] = opaque(Box<kRows>::offset(row(i), chunk()));
  }

  template <class AnyStage>
  GPURT_INLINE void copy(AnyStage& stage, int step) {
#pragma unroll
    for (int box = 0; box < kTokenBoxes; ++box, x_ += kSwizzleBytes, left_ -= kStageDepth<Lhs>) {
      copy_box(shared_address(stage.b.rows[box * kRows]));
    }
    others_.copy(stage, step);
  }

 private:
  static GPURT_INLINE int row(int i) { return helper_thread() / 8 + i * kRowStep; }
  static GPURT_INLINE int chunk() { return threadIdx.x % 8; }

  GPURT_INLINE void copy_box(u32 box) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if ((kEach <= 6 ? i > 0 : i % 6 == 2) && i * kRowStep >= rows_) break;
      if ((i + 1) * kRowStep > kRows && row(i) >= kRows) break;
      u32 to = box + offsets_[i % 2] + i / 2 * 2 * kRowStep * kSwizzleBytes;
      asm volatile("{ .reg .b64 from; .reg .pred absent; mad.wide.u32 from, %2, 16, %1; setp.le.s32 absent, %3, 0;\n"
                   "cp.async.cg.shared.global.L2::256B [%0], [from], 16, absent; }"
                   :: "r"(to), "l"(x_), "r"(starts_[i]), "r"(left_) : "memory");
    }
  }

  Others others_;
  u64 x_;
  int rows_, left_;
  u32 starts_[kEach], offsets_[2];  // The swizzle repeats after every two row steps.
};
