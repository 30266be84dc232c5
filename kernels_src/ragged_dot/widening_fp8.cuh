// fp8 weights for hopper_widening.cuh. Their scales are floats, and change along k in multiples of 128.
#pragma once

#include "gpurt/vendor/fast_math.cuh"
#include "ragged_dot/widening_stage.cuh"

class WeightScaleCopier {
 public:
  GPURT_INLINE WeightScaleCopier(const Problem& problem, const WeightScales& scales, int group, WeightColumns columns)
      : scales_(scales), cursors_{cursor(problem, group, columns, 0), cursor(problem, group, columns, 1)} {}

  GPURT_INLINE void copy(WideningStage& stage, int) {
#pragma unroll
    for (int i = 0; i < kColumnsPerHelper; ++i) {
      int column = helper_thread() + i * kHelperThreads;
      if (column < kColumns) copy_word_async(shared_address(&stage.scales[0][column]), cursors_[i].at);
      if (GPURT_ALONG_K) cursors_[i].advance(scales_);
    }
  }

 private:
  GPURT_INLINE ScaleCursor<kDepth> cursor(const Problem& problem, int group, WeightColumns columns, int i) const {
    const float* line = scales_.line(group, smaller(columns.at(helper_thread() + i * kHelperThreads), problem.n - 1));
    return {scales_, line ? line : &kUnscaled};
  }

  const WeightScales& scales_;
  ScaleCursor<kDepth> cursors_[kColumnsPerHelper];
};

class Widener {
 public:
  static constexpr int kScaleDepth = 128;
  static constexpr bool kHasUnits = true;

  float units[2] = {1, 1}, to_new_units[2];  // A scale is its power of two times its unit.

  GPURT_INLINE Widener(const Problem&, const WeightScales&, int, WeightColumns, int warpgroup) : warpgroup_(warpgroup) {}

  // Returns whether the sums so far must be multiplied by to_new_units.
  GPURT_INLINE bool read_scales(WideningStage& stage, int step) {
    if (GPURT_ALONG_K ? step * kDepth % kScaleDepth : step) return false;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      scales_[which] = bit_cast<float>(stage.scales[0][own_column(warpgroup_, which)]);
      if (kFoldsScales) split(which);
    }
    return GPURT_ALONG_K;
  }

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
      slices[n / 4].items[i] = kFoldsScales ? multiply_pairs<bf16>(pair, powers_[i % 2]) : pair;
    }
  }

 private:
  // Zero, infinity and NaN are their own power. A subnormal takes the smallest normal one.
  GPURT_INLINE void split(int which) {
    float scale = scales_[which];
    u32 word = bit_cast<u32>(scale), exponent = word & 0x7f800000;
    bool is_special = scale == 0 || exponent == 0x7f800000;
    float power = is_special ? scale : bit_cast<float>(word & 0x80000000 | larger(exponent, 0x800000u));
    float unit = is_special ? 1 : exponent ? bit_cast<float>(word & 0x7fffff | 0x3f800000) : fabsf(scale) * 0x1p126f;
    powers_[which] = bit_cast<u32>(round_pair<bf16>(power, power));
    to_new_units[which] = quotient(units[which], unit), units[which] = unit;
  }

  // The correction makes an exact quotient come out exact, without the branches of a full division.
  static GPURT_INLINE float quotient(float a, float b) {
    float inverse = fast_reciprocal(b), guess = a * inverse;
    return fmaf(fmaf(-b, guess, a), inverse, guess);
  }

  int warpgroup_;
  float scales_[2] = {};
  u32 powers_[2] = {};
};
