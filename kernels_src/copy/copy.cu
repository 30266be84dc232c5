// Copies one strided array to another, converting as it goes. gpurt/runtime/copies.py sets the
// GPURT_ macros, and orders the axes so that the first is the target's fastest.
#include "gpurt/prelude.cuh"

using namespace gpurt;

using From = GPURT_SOURCE;
using To = GPURT_TO;
constexpr int kThreads = 256, kMaxAxes = 6;

struct Axes {
  i64 count;
  struct {
    i64 extent, from_stride, to_stride;  // strides are in elements
  } axis[kMaxAxes];

  // Moves both pointers to position `index` of the axes from kFirst on.
  template <int kFirst>
  GPURT_INLINE void seek(u64 index, const From*& from, To*& to) const {
#pragma unroll
    for (int i = kFirst; i < kMaxAxes; ++i) {
      if (i >= count) break;
      u64 outer = i + 1 < count ? index / axis[i].extent : 0;
      i64 position = index - outer * axis[i].extent;
      from += position * axis[i].from_stride;
      to += position * axis[i].to_stride;
      index = outer;
    }
  }
};

#if GPURT_RUN

// A thread moves runs of adjacent elements. The first axis counts runs, and `total` all of them.
extern "C" __global__ void __launch_bounds__(kThreads) copy(To* to, const From* from, Axes axes, u64 total) {
  for (u64 index = u64(blockIdx.x) * kThreads + threadIdx.x; index < total; index += u64(gridDim.x) * kThreads) {
    const From* source = from;
    To* target = to;
    axes.seek<0>(index, source, target);
    auto loaded = *reinterpret_cast<const Vector<From, GPURT_RUN>*>(source);
    Vector<To, GPURT_RUN> converted;
#pragma unroll
    for (int i = 0; i < GPURT_RUN; ++i) converted.items[i] = convert<To>(loaded.items[i]);
    *reinterpret_cast<Vector<To, GPURT_RUN>*>(target) = converted;
  }
}

#else

// The second axis is the source's fastest. A block turns squares of those two axes round in shared
// memory, so that both its reads and its writes are contiguous. `total` counts the squares.
extern "C" __global__ void __launch_bounds__(kThreads) copy(To* to, const From* from, Axes axes, u64 total) {
  constexpr int kSide = GPURT_SIDE;
  __shared__ To square[kSide][kSide + 1];
  auto first = axes.axis[0], second = axes.axis[1];
  u64 across = (first.extent + kSide - 1) / kSide, down = (second.extent + kSide - 1) / kSide;
  int fast = threadIdx.x % kSide;

  for (u64 index = blockIdx.x; index < total; index += gridDim.x) {
    i64 x = index % across * kSide, y = index / across % down * kSide;
    const From* source = from + x * first.from_stride + y * second.from_stride;
    To* target = to + x * first.to_stride + y * second.to_stride;
    axes.seek<2>(index / across / down, source, target);
    int width = smaller<i64>(first.extent - x, kSide), height = smaller<i64>(second.extent - y, kSide);

#pragma unroll 4
    for (int slow = threadIdx.x / kSide; slow < width; slow += kThreads / kSide) {
      if (fast < height) square[slow][fast] = convert<To>(source[slow * first.from_stride + fast * second.from_stride]);
    }
    __syncthreads();
#pragma unroll 4
    for (int slow = threadIdx.x / kSide; slow < height; slow += kThreads / kSide) {
      if (fast < width) target[fast * first.to_stride + slow * second.to_stride] = square[fast][slow];
    }
    __syncthreads();
  }
}

#endif
