// The main loops for 16-bit tokens and quantized weights, which are widened exactly on their way to wgmma's registers.
//
// Each format provides a ScaleCopier, with which the helpers put a stage's scales beside its weights, and a Widener.
#pragma once

#if GPURT_PACKED
#include "ragged_dot/widening_mxfp4.cuh"
#else
#include "ragged_dot/widening_fp8.cuh"
#endif

constexpr int kStageSlices = kDepth / 16;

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

// bfloat16 has the range to take a power of two exactly. That is all of an MXFP4 scale. What is left of an fp8 scale
// lies between 1 and 2, so the sums can safely be kept in units of it, and one accumulator serves the widest tile.
//
// Each half of a stage is widened while the half before it is being multiplied.
template <class Consumer, class Overlapped>
GPURT_INLINE void multiply_scaled(Consumer& consumer, Accumulator& acc, Widener& widener, Extent extent,
                                  Overlapped overlapped) {
  constexpr int kHalf = kStageSlices / 2;
  auto rescale = [&](const float (&factors)[2]) {
    fence_operands<kRows / 2>(acc.values);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) acc.values[i] *= factors[i / 2 % 2];
  };
  auto multiply_half = [&](const Chunk<u32> (&weights)[kHalf], WideningStage& stage, int first, bool add) GPURT_INLINED {
    dispatch_width<kRows>(extent.width, [&](auto width) GPURT_INLINED {
      multiply_slices<decltype(width)::kValue>(acc, weights, stage, first, add);
    });
    wgmma_wait<1>();
  };
  int previous = 0, step = 0;
#pragma unroll 1
  do {
    WideningStage& stage = consumer.stage();
    consumer.wait();
    int slot = consumer.advance();
    if (kGathers) fence_proxy_async();
    bool changes_units = widener.read_scales(stage, step);

    Chunk<u32> first[kHalf], second[kHalf];
    widener.widen(first, stage, 0);
    if (changes_units) wgmma_wait<0>(), rescale(widener.to_new_units);
    multiply_half(first, stage, 0, step > 0);
    if (step > 0) consumer.release(previous);
    previous = slot;

    widener.widen(second, stage, kHalf);
    multiply_half(second, stage, kHalf, true);
    overlapped();
  } while (++step < extent.steps);
  wgmma_wait<0>();
  consumer.release(previous);
  if (Widener::kHasUnits) rescale(widener.units);
  fence_operands<kRows / 2>(acc.values);
}

// float16 lacks that range. Each run of k that shares a scale is summed apart, and added to the total times its scale.
template <int kWidth, class Consumer>
GPURT_INLINE void multiply_promoting(Consumer& consumer, Accumulator& total, Widener& widener, int steps) {
  constexpr int kRun = smaller(Widener::kScaleDepth, kDepth) / 16;
  Accumulator part = {};
  total = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    WideningStage& stage = consumer.stage();
    consumer.wait();
    int slot = consumer.advance();
    if (kGathers) fence_proxy_async();
    widener.read_scales(stage, step);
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

// Sets the accumulator to a tile's product. overlapped() is as in gpurt/hopper/main_loop.cuh.
template <class Consumer, class Overlapped>
GPURT_INLINE void multiply_widening(Consumer& consumer, Accumulator& acc, const Problem& problem,
                                    const WeightScales& scales, Tile tile, WeightColumns columns,
                                    Overlapped overlapped) {
  Widener widener(problem, scales, tile.group, columns, consumer.warpgroup);
  if constexpr (kFoldsScales) {
    multiply_scaled(consumer, acc, widener, {problem.steps(), tile.rows}, overlapped);
  } else {
    dispatch_width<kRows>(tile.rows, [&](auto width) GPURT_INLINED {
      multiply_promoting<decltype(width)::kValue>(consumer, acc, widener, problem.steps());
    });
  }
}
