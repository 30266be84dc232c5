// The Hopper family's main loops. Each sets a warpgroup's accumulator to the product of the pipeline's next stages.
#pragma once

#include "gpurt/hopper/pipeline.cuh"

namespace gpurt::hopper {

struct Extent {
  int steps, width;     // the number of stages to consume, and of B's columns that are needed
  int zero_slices = 0;  // all-zero slices at the start of the first stage, which may be skipped
};

// Starts a stage's wgmmas.
template <class A, class B, int kWidth, Major kMajorA, Major kMajorB>
GPURT_INLINE void multiply_stage(Accumulator& acc, Descriptor<kMajorA> a, Descriptor<kMajorB> b, bool add) {
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kSlices; ++i) wgmma<A, B, kWidth>(acc, a, b, i, add || i > 0);
  wgmma_commit();
}

// The main loop for 16-bit types. One stage's wgmmas stay in flight while the next stage's are issued, so the tensor
// cores never idle. overlapped() runs once for each stage, while its wgmmas are in flight. The code that skips
// `zero_slices` is compiled only if kSkipsZeros.
template <class T, Major kMajorA, Major kMajorB, bool kSkipsZeros = false, class Consumer, class Overlapped>
GPURT_INLINE void multiply(Consumer& consumer, Accumulator& acc, Extent extent, Overlapped overlapped) {
  int previous = 0, step = 0, first = extent.zero_slices;
#pragma unroll 1
  do {
    Descriptor<kMajorA> a(&consumer.stage().a[consumer.warpgroup]);
    Descriptor<kMajorB> b(&consumer.stage().b);
    consumer.wait();
    int slot = consumer.advance();
    if constexpr (Consumer::kHasHelpers) fence_proxy_async();
    dispatch_width<Consumer::Stage::kWidth>(extent.width, [&](auto width) GPURT_INLINED {
      constexpr int kUsed = decltype(width)::kValue;
      if (!kSkipsZeros || first == 0) {
        multiply_stage<T, T, kUsed>(acc, a, b, step > 0);
      } else {
#pragma unroll 1
        for (int i = first; i < kSlices; ++i) {
          wgmma_fence();
          wgmma<T, T, kUsed>(acc, a, b, i, i > first);
          wgmma_commit();
        }
      }
    });
    wgmma_wait<1>();
    if (step > 0) consumer.release(previous);
    previous = slot, first = 0;
    overlapped();
  } while (++step < extent.steps);
  wgmma_wait<0>();
  consumer.release(previous);
  fence_operands(acc);
}

// A stage whose product is multiplied by a scale for each column of B, and one for each box of A.
template <int kWidth, int kBoxes>
struct ScaledOperands : Operands<kWidth, kBoxes> {
  // Each 16 scales are stored in the order 0, 8, 1, 9 and so on, so that a thread reads its four in one load.
  Vector<float, 4> b_scales[kWidth / 16][4];
  float a_scales[kBoxes];

  static GPURT_INLINE u32 place_of(u32 column) { return column / 16 * 16 + column % 8 * 2 + column / 8 % 2; }

  // Calls use(i, scale) for each of this thread's accumulator values in the first kUsed columns. The boxes of A
  // must share their scale.
  template <int kUsed, class Use>
  GPURT_INLINE void for_each_scale(Use use) {
    float shared = a_scales[0];
#pragma unroll
    for (int first = 0; first < kUsed / 2; first += 8) {
      Vector<float, 4> factors = b_scales[first / 8][lane_index() % 4];
#pragma unroll
      for (int i = first; i < first + 8; ++i) use(i, factors.items[i % 2 * 2 + i / 4 % 2] * shared);
    }
  }
};

// The main loop for fp8, whose wgmma accumulates with only about 14 bits. Each stage's product is promoted: it is added
// to a float32 total. The tensor cores stay busy because one warpgroup multiplies while the other adds.
//
// kAlongK says that the scales vary along k. Otherwise only the last stage's scales are read.
template <class A, class B, bool kAlongK, class Consumer>
GPURT_INLINE void multiply_and_promote(Consumer& consumer, Accumulator& total, Extent extent) {
  constexpr int kWidth = Consumer::Stage::kWidth;
  int slot;
  total = {};
  dispatch_width<kWidth>(extent.width, [&](auto width) GPURT_INLINED {
    constexpr int kUsed = decltype(width)::kValue;
    Accumulator part = {};
    int left = extent.steps;
    consumer.wait();
#pragma unroll 1
    do {
      auto& stage = consumer.stage();
      Descriptor<Major::k> a(&stage.a[consumer.warpgroup]), b(&stage.b);
      slot = consumer.advance();
      multiply_stage<A, B, kUsed>(part, a, b, false);
      if (--left > 0) consumer.wait();  // overlaps with the wgmmas in flight
      wgmma_wait<0>();
      fence_operands<kUsed / 2>(part.values);
      if constexpr (kAlongK) {
        stage.template for_each_scale<kUsed>([&](int i, float scale) { total.values[i] += part.values[i] * scale; });
        __syncwarp(), consumer.release(slot);
      } else {
        if (left > 0) consumer.release(slot);
#pragma unroll
        for (int i = 0; i < kUsed / 2; ++i) total.values[i] += part.values[i];
      }
    } while (left > 0);
  });
  if constexpr (!kAlongK) {  // outside dispatch_width, which halves the compile time
    consumer.pipeline.stages[slot].template for_each_scale<kWidth>(
        [&](int i, float scale) { total.values[i] *= scale; });
    __syncwarp(), consumer.release(slot);
  }
}

}  // namespace gpurt::hopper
