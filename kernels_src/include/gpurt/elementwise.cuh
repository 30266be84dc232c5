// Visits every element of some strided arrays. gpurt/runtime/arrays/elementwise.py launches such kernels.
#pragma once

#include "gpurt/prelude.cuh"

namespace gpurt {

constexpr int kElementwiseThreads = 256, kMaxAxes = 6;

// A position on each axis, fastest first.
struct Position {
  i64 on[kMaxAxes];
  int axes;
};

struct Shape {
  u64 items;  // the number of work items; each kernel defines what an item is
  i64 axes, extents[kMaxAxes];

  // Converts an item's index to its position. The first two axes have `first` and `second` items, and every other axis
  // has one item for each element.
  GPURT_INLINE Position locate(u64 item, u64 first, u64 second) const {
    Position position = {{}, int(axes)};
#pragma unroll
    for (int i = 0; i < kMaxAxes; ++i) {
      if (i + 1 == axes) position.on[i] = item;
      if (i + 1 >= axes) break;
      u64 count = i == 0 ? first : i == 1 ? second : extents[i], outer = item / count;
      position.on[i] = item - outer * count;
      item = outer;
    }
    return position;
  }
};

template <class T>
struct Strided {
  T* data;
  i64 strides[kMaxAxes];  // in elements

  GPURT_INLINE T* at(const Position& position) const {
    T* element = data;
#pragma unroll
    for (int i = 0; i < kMaxAxes; ++i) {
      if (i >= position.axes) break;
      element += position.on[i] * strides[i];
    }
    return element;
  }
};

// A run is one thread's kCount elements of the first axis. If kAdjacent, they move as one vector access, which needs
// every array to be aligned or broadcast along that axis. Otherwise 32 threads interleave their elements, so that the
// accesses still coalesce.
template <int kCount, bool kAdjacent>
class Run {
 public:
  static constexpr int kSpacing = kAdjacent ? 1 : 32;

  GPURT_INLINE Run(const Shape& shape, u64 item) {
    constexpr int kSpan = kCount * kSpacing;
    position_ = shape.locate(item, (u64(shape.extents[0]) + kSpan - 1) / kSpan * kSpacing, shape.extents[1]);
    position_.on[0] = u64(position_.on[0]) / kSpacing * kSpan + u64(position_.on[0]) % kSpacing;
    left_ = smaller<i64>(shape.extents[0] - position_.on[0], kSpan);
  }

  GPURT_INLINE bool has(int i) const { return kAdjacent || i * kSpacing < left_; }

  template <class T>
  GPURT_INLINE T* address(const Strided<T>& array, int i) const {
    return array.at(position_) + i * kSpacing * array.strides[0];
  }

  template <class T>
  GPURT_INLINE Vector<T, kCount> load(const Strided<const T>& array) const {
    const T* first = array.at(position_);
    if (kAdjacent && array.strides[0]) return *reinterpret_cast<const Vector<T, kCount>*>(first);
    Vector<T, kCount> values = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i, first += kAdjacent ? 0 : kSpacing * array.strides[0]) {
      if (has(i)) values.items[i] = *first;
    }
    return values;
  }

  // Stores value(i) as the i-th element.
  template <class T, class Value>
  GPURT_INLINE void store(const Strided<T>& array, Value value) const {
    T* first = array.at(position_);
    Vector<T, kCount> values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values.items[i] = value(i);
      if (!kAdjacent && has(i)) first[i * kSpacing * array.strides[0]] = values.items[i];
    }
    if (kAdjacent) *reinterpret_cast<Vector<T, kCount>*>(first) = values;
  }

 private:
  Position position_;
  int left_;
};

#ifdef GPURT_RUN

constexpr int kRun = GPURT_RUN;
using ThreadRun = Run<kRun, GPURT_ADJACENT>;

template <class Visit>
GPURT_INLINE void for_each_run(const Shape& shape, Visit visit) {
  u64 threads = u64(gridDim.x) * kElementwiseThreads;
  for (u64 item = u64(blockIdx.x) * kElementwiseThreads + threadIdx.x; item < shape.items; item += threads) {
    visit(ThreadRun(shape, item));
  }
}

#endif

// Returns the maximum of `value` over each aligned group of kLanes lanes.
template <int kLanes>
GPURT_INLINE u32 largest_of_lanes(u32 value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = larger(value, shuffle(value, lane_index() ^ distance));
  }
  return value;
}

// The bits of |value|. As integers they sort like the magnitudes, with NaN above infinity.
GPURT_INLINE u32 magnitude_bits(float value) { return bit_cast<u32>(value) & 0x7fffffffu; }

}  // namespace gpurt

#define GPURT_ELEMENTWISE extern "C" __global__ void __launch_bounds__(gpurt::kElementwiseThreads)
