// MXFP4 weights for hopper_widening.cuh, in a checkpoint's byte order, or in that of mxfp4/reorder.cu.
//
// A column's scales start at any byte, which TMA cannot address. So the helpers copy the aligned words that cover a
// stage's, and the consumers shift them into place.
#pragma once

#include "mxfp4/widening.cuh"
#include "ragged_dot/widening_stage.cuh"

using mxfp4::kBlock;
constexpr int kStageBlocks = kDepth / kBlock;
constexpr int kScaleWords = GPURT_SCALE_WORDS, kColumnsPerHelper = ceil_div(kColumns, kHelperThreads);

struct WideningStage : Stage {
  u32 scales[kScaleWords][kColumns];
};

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
  static constexpr u32 kAdd126 = 126 * 0x00800080;

 public:
  static constexpr int kScaleDepth = kBlock;
  static constexpr bool kHasUnits = false;
  static constexpr float units[2] = {}, to_new_units[2] = {};

  GPURT_INLINE Widener(const Problem& problem, const WeightScales& scales, int group, WeightColumns columns,
                       int warpgroup)
      : warpgroup_(warpgroup), blocks_left_(problem.k / kBlock + kStageBlocks),
        selector_(opaque(mxfp4::byte_selector(lane_index() % 4))) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      skew_bits_[which] = 8 * scales_address(problem, scales, group, columns.at(own_column(warpgroup, which)));
    }
  }

  GPURT_INLINE void start_round(bool) {}

  GPURT_INLINE void start_stage(WideningStage& stage) {
    u32 high_bits = 0;
    blocks_left_ -= kStageBlocks;
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      int which = i / kWords, word = i % kWords;
      const u32* first = &stage.scales[word][own_column(warpgroup_, which)];
      // The codes past k are zeros, but the bytes past their scales could be NaN.
      u32 present = __funnelshift_lc(~0u, 0, 8 * larger(smaller(blocks_left_, kStageBlocks) - 4 * word, 0));
      high_bits |= scales_[which][word] = __funnelshift_r(first[0], first[kColumns], skew_bits_[which]) & present;
    }
    has_large_scale_ = high_bits & 0x80808080;
    if (kStageBlocks % 4) skew_bits_[0] += 8 * kStageBlocks, skew_bits_[1] += 8 * kStageBlocks;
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
        visit(which, (first + at) / 2, pairs);
      }
    };
    for_each_block([&](int which, int block, auto& pairs) {
      auto row = static_cast<Chunk<u32>*>(stage.a[warpgroup_].chunk(Accumulator::m(0), block));
      Chunk<u32>& codes = row[which * 8 * kWeightBytes / kChunkBytes];
      Chunk<u32> spread = mxfp4::spread_codes<GPURT_PREPACKED>(codes, lane_index() % 4, selector_);
      for (int i = 0; i < 4; ++i) *pairs[i] = spread.items[i];
    });
    // If 2^126 times each scale is a bfloat16, one product will do. Tall tiles gain nothing by that, and the branch
    // makes some versions of ptxas serialize their wgmmas.
    u32 factors[2][ceil_div(kCount, 4)];
    auto factor = [&](int which, int block) -> u32& { return factors[which][block / 2 - first / 4]; };
    for_each_block([&](int which, int block, auto&) { factor(which, block) = two_exponents(which, block) + kAdd126; });
    if (!kFoldsScales || kResident == 1 || has_large_scale_) {
      for_each_block([&](int which, int block, auto& pairs) {
        factor(which, block) = with_extremes(two_exponents(which, block));
        for (u32* pair : pairs) *pair = multiply_pair<bf16>(*pair, mxfp4::kTwoToThe126);
      });
    }
    for_each_block([&](int which, int block, auto& pairs) {
      for (u32* pair : pairs) {
        *pair = kFoldsScales ? multiply_pair<bf16>(*pair, factor(which, block), block % 2) : to_float16(*pair);
      }
    });
  }

 private:
  // The scales of an even block and the next one, as the exponents of two bfloat16.
  GPURT_INLINE u32 two_exponents(int which, int block) const {
    return __byte_perm(scales_[which][block / 4], 0, block % 4 < 2 ? 0x4140 : 0x4342) * 128;
  }

  // Turns their zero into 2^-127, and their infinity into NaN.
  static GPURT_INLINE u32 with_extremes(u32 pair) {
    asm("max.bf16x2 %0, %0, %1; fma.rn.bf16x2 %0, %0, %2, %0;" : "+r"(pair) : "r"(0x00400040), "r"(0));
    return pair;
  }

  static GPURT_INLINE u32 to_float16(u32 values) {
    return bit_cast<u32>(round_pair<f16>(bit_cast<float>(values << 16), bit_cast<float>(values & 0xffff0000)));
  }

  int warpgroup_, blocks_left_;
  u32 selector_, skew_bits_[2], scales_[2][kWords];
  bool has_large_scale_;
};
