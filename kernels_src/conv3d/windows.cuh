// How the portable kernels find and load the inputs under a filter, chunk by chunk.
#pragma once

#include "conv3d/geometry.cuh"
#include "conv3d/intrinsics.cuh"
#include "gpurt/tile/main_loop.cuh"

using namespace gpurt;

using In = GPURT_IN;
using Shape = Tiling<GPURT_TILING>;
using Words = Chunk<u32>;

// The warps may leave some columns unused, which gives widths that the shared tiles cannot have, such as 96.
constexpr int kFilters = Shape::kColumns / Shape::kWarpColumns * Shape::kWarpColumns;

// Each group's channels are contiguous, and fill whole chunks.
struct Input {
  const Words* data;
  u32 strides[3], sample_stride;  // in chunks
  Divisor group_chunks;
  u32 depth;  // of one filter, in chunks
};

// One chunk of a filter.
struct Tap {
  bool exists;
  u32 channel, index[3];

  GPURT_INLINE Tap(const Input& x, const Geometry& geometry, u32 chunk) : exists(chunk < x.depth) {
    channel = x.group_chunks.divide(chunk);
    index[2] = geometry.axes[2].taps.divide(chunk);
    index[1] = geometry.axes[1].taps.divide(chunk);
    index[0] = chunk;
  }
};

// The inputs under one output pixel, for any geometry.
struct alignas(16) Window {
  int origin[3];
  u32 sample;

  static GPURT_INLINE Window of(const Input&, const Geometry& geometry, u32 pixel) {
    Window window;
#pragma unroll
    for (int a = 2; a >= 0; --a) window.origin[a] = geometry.axes[a].origin(geometry.axes[a].outputs.divide(pixel));
    window.sample = pixel;
    return window;
  }

  // Sets `from` to the tap's chunk, and says whether that is inside the input.
  GPURT_INLINE bool locate(const Input& x, const Geometry& geometry, const Tap& tap, const Words*& from) const {
    u64 offset = u64(sample) * x.sample_stride;
    bool present = tap.exists;
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      int at = origin[a] + tap.index[a] * geometry.axes[a].dilation;
      present &= geometry.axes[a].apply_padding(padding_of(a), at);
      offset += u64(u32(at)) * x.strides[a];
    }
    from = x.data + tap.channel + offset;
    return present;
  }
};

// A faster Window, for zero padding and at most 31 taps along the three axes together. Everything that depends on the
// tap is common to a thread's rows, which leaves one addition and one test for each row.
struct alignas(16) MaskedWindow {
  static constexpr u32 kPastTheEnd = 1u << 31;

  const Words* origin;
  u32 outside;  // a bit for each tap of the depth, then of the height, then of the width

  static GPURT_INLINE MaskedWindow of(const Input& x, const Geometry& geometry, u32 pixel) {
    Window window = Window::of(x, geometry, pixel);
    u64 offset = u64(window.sample) * x.sample_stride;
    u32 outside = 0;
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      const Axis& axis = geometry.axes[a];
      offset += i64(window.origin[a]) * x.strides[a];
      outside = outside << axis.taps.value | taps_outside(axis, window.origin[a]);
    }
    return {x.data + offset, outside | kPastTheEnd};
  }

  GPURT_INLINE MaskedWindow of_lane(int lane) const {
    auto halves = bit_cast<Vector<u32, 2>>(origin);
    for (u32& half : halves.items) half = shuffle(half, lane);
    return {bit_cast<const Words*>(halves), shuffle(outside, lane)};
  }

  GPURT_INLINE bool locate(const Input& x, const Geometry& geometry, const Tap& tap, const Words*& from) const {
    u64 offset = tap.channel;
    u32 bits = 0, first_bit = 0;
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      offset += u64(tap.index[a] * geometry.axes[a].dilation) * x.strides[a];
      bits |= 1u << (first_bit + tap.index[a]) % 32;  // a tap past the end may have any index
      first_bit += geometry.axes[a].taps.value;
    }
    from = origin + offset;
    return !(outside & (tap.exists ? bits : kPastTheEnd));
  }

 private:
  static GPURT_INLINE u32 taps_outside(const Axis& axis, int origin) {
    int taps = axis.taps.value;
    if (axis.dilation == 1) {
      int first = clamp(-origin, 0, taps), end = clamp(axis.size - origin, 0, taps);
      return (1u << taps) - 1 - ((1u << end) - (1u << first));
    }
    u32 outside = 0;
#pragma unroll 1
    for (int tap = 0; tap < taps; ++tap) outside |= u32(u32(origin + tap * axis.dilation) >= u32(axis.size)) << tap;
    return outside;
  }
};

// Copies a thread's chunks of a tile's first kRows rows, through registers on a device without asynchronous copies.
template <class Tile, int kRows, bool kCached>
class ChunkMover {
 public:
  using Map = ThreadMap<Tile, Shape::kThreads>;
  static constexpr int kCount = ceil_div(kRows, Map::kRowStep);
  static constexpr bool kAllowsPrefetch = kHasAsyncCopies;

  GPURT_INLINE void start(Tile& tile, int i, const Words* from, bool present) {
    if constexpr (!kHasAsyncCopies) {
      held_[i] = present ? *from : Words{};
    } else if constexpr (kCached) {
      copy_async_cached(&Map::chunk(tile, i), from, present);
    } else {
      copy_async(&Map::chunk(tile, i), from, present);
    }
  }

  GPURT_INLINE void finish(Tile& tile) {
    if constexpr (!kHasAsyncCopies) {
      if (Map::is_idle()) return;
#pragma unroll
      for (int i = 0; i < kCount; ++i) Map::chunk(tile, i) = bit_cast<Chunk<In>>(held_[i]);
    }
  }

 private:
  Words held_[kCount];
};
