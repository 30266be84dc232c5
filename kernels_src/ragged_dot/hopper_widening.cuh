// The main loops for 16-bit tokens and quantized weights, which are widened exactly on their way to wgmma's registers.
//
// Each format provides its WideningStage, a Widener, and a WeightScaleCopier for any scales that the helpers copy.
#pragma once

#if GPURT_PACKED
#include "ragged_dot/widening_mxfp4.cuh"
#else
#include "ragged_dot/widening_fp8.cuh"
#endif

constexpr int kStageSlices = kDepth / 16;
constexpr int kFewRows = 8;  // For so few, mma.sync is a little faster than the narrowest wgmma.

// Waits for the consumer's stage, and moves on from it. Returns its slot.
template <int kWidth, class Consumer>
GPURT_INLINE int take_stage(Consumer& consumer, Widener& widener) {
  consumer.wait();
  if (kGathers && kWidth > kFewRows) fence_proxy_async();
  widener.start_stage(consumer.stage());
  return consumer.advance();
}

// Starts the wgmmas of the stage's slices from `first` on.
template <int kWidth, int kCount>
GPURT_INLINE void multiply_slices(Accumulator& acc, const Chunk<u32> (&weights)[kCount], WideningStage& stage,
                                  int first, bool add) {
  Descriptor<Major::k> tokens(&stage.b);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    int slice = first + i;
    wgmma<Lhs, kWidth>(acc, weights[i], tokens.after(slice / kSlices * sizeof(Box<kRows>)), slice % kSlices, add || i);
  }
  wgmma_commit();
}

// Adds those slices' product for kFewRows tokens. mma.sync lays out A and the sums as wgmma does.
template <int kCount>
GPURT_INLINE void multiply_few_rows(Accumulator& acc, const Chunk<u32> (&weights)[kCount], WideningStage& stage,
                                    int first) {
  float odd[4] = {};  // Two chains of sums hide each other's latency.
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    int slice = first + i, lane = lane_index();
    u32 row = shared_address(stage.b.chunk(lane % 8, 2 * (slice % kSlices) + lane / 8));
    Chunk<u32> tokens = ldmatrix(row + slice / kSlices * sizeof(Box<kRows>));
    mma<Lhs>(acc.values, weights[i], tokens.items), mma<Lhs>(odd, weights[i + 1], tokens.items + 2);
  }
  for (int i = 0; i < 4; ++i) acc.values[i] += odd[i];
}

// bfloat16 has the range to take a power of two exactly. That is all of an MXFP4 scale. What is left of an fp8 scale
// lies between 1 and 2, so the sums can safely be kept in units of it, and one accumulator serves the widest tile.
//
// The consumers' own instructions limit this loop, so it is compiled for each width. Each half of a stage is widened
// while the half before it is being multiplied. ptxas serializes the wgmmas unless every round waits for its own.
template <int kWidth, class Consumer>
GPURT_INLINE void multiply_scaled(Consumer& consumer, Accumulator& acc, Widener& widener, int k) {
  constexpr int kHalf = kStageSlices / 2, kHalves = 2 * kRoundDepth / kDepth;
  constexpr bool kOverlaps = kResident == 1 || !GPURT_PACKED;  // Otherwise there are too few registers for two halves.
  auto rescale = [&](const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) acc.values[i] *= factors[i / 2 % 2];
    fence_operands<kWidth / 2>(acc.values);
  };
  if (kWidth == kFewRows) acc.values[0] = acc.values[1] = acc.values[2] = acc.values[3] = 0;
  int left = k;
#pragma unroll 1
  do {
    widener.start_round(left <= kRoundDepth);
    if (Widener::kHasUnits && GPURT_ALONG_K) rescale(widener.to_new_units);
    WideningStage* stage;
    int slot = 0, previous;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      if (half == kHalves / 2 && left <= kRoundDepth / 2) break;
      if (half % 2 == 0) previous = slot, stage = &consumer.stage(), slot = take_stage<kWidth>(consumer, widener);
      Chunk<u32> weights[kHalf];
      widener.widen(weights, *stage, half % 2 * kHalf);
      if constexpr (kWidth == kFewRows) {
        multiply_few_rows(acc, weights, *stage, half % 2 * kHalf);
      } else {
        multiply_slices<kWidth>(acc, weights, *stage, half % 2 * kHalf, half > 0 || left < k);
        if (half + 1 < kHalves || !kOverlaps) wgmma_wait<kOverlaps>();
      }
      if (half == 2) consumer.release(previous);
    }
    if (kWidth > kFewRows && kOverlaps) wgmma_wait<0>();
    consumer.release(slot);
    fence_operands<kWidth / 2>(acc.values);
  } while ((left -= kRoundDepth) > 0);
  if (Widener::kHasUnits) rescale(widener.units);
}

// float16 lacks that range. Each run of k that shares a scale is summed apart, and added to the total times its scale.
template <int kWidth, class Consumer>
GPURT_INLINE void multiply_promoting(Consumer& consumer, Accumulator& total, Widener& widener, int k) {
  static_assert(kWidth <= 128 && Widener::kScaleDepth <= kDepth);
  constexpr int kRun = Widener::kScaleDepth / 16;
  Accumulator part = {};
  total = {};
#pragma unroll 1
  for (int left = k; left > 0; left -= kDepth) {
    widener.start_round(left <= kDepth);
    WideningStage& stage = consumer.stage();
    int slot = take_stage<kWidth>(consumer, widener);
#pragma unroll
    for (int first = 0; first < kStageSlices; first += kRun) {
      Chunk<u32> weights[kRun];
      widener.widen(weights, stage, first);
      multiply_slices<kWidth>(part, weights, stage, first, false);
      float factors[2] = {widener.scale(0, first), widener.scale(1, first)};
      wgmma_wait<0>();
      fence_operands<kWidth / 2>(part.values);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) total.values[i] += part.values[i] * factors[i / 2 % 2];
    }
    consumer.release(slot);
  }
}

// Sets the accumulator to a tile's product.
template <class Consumer>
GPURT_INLINE void multiply_widening(Consumer& consumer, Accumulator& acc, const Problem& problem,
                                    const WeightScales& scales, Tile tile, WeightColumns columns) {
  Widener widener(problem, scales, tile.group, columns, consumer.warpgroup);
  if constexpr (kFoldsScales && kRows <= 64) {
    if (tile.rows <= kFewRows) return multiply_scaled<kFewRows>(consumer, acc, widener, problem.k);
  }
  dispatch_width<kRows, GPURT_ROW_UNIT>(tile.rows, [&](auto width) GPURT_INLINED {
    if constexpr (kFoldsScales) {
      multiply_scaled<decltype(width)::kValue>(consumer, acc, widener, problem.k);
    } else {
      multiply_promoting<decltype(width)::kValue>(consumer, acc, widener, problem.k);
    }
  });
}
