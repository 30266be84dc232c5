// MXFP4 weights for hopper_widening.cuh, in a checkpoint's own byte order.
//
// A column's scales start at any byte, which TMA cannot address. So the helpers copy the aligned words that cover a
// stage's, and the consumers shift them into place.
#pragma once

#include "ragged_dot/widening_stage.cuh"

constexpr int kBlock = 32, kStageBlocks = kDepth / kBlock;

GPURT_INLINE u64 scales_address(const Problem& problem, const WeightScales& scales, int group, int column) {
  return u64(scales.grid.from(group, smaller(column, problem.n - 1), 0).data);
}

class WeightScaleCopier {
 public:
  GPURT_INLINE WeightScaleCopier(const Problem& problem, const WeightScales& scales, int group, WeightColumns columns)
      : blocks_left_(problem.k / kBlock) {
#pragma unroll
    for (int i = 0; i < kColumnsPerHelper; ++i) {
      next_[i] = scales_address(problem, scales, group, columns.at(helper_thread() + i * kHelperThreads));
    }
  }

  GPURT_INLINE void copy(WideningStage& stage, int) {
#pragma unroll
    for (int i = 0; i < kColumnsPerHelper; ++i) {
      int column = helper_thread() + i * kHelperThreads, skew = next_[i] % 4;
      int end = column < kColumns ? skew + smaller(blocks_left_, kStageBlocks) : 0;
      const u32* words = reinterpret_cast<const u32*>(next_[i] & ~3ull);
#pragma unroll
      for (int word = 0; word < kScaleWords; ++word) {
        if (4 * word < end) copy_word_async(shared_address(&stage.scales[word][column]), words + word);
      }
      next_[i] += kStageBlocks;
    }
    blocks_left_ -= kStageBlocks;
  }

 private:
  u64 next_[kColumnsPerHelper];
  int blocks_left_;
};

class Widener {
  static constexpr int kWords = kScaleWords - 1;  // of scales, once they are in place
  static constexpr u32 kTwoToThe126 = 0x7e807e80;

 public:
  static constexpr int kScaleDepth = kBlock;
  static constexpr bool kHasUnits = false;
  static constexpr float units[2] = {}, to_new_units[2] = {};

  GPURT_INLINE Widener(const Problem& problem, const WeightScales& scales, int group, WeightColumns columns,
                       int warpgroup)
      : warpgroup_(warpgroup), blocks_(problem.k / kBlock), selector_(opaque(0x4400 + 0x1111 * (lane_index() % 4))) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      skew_bits_[which] = 8 * scales_address(problem, scales, group, columns.at(own_column(warpgroup, which)));
    }
  }

  GPURT_INLINE bool read_scales(WideningStage& stage, int step) {
    u32 high_bits = 0;
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      int which = i / kWords, word = i % kWords, column = own_column(warpgroup_, which);
      u32 found = __funnelshift_r(stage.scales[word][column], stage.scales[word + 1][column],
                                  skew_bits_[which] + 8 * kStageBlocks * step);
      // The codes past k are zeros, but the bytes past their scales could be NaN.
      int present = clamp(blocks_ - step * kStageBlocks - 4 * word, 0, smaller(kStageBlocks, 4));
      high_bits |= scales_[which][word] = found & __funnelshift_lc(~0u, 0, 8 * present);
    }
    has_large_scale_ = high_bits & 0x80808080;
    return false;
  }

  GPURT_INLINE float scale(int which, int slice) const {
    return e8m0fnu{u8(scales_[which][slice / 8] >> slice / 2 % 4 * 8)}.widen();
  }

  // Widens this thread's A fragments, of the slices from `first` on.
  template <int kCount>
  GPURT_INLINE void widen(Chunk<u32> (&slices)[kCount], WideningStage& stage, int first) const {
    // Visits each block of each column, with its four registers. A block is two slices.
    auto for_each_block = [&](auto visit) {
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        int which = n % 2, at = n / 2 * 2;
        u32* pairs[4] = {&slices[at].items[which], &slices[at].items[which + 2], &slices[at + 1].items[which],
                         &slices[at + 1].items[which + 2]};
        visit(which, first + at, pairs);
      }
    };
    for_each_block([&](int which, int slice, auto& pairs) {
      auto row = static_cast<Chunk<u32>*>(stage.a[warpgroup_].chunk(Accumulator::m(0), slice / 2));
      Chunk<u32> codes = row[which * 8 * kWeightBytes / kChunkBytes];
      for (int i = 0; i < 4; ++i) *pairs[i] = spread(codes.items[i]);
    });
    if (kFoldsScales && !has_large_scale_) {  // Then 2^126 times the scale is a bfloat16, and one product will do.
      for_each_block([&](int which, int slice, auto& pairs) {
        u32 twice = __byte_perm(scales_[which][slice / 8], 0, 0x4040 + 0x0101 * (slice / 2 % 4));
        for (u32* pair : pairs) *pair = multiply_pairs<bf16>(*pair, twice * 128 + 0x3f003f00);
      });
    } else {
      for_each_block([&](int which, int slice, auto& pairs) {
        for (u32* pair : pairs) *pair = finish(multiply_pairs<bf16>(*pair, kTwoToThe126), scale(which, slice));
      });
    }
  }

 private:
  // Puts the two codes in this thread's byte of `word` on the fields of two bfloat16, as 2^-126 times their values.
  GPURT_INLINE u32 spread(u32 word) const {
    // Each half gets its code as the high nibble of both its bytes. The upper copy supplies the sign.
    u32 signs_and_magnitudes = __byte_perm(word << 4, word, selector_) & 0x80708070;
    return multiply_pairs<f16>(signs_and_magnitudes, 0x44004400);  // As a subnormal float16, times 4 is a shift.
  }

  static GPURT_INLINE u32 finish(u32 values, float scale) {
    if (kFoldsScales) return multiply_pairs<bf16>(values, __byte_perm(bit_cast<u32>(scale), 0, 0x3232));
    return bit_cast<u32>(round_pair<f16>(bit_cast<float>(values << 16), bit_cast<float>(values & 0xffff0000)));
  }

  int warpgroup_, blocks_;
  u32 selector_, skew_bits_[2], scales_[2][kWords];
  bool has_large_scale_;
};
