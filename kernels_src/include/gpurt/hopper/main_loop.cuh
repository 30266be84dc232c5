// The Hopper family's main loops. Each sets a warpgroup's sums to the product of a ring's next stages.
#pragma once

#include "gpurt/hopper/ring.cuh"

namespace gpurt::hopper {

struct Extent {
  int steps, width;     // the stages to take, and the columns of B that matter
  int zero_slices = 0;  // at the start of the first stage
};

// Starts a stage's wgmmas.
template <class A, class B, int kWidth, Major kMajorA, Major kMajorB>
GPURT_INLINE void multiply_stage(Sums& sums, Descriptor<kMajorA> a, Descriptor<kMajorB> b, bool add) {
  begin_wgmmas();
#pragma unroll
  for (int i = 0; i < kSlices; ++i) wgmma<A, B, kWidth>(sums, a, b, i, add || i > 0);
  commit_wgmmas();
}

// For 16-bit types. One stage's wgmmas stay in flight while the next are issued, so the tensor cores
// never drain, and meanwhile() runs behind each. Only if it kSkipsZeros is the code for zero_slices compiled.
template <class T, Major kMajorA, Major kMajorB, bool kSkipsZeros = false, class Reader, class Meanwhile>
GPURT_INLINE void multiply(Reader& reader, Sums& sums, Extent extent, Meanwhile meanwhile) {
  int previous = 0, step = 0, first = extent.zero_slices;
#pragma unroll 1
  do {
    Descriptor<kMajorA> a(&reader.stage().a[reader.warpgroup]);
    Descriptor<kMajorB> b(&reader.stage().b);
    reader.wait();
    int slot = reader.take();
    if constexpr (Reader::kHelped) fence_for_async_reads();
    at_width<Reader::Stage::kWidth>(extent.width, [&](auto width) GPURT_INLINED {
      constexpr int kUsed = decltype(width)::kValue;
      if (!kSkipsZeros || first == 0) {
        multiply_stage<T, T, kUsed>(sums, a, b, step > 0);
      } else {
#pragma unroll 1
        for (int i = first; i < kSlices; ++i) {
          begin_wgmmas();
          wgmma<T, T, kUsed>(sums, a, b, i, i > first);
          commit_wgmmas();
        }
      }
    });
    wait_for_wgmmas<1>();
    if (step > 0) reader.release(previous);
    previous = slot, first = 0;
    meanwhile();
  } while (++step < extent.steps);
  wait_for_wgmmas<0>();
  reader.release(previous);
  pin(sums);
}

// A stage whose product is multiplied by a scale for each column of B, and one for all of A.
template <int kWidth>
struct ScaledOperands : Operands<kWidth> {
  // In each sixteen they are in the order 0, 8, 1, 9 and so on, so that one load gives a thread all of its own.
  Vector<float, 4> b_scales[kWidth / 16][4];
  float a_scale;

  GPURT_INLINE float& b_scale(u32 column) {
    return reinterpret_cast<float*>(b_scales)[column / 16 * 16 + column % 8 * 2 + column / 8 % 2];
  }

  // Calls use(i, scale) for each of this thread's sums in the first kUsed columns.
  template <int kUsed, class Use>
  GPURT_INLINE void for_each_scale(Use use) {
    float shared = a_scale;
#pragma unroll
    for (int first = 0; first < kUsed / 2; first += 8) {
      Vector<float, 4> factors = b_scales[first / 8][lane_index() % 4];
#pragma unroll
      for (int i = first; i < first + 8; ++i) use(i, factors.items[i % 2 * 2 + i / 4 % 2] * shared);
    }
  }
};

// For fp8, whose wgmma keeps only about 14 bits of a sum: each stage's product is added to the total
// in float32. The tensor cores stay busy because one warpgroup multiplies while the other adds.
//
// Unless the scales vary kAlongK, only the last stage's are read.
template <class A, class B, bool kAlongK, class Reader>
GPURT_INLINE void multiply_and_promote(Reader& reader, Sums& total, Extent extent) {
  constexpr int kWidth = Reader::Stage::kWidth;
  int slot;
  total = {};
  at_width<kWidth>(extent.width, [&](auto width) GPURT_INLINED {
    constexpr int kUsed = decltype(width)::kValue;
    Sums part = {};
    int left = extent.steps;
    reader.wait();
#pragma unroll 1
    do {
      auto& stage = reader.stage();
      Descriptor<Major::k> a(&stage.a[reader.warpgroup]), b(&stage.b);
      slot = reader.take();
      multiply_stage<A, B, kUsed>(part, a, b, false);
      if (--left > 0) reader.wait();  // while there is nothing else to do
      wait_for_wgmmas<0>();
      pin<kUsed / 2>(part.values);
      if constexpr (kAlongK) {
        stage.template for_each_scale<kUsed>([&](int i, float scale) { total.values[i] += part.values[i] * scale; });
        __syncwarp(), reader.release(slot);
      } else {
        if (left > 0) reader.release(slot);
#pragma unroll
        for (int i = 0; i < kUsed / 2; ++i) total.values[i] += part.values[i];
      }
    } while (left > 0);
  });
  if constexpr (!kAlongK) {  // once for all widths, which halves the compile time
    reader.ring.stages[slot].template for_each_scale<kWidth>([&](int i, float scale) { total.values[i] *= scale; });
    __syncwarp(), reader.release(slot);
  }
}

}  // namespace gpurt::hopper
