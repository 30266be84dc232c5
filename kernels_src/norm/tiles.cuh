// How blocks walk over arrays that are indexed (sample, pixel, channel). gpurt/families/norms/tiles.py plans it.
//
// A block has `across` threads along the channels and `down` along the pixels. Its tile is one strip of a sample's
// channels, and every `splits`-th step of its pixels. A thread keeps the same channels for the whole tile, so their
// coefficients and sums stay in its registers. In a step it makes kDepth x kHeld accesses to each array.
#pragma once

#include "gpurt/prelude.cuh"
#include "gpurt/vendor/fast_math.cuh"

#define GPURT_TILED extern "C" __global__ void __launch_bounds__(GPURT_THREADS, GPURT_RESIDENT)

namespace gpurt {

using X = GPURT_X;

constexpr bool kChannelsLast = GPURT_CHANNELS_LAST;
constexpr int kMostThreads = GPURT_THREADS;
constexpr int kRun = GPURT_RUN;  // the elements in an access
constexpr int kChannels = kChannelsLast ? kRun : 1, kPixels = kChannelsLast ? 1 : kRun;
constexpr int kDepth = GPURT_DEPTH, kHeld = GPURT_HELD;  // accesses along the pixels, and along the channels

// kRun adjacent elements. Those of 16 bits stay packed in words until they are used.
template <class T>
struct Access {
  static constexpr bool kIsPacked = sizeof(T) == 2 && kRun > 1;
  Vector<Select<kIsPacked, u32, T>, kIsPacked ? kRun / 2 : kRun> stored;

  GPURT_INLINE float operator[](int i) const {
    if constexpr (kIsPacked && is_same<T, bf16>) {
      return bit_cast<float>(i % 2 ? stored.items[i / 2] & 0xffff0000u : stored.items[i / 2] << 16);
    } else if constexpr (kIsPacked) {
      return fast_widen(f16{u16(stored.items[i / 2] >> i % 2 * 16)});
    } else if constexpr (is_same<T, f16>) {
      return fast_widen(stored.items[i]);
    } else {
      return convert<float>(stored.items[i]);
    }
  }
};

template <class T>
GPURT_INLINE Access<T> load(const T* from) {
  return {*reinterpret_cast<const decltype(Access<T>::stored)*>(from)};
}

// Stores value(i), rounded, as the i-th element of an access.
template <class T, class Value>
GPURT_INLINE void store(T* to, Value value) {
  if constexpr (kRun == 1) {
    *to = narrow_pair<T>(value(0), 0).items[0];
  } else {
    Vector<Vector<T, 2>, kRun / 2> pairs;
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) pairs.items[i] = narrow_pair<T>(value(2 * i), value(2 * i + 1));
    using Words = Vector<u32, sizeof(pairs) / 4>;
    *reinterpret_cast<Words*>(to) = bit_cast<Words>(pairs);
  }
}

struct Tiling {
  u64 tiles;
  i64 pixels, steps;
  int channels, across, down, strips, splits;
};

// A thread's place in its tile.
struct Thread {
  const Tiling& tiling;
  i64 sample;
  int strip, split, row, column;

  GPURT_INLINE Thread(const Tiling& tiling, u64 tile) : tiling(tiling) {
    u64 line = tile / u32(tiling.splits);
    sample = line / u32(tiling.strips);
    strip = line - sample * tiling.strips, split = tile - line * tiling.splits;
    row = kChannelsLast ? threadIdx.x / tiling.across : threadIdx.x % tiling.down;
    column = kChannelsLast ? threadIdx.x % tiling.across : threadIdx.x / tiling.down;
  }

  // A block is rounded up to whole warps, which may leave a few threads with no place.
  GPURT_INLINE bool is_placed() const { return kChannelsLast ? row < tiling.down : column < tiling.across; }

  GPURT_INLINE int channel(int held = 0) const { return ((strip * kHeld + held) * tiling.across + column) * kChannels; }
  GPURT_INLINE bool has(int held = 0) const { return is_placed() && channel(held) < tiling.channels; }

  // The c-th channel of an access. It is clamped, so that any thread may read its coefficients.
  GPURT_INLINE int clamped_channel(int c, int held = 0) const {
    return smaller(channel(held), tiling.channels - kChannels) + c;
  }
};

// A thread's pixels in one step.
struct Step {
  i64 first;
  int gap, left;

  GPURT_INLINE Step(const Thread& thread, i64 index) : gap(thread.tiling.down * kPixels) {
    first = index * (kDepth * gap) + thread.row * kPixels;
    left = smaller<i64>(thread.tiling.pixels - first, kDepth * gap);
  }

  GPURT_INLINE i64 pixel(int i) const { return first + i * gap; }
  GPURT_INLINE bool has(int i) const { return i * gap < left; }
};

// The last of the channel and the pixel is contiguous, and `stride` is the other's.
template <class T>
struct Tensor {
  T* data;
  i64 sample_stride, stride;

  GPURT_INLINE T* at(const Thread& thread, const Step& step, int i, int held = 0) const {
    i64 pixel_stride = kChannelsLast ? stride : 1, channel_stride = kChannelsLast ? 1 : stride;
    T* first = data + thread.sample * sample_stride + thread.channel() * channel_stride + step.first * pixel_stride;
    return first + i * (step.gap * pixel_stride) + held * (thread.tiling.across * kChannels * channel_stride);
  }
};

// A second pass goes in reverse, so that it starts with what the first left in L2.
enum class Order { forward, reverse };

template <Order kOrder, class Visit>
GPURT_INLINE void for_each_tile(const Tiling& tiling, Visit visit) {
#pragma unroll 1
  for (u64 tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
    visit(Thread(tiling, kOrder == Order::reverse ? tiling.tiles - 1 - tile : tile));
  }
}

template <Order kOrder, class Visit>
GPURT_INLINE void for_each_step(const Thread& thread, Visit visit) {
  const Tiling& tiling = thread.tiling;
#pragma unroll 1
  for (i64 step = thread.split; step < tiling.steps; step += tiling.splits) {
    visit(Step(thread, kOrder == Order::reverse ? tiling.steps - 1 - step : step));
  }
}

// Calls visit(i, held) for each of a step's accesses that lies within the array.
template <class Visit>
GPURT_INLINE void for_each_access(const Thread& thread, const Step& step, Visit visit) {
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      if (step.has(i) && thread.has(held)) visit(i, held);
    }
  }
}

// Calls visit(i, held, element) for each element of each access, whether or not it lies within the array.
template <class Visit>
GPURT_INLINE void for_each_element(Visit visit) {
#pragma unroll
  for (int n = 0; n < kDepth * kHeld * kRun; ++n) visit(n / (kHeld * kRun), n / kRun % kHeld, n % kRun);
}

// All of a step's accesses to one array, whose loads are in flight together. Those outside it are zeros.
template <class T>
struct Fragment {
  Access<T> accesses[kDepth][kHeld] = {};

  Fragment() = default;
  GPURT_INLINE Fragment(const Tensor<const T>& array, const Thread& thread, const Step& step) {
    for_each_access(thread, step, [&](int i, int held) { accesses[i][held] = load(array.at(thread, step, i, held)); });
  }

  GPURT_INLINE float operator()(int i, int held, int element) const { return accesses[i][held][element]; }
};

}  // namespace gpurt
