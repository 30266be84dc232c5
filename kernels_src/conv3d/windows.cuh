// How the portable kernels find and load the inputs under a filter, chunk by chunk.
#pragma once

#include "conv3d/geometry.cuh"
#include "conv3d/intrinsics.cuh"
#include "gpurt/tile/main_loop.cuh"

using namespace gpurt;

using In = GPURT_IN;
using Shape = Tiling<GPURT_TILING>;
using Words = Chunk<u32>;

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

// Copies a thread's chunks of a tile's first kRows rows, through registers on a device without asynchronous copies.
template <class Tile, int kRows, bool kCached>
class ChunkMover {
 public:
  using Map = ThreadMap<Tile, Shape::kThreads>;
  static constexpr int kCount = ceil_div(kRows, Map::kRowStep);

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
