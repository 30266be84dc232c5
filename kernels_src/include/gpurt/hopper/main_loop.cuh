// The Hopper family's main loops. Each sets a warpgroup's sums to the product of a ring's next stages.
#pragma once

#include "gpurt/hopper/ring.cuh"

namespace gpurt::hopper {

struct Extent {
  int steps, width;   // the stages to take, and the columns of B that matter
  int zero_slices = 0;  // at the start of the first stage
};

// For 16-bit types. One stage's wgmmas stay in flight while the next are issued, so the tensor cores
// never drain, and meanwhile() runs behind each.
template <class T, Major kMajorA, Major kMajorB, class Reader, class Meanwhile>
GPURT_INLINE void multiply(Reader& reader, Sums& sums, Extent extent, Meanwhile meanwhile) {
  int previous = 0, step = 0, first = extent.zero_slices;
#pragma unroll 1
  do {
    Descriptor<kMajorA> a(&reader.stage().a[reader.warpgroup]);
    Descriptor<kMajorB> b(&reader.stage().b);
    int slot = reader.take();
    if constexpr (Reader::kHelped && GPURT_EARLY) fence_for_async_reads();
    at_width<Reader::kWidth>(extent.width, [&](auto width) GPURT_INLINED {
      constexpr int kUsed = decltype(width)::kValue;
      if (first == 0) {
        begin_wgmmas();
#pragma unroll
        for (int i = 0; i < kSlices; ++i) wgmma<T, T, kUsed>(sums, a, b, i, step > 0 || i > 0);
        commit_wgmmas();
      } else {
#pragma unroll 1
        for (int i = first; i < kSlices; ++i) begin_wgmmas(), wgmma<T, T, kUsed>(sums, a, b, i, i > first), commit_wgmmas();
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

// A stage whose product is multiplied by a factor for each column of B.
template <int kWidth>
struct ScaledOperands : Operands<kWidth> {
  // A thread's four columns of each sixteen are adjacent here.
  Vector<float, 4> factors[kWidth / 16][4];

  GPURT_INLINE float& factor(int column) { return factors[column / 16][column % 8 / 2].items[column / 8 % 2 * 2 + column % 2]; }
};

// For fp8, whose wgmma keeps only about 14 bits of a sum: each stage's product is added to the total
// in float32. The tensor cores stay busy because one warpgroup multiplies while the other adds.
template <class A, class B, class Reader>
GPURT_INLINE void multiply_and_promote(Reader& reader, Sums& total, Extent extent) {
  Sums part = {};
  total = {};
  at_width<Reader::kWidth>(extent.width, [&](auto width) GPURT_INLINED {
    constexpr int kUsed = decltype(width)::kValue;
#pragma unroll 1
    for (int step = 0; step < extent.steps; ++step) {
      auto& stage = reader.stage();
      Descriptor<Major::k> a(&stage.a[reader.warpgroup]), b(&stage.b);
      int slot = reader.take();
      begin_wgmmas();
#pragma unroll
      for (int i = 0; i < kSlices; ++i) wgmma<A, B, kUsed>(part, a, b, i, i > 0);
      commit_wgmmas();

      constexpr int kGroups = kUsed / 16, kEarly = smaller(kGroups, GPURT_EARLY);  // as many as there are registers for
      Vector<float, 4> factors[kGroups];
#pragma unroll
      for (int i = 0; i < kEarly; ++i) factors[i] = stage.factors[i][lane_index() % 4];
      wait_for_wgmmas<0>();
      pin(part);
#pragma unroll
      for (int i = 0; i < kUsed / 2; ++i) {
        if (i % 8 == 0 && i / 8 + kEarly < kGroups) factors[i / 8 + kEarly] = stage.factors[i / 8 + kEarly][lane_index() % 4];
        total.values[i] += part.values[i] * factors[i / 8].items[i / 4 % 2 * 2 + i % 2];
      }
      __syncwarp();
      reader.release(slot);
    }
  });
}

}  // namespace gpurt::hopper
