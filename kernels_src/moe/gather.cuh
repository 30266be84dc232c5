// The operands of a product of gathered tokens and an expert's weights, on Hopper. Each block copies its own tokens.
#pragma once

#include "moe/activation.cuh"
#include "moe/tokens.cuh"
#include "ragged_dot/hopper.cuh"

using Activation = ExpertActivation<Expert::GPURT_ACTIVATION>;

// If the gates are the first half of a row, a tile takes half its columns from them, and half from the other half.
GPURT_INLINE WeightColumns input_columns(const Problem& problem, Tile tile) {
  if (Activation::kGated && !Activation::kInterleaved) return {first_column(tile) / 2, problem.n / 2};
  return WeightColumns::of(tile);
}

// Copies a tile's tokens into each stage, and lets `Others` copy too.
template <class Others>
class TokenCopier {
  static constexpr int kEach = ceil_div(kRows, kRowStep);

 public:
  GPURT_INLINE TokenCopier(const Problem& problem, const Tokens& tokens, Tile tile, Others others)
      : others_(others), x_(opaque(u64(tokens.x + copied_chunk()))), rows_(tile.rows),
        left_(opaque(problem.k - copied_chunk() * kPerChunk<Lhs>)) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      bool exists = copied_row(i) < tile.rows;
      starts_[i] = opaque(exists ? tokens.of_slot[tile.row + copied_row(i)] * u32(tokens.row_chunks) : kNoRow);
    }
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
  GPURT_INLINE void copy_box(u32 box) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if ((kEach <= 6 ? i > 0 : i % 6 == 2) && i * kRowStep >= rows_) break;
      if ((i + 1) * kRowStep > kRows && copied_row(i) >= kRows) break;
      gather_chunk(places_.at(box, i), x_, starts_[i], left_ > 0);
    }
  }

  Others others_;
  u64 x_;
  int rows_, left_;
  u32 starts_[kEach];
  CopiedPlaces places_;
};

// The producer warp's whole work.
template <class Shared, class ColumnsOf>
GPURT_INLINE void load_weights(Shared& block, const Problem& problem, const TensorMap& rhs, ColumnsOf columns_of) {
  block.produce(problem.schedule(), *problem.tile_counter,
                [&](Tile tile) { return WeightLoader{problem, rhs, tile.group, columns_of(tile)}; });
}
