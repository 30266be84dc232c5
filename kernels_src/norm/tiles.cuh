// How blocks walk over arrays that are indexed (sample, pixel, channel). gpurt/families/norms/tiles.py plans it.
//
// A block has `across` threads along the channels and `down` along the pixels. Its tile is one strip of a sample's
// channels, and every `splits`-th step of its pixels. A thread keeps the same channels for the whole tile, so their
// coefficients and sums stay in its registers. In a step it makes kDepth x kHeld accesses to each array.
#pragma once

#include "gpurt/prelude.cuh"

#define GPURT_TILED extern "C" __global__ void __launch_bounds__(GPURT_THREADS, GPURT_RESIDENT)

namespace gpurt {

constexpr bool kChannelsLast = GPURT_CHANNELS_LAST;
constexpr bool kShortRows = GPURT_SHORT_ROWS;  // whether a block reads less than a cache line of each channel
constexpr int kMostThreads = GPURT_THREADS;
constexpr int kRun = GPURT_RUN;  // the elements in an access
constexpr int kChannels = kChannelsLast ? kRun : 1, kPixels = kChannelsLast ? 1 : kRun;
constexpr int kDepth = GPURT_DEPTH, kHeld = GPURT_HELD;  // accesses along the pixels, and along the channels

// The pixels that a block covers with one access of each thread are a slot, and a step is kDepth slots.
struct Tiling {
  u64 tiles;
  i64 pixels;
  int steps, whole_slots, last_pixels;  // The last pixels follow the whole slots.
  int channels, across, down, strips, splits;
};

// A thread's place in its tile.
struct Thread {
  const Tiling& tiling;
  i64 sample;
  int strip, split, row, column;
  int slots;  // those in which it has a pixel

  GPURT_INLINE Thread(const Tiling& tiling, u64 tile) : tiling(tiling) {
    u64 line = tile / u32(tiling.splits);
    sample = line / u32(tiling.strips);
    strip = line - sample * tiling.strips, split = tile - line * tiling.splits;
    row = kChannelsLast ? threadIdx.x / tiling.across : threadIdx.x % tiling.down;
    column = kChannelsLast ? threadIdx.x % tiling.across : threadIdx.x / tiling.down;
    slots = is_placed() ? tiling.whole_slots + (row * kPixels < tiling.last_pixels) : 0;
  }

  // A block is rounded up to whole warps, which may leave a few threads with no place.
  GPURT_INLINE bool is_placed() const { return kChannelsLast ? row < tiling.down : column < tiling.across; }

  GPURT_INLINE int channel(int held = 0) const { return ((strip * kHeld + held) * tiling.across + column) * kChannels; }

  // The c-th channel of an access. It is clamped, so that any thread may read its coefficients.
  GPURT_INLINE int clamped_channel(int c, int held = 0) const {
    return smaller(channel(held), tiling.channels - kChannels) + c;
  }
};

struct Step {
  const Thread& thread;
  int first_slot;

  GPURT_INLINE bool has(int i) const { return first_slot + i < thread.slots; }

  template <class Index>
  GPURT_INLINE Index pixel(int i) const { return (Index(first_slot + i) * thread.tiling.down + thread.row) * kPixels; }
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
  for (int step = thread.split; step < tiling.steps; step += tiling.splits) {
    visit(Step{thread, (kOrder == Order::reverse ? tiling.steps - 1 - step : step) * kDepth});
  }
}

// Calls visit(held, c, channel) for each of a thread's channels.
template <class Visit>
GPURT_INLINE void for_each_channel(const Thread& thread, Visit visit) {
#pragma unroll
  for (int n = 0; n < kHeld * kChannels; ++n) {
    visit(n / kChannels, n % kChannels, thread.clamped_channel(n % kChannels, n / kChannels));
  }
}

// Calls visit(i, held) for each of a step's accesses that lies within the array.
template <class Visit>
GPURT_INLINE void for_each_access(const Step& step, Visit visit) {
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      if (step.has(i) && step.thread.channel(held) < step.thread.tiling.channels) visit(i, held);
    }
  }
}

// Calls visit(i, held, element) for each element of those accesses. The branches also keep the compiler from
// starting on one access before it has issued the loads of the others.
template <class Visit>
GPURT_INLINE void for_each_element(const Step& step, Visit visit) {
  for_each_access(step, [&](int i, int held) GPURT_INLINED {
#pragma unroll
    for (int element = 0; element < kRun; ++element) visit(i, held, element);
  });
}

}  // namespace gpurt
