// fp8 weights for hopper_widening.cuh. Their scales are floats, and change along k in multiples of 128. Each consumer
// reads its own from global memory, a round early to hide the latency.
#pragma once

#include "gpurt/vendor/fast_math.cuh"
#include "ragged_dot/widening_stage.cuh"

using WideningStage = Stage;
using WeightScaleCopier = NoCopier;

class Widener {
 public:
  static constexpr int kScaleDepth = kRoundDepth;
  static constexpr bool kHasUnits = true;

  float units[2] = {1, 1}, to_new_units[2];  // A scale is its power of two times its unit.

  GPURT_INLINE Widener(const Problem& problem, const WeightScales& scales, int group, WeightColumns columns,
                       int warpgroup)
      : grid_(scales), warpgroup_(warpgroup), cursors_{cursor(problem, group, columns, 0),
                                                       cursor(problem, group, columns, 1)},
        next_{*cursors_[0].at, *cursors_[1].at} {}

  GPURT_INLINE void start_round(bool is_last) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      scales_[which] = next_[which];
      if (GPURT_ALONG_K) cursors_[which].advance(grid_);
      if (GPURT_ALONG_K && !is_last) next_[which] = *cursors_[which].at;
    }
    if (kFoldsScales) split();
  }

  GPURT_INLINE void start_stage(WideningStage&) {}

  GPURT_INLINE float scale(int which, int) const { return scales_[which]; }

  // Widens this thread's A fragments, of the slices from `first` on.
  template <int kCount>
  GPURT_INLINE void widen(Chunk<u32> (&slices)[kCount], WideningStage& stage, int first) const {
#pragma unroll
    for (int n = 0; n < 4 * kCount; ++n) {
      int i = n % 4;
      auto pairs = static_cast<Vector<Rhs, 2>*>(stage.a[warpgroup_].chunk(Accumulator::m(0), first + n / 4));
      Vector<Rhs, 2> codes = pairs[i % 2 * 8 * kWeightBytes / 2 + Accumulator::n(2 * i) / 2];
      u32 pair = bit_cast<u32>(widen_pair<Lhs>(codes.items[0], codes.items[1]));
      slices[n / 4].items[i] = kFoldsScales ? multiply_pair<bf16>(pair, bit_cast<u32>(powers_[i % 2]), 1) : pair;
    }
  }

 private:
  GPURT_INLINE ScaleCursor<kRoundDepth> cursor(const Problem& problem, int group, WeightColumns columns,
                                               int which) const {
    const float* line = grid_.line(group, smaller(columns.at(own_column(warpgroup_, which)), problem.n - 1));
    return {grid_, line ? line : &kUnscaled};
  }

  static GPURT_INLINE bool is_normal(float x) { return fabsf(x) >= 0x1p-126f && fabsf(x) <= 0x1.fffffep127f; }

  GPURT_INLINE void split() {
    float found[2];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      u32 word = bit_cast<u32>(scales_[which]);
      powers_[which] = bit_cast<float>(word & 0xff800000), found[which] = bit_cast<float>(word & 0x7fffff | 0x3f800000);
    }
    if (!is_normal(scales_[0]) || !is_normal(scales_[1])) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        float scale = scales_[which];
        if (scale != scale) powers_[which] = bit_cast<float>(0x7fc00000);
        if (scale != 0 && fabsf(scale) < 0x1p-126f) {
          powers_[which] = copysignf(0x1p-126f, scale), found[which] = fabsf(scale) * 0x1p126f;
        }
      }
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      // The correction makes an exact quotient come out exact, without the branches of a full division.
      float inverse = fast_reciprocal(found[which]), guess = units[which] * inverse;
      to_new_units[which] = fmaf(fmaf(-found[which], guess, units[which]), inverse, guess);
      units[which] = found[which];
    }
  }

  const WeightScales& grid_;
  int warpgroup_;
  ScaleCursor<kRoundDepth> cursors_[2];
  float next_[2], scales_[2], powers_[2];
};
