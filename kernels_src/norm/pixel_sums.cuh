// Adds up, for each pixel of a step, what the threads have summed over their own channels.
//
// Usually one strip has all the channels, and one launch does everything. Otherwise a first launch writes each
// strip's sums and stops there, and a second adds them up and carries on.
#pragma once

#include "norm/tiles.cuh"

namespace gpurt {

enum class Pass { only, first, second };

constexpr Pass kPass = Pass::GPURT_PASS;
constexpr Order kOrder = kPass == Pass::second ? Order::reverse : Order::forward;
constexpr int kStepPixels = kDepth * kPixels;

// A float for each of a thread's pixels in a step.
struct alignas(Vector<float, kStepPixels>) PerPixel {
  float items[kStepPixels];

  GPURT_INLINE float& operator()(int i, int element) { return items[i * kPixels + element % kPixels]; }
};

// Calls visit(value, i, element) for each of those pixels that exists.
template <class Visit>
GPURT_INLINE void for_each_pixel(PerPixel& floats, const Step& step, Visit visit) {
#pragma unroll
  for (int i = 0; i < kStepPixels; ++i) {
    if (step.has(i / kPixels)) visit(floats.items[i], i / kPixels, i % kPixels);
  }
}

struct PixelSums {
  float* by_strip;      // [samples, strips, pixels], if there are two launches
  int lanes, segments;  // The `across` threads of a pixel are `segments` runs, each of `lanes` lanes in one warp.

  // The whole block calls this. It replaces each of `sums` with its pixel's total, unless this is a first launch.
  GPURT_INLINE void complete(PerPixel& sums, const Step& step) const {
    const Thread& thread = step.thread;
    const Tiling& tiling = thread.tiling;
    auto at = [&](int strip, int i) {
      return by_strip + (thread.sample * tiling.strips + strip) * tiling.pixels + step.pixel<i64>(i);
    };
    if constexpr (kPass == Pass::second) {
      sums = {};
      for (int strip = thread.column; strip < tiling.strips; strip += tiling.across) {
        for_each_pixel(sums, step, [&](float& sum, int i, int e) { sum += at(strip, i)[e]; });
      }
    }
    add_lanes(sums, kChannelsLast ? 1 : tiling.down);
    if (segments > 1) add_segments(sums, thread);
    if (kPass == Pass::first && thread.column == 0) {
      for_each_pixel(sums, step, [&](float sum, int i, int e) { at(thread.strip, i)[e] = sum; });
    }
  }

  GPURT_INLINE void add_lanes(PerPixel& sums, int spacing) const {
#pragma unroll 1
    for (int distance = spacing; distance < spacing * lanes; distance *= 2) {
#pragma unroll
      for (float& sum : sums.items) sum += shuffle(sum, lane_index() ^ distance);
    }
  }

  GPURT_INLINE void add_segments(PerPixel& sums, const Thread& thread) const {
    __shared__ PerPixel partials[kMostThreads], totals[kMostThreads / 2];
    int down = thread.tiling.down, width = down * kStepPixels;
    if (thread.is_placed() && !(thread.column & (lanes - 1))) {
      partials[(thread.column >> __popc(lanes - 1)) * down + thread.row] = sums;
    }
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
      float total = 0;
#pragma unroll 4
      for (int j = 0; j < segments; ++j) total += reinterpret_cast<float*>(partials)[j * width + i];
      reinterpret_cast<float*>(totals)[i] = total;
    }
    __syncthreads();
    sums = totals[smaller(thread.row, down - 1)];
  }
};

}  // namespace gpurt
