// The forward kernel's epilogue, which stores a warp's accumulator for one M tile. A thread has two pixels, eight rows
// apart, and two adjacent filters out of every eight.
#pragma once

#include "conv3d/hopper/problem.cuh"
#include "gpurt/hopper/epilogue.cuh"

constexpr int kMTileAccs = kFilters / 2;

// Whether every pixel of the output and of the residual starts on a chunk, and has whole chunks.
constexpr bool kChunked = GPURT_CHUNKED;

using Pair = Vector<In, 2>;
using PairBits = Vector<u32, sizeof(Pair) / sizeof(u32)>;

// Shared memory through which a warp regroups pairs into whole chunks. It holds 16 pixels of 32 filters.
using Exchange = Chunk<u32>[2][kWarpSize];

// One pixel's filters. They are adjacent unless the channels come first in memory.
template <class T>
struct Strided {
  T* data;
  i64 stride;

  GPURT_INLINE T& operator[](int filter) const { return data[filter * stride]; }
  GPURT_INLINE Strided from(int filter) const { return {data + filter * stride, stride}; }
};

// Where one of a thread's pixels lies, from the tile's first filter on.
struct Destination {
  Strided<Out> out;
  Strided<const In> residual;
  int filters;  // zero if the pixel is out of bounds
};

GPURT_INLINE void add_residual(float* acc, const Destination (&to)[2]) {
#pragma unroll
  for (int i = 0; i < kMTileAccs; i += 2) {
    const Destination& mine = to[i / 2 % 2];
    int filter = Accumulator::n(i);
    Pair pair = {};
    if constexpr (kChunked) {
      if (filter < mine.filters) pair = bit_cast<Pair>(*reinterpret_cast<const PairBits*>(&mine.residual[filter]));
    } else {
      if (filter < mine.filters) pair.items[0] = mine.residual[filter];
      if (filter + 1 < mine.filters) pair.items[1] = mine.residual[filter + 1];
    }
    acc[i] += convert<float>(pair.items[0]), acc[i + 1] += convert<float>(pair.items[1]);
  }
}

GPURT_INLINE Vector<Out, 2> finish_pair(const float* acc) {
  constexpr Activation kActivation = Activation::GPURT_ACTIVATION;
  return narrow_pair<Out>(activate<kActivation>(acc[0]), activate<kActivation>(acc[1]));
}

// Four threads' pairs of float32 fill a sector, so they need no regrouping.
GPURT_INLINE void store_pairs(const float* acc, const Destination (&to)[2]) {
#pragma unroll
  for (int i = 0; i < kMTileAccs; i += 2) {
    const Destination& mine = to[i / 2 % 2];
    int filter = Accumulator::n(i);
    Vector<Out, 2> pair = finish_pair(acc + i);
    if constexpr (kChunked) {
      if (filter < mine.filters) *reinterpret_cast<Vector<Out, 2>*>(&mine.out[filter]) = pair;
    } else {
      if (filter < mine.filters) mine.out[filter] = pair.items[0];
      if (filter + 1 < mine.filters) mine.out[filter + 1] = pair.items[1];
    }
  }
}

// The four threads that share a pixel each store one chunk of every 32 filters.
template <class Word = u32>  // a template, so that it is not compiled for a 32-bit Out
GPURT_INLINE void store_chunks(const float* acc, const Destination (&to)[2], Exchange& exchange) {
  u32 lane = lane_index();
  u32 given = lane % 8 * 4 + (lane / 8 ^ lane % 8 / 2), taken = lane ^ lane / 8;  // swizzled against bank conflicts
#pragma unroll
  for (int first = 0; first < kFilters; first += 32) {
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Chunk<u32> blocks = {};
#pragma unroll
      for (int i = 0; i < smaller(4, (kFilters - first) / 8); ++i) {
        blocks.items[i] = bit_cast<Word>(finish_pair(acc + first / 2 + 4 * i + 2 * half));
      }
      stmatrix<false>(shared_address(&exchange[half][given]), blocks);
    }
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int filter = first + lane % 4 * 8;
      Chunk<u32> chunk = exchange[half][taken];
      if (filter < to[half].filters) *reinterpret_cast<Chunk<u32>*>(&to[half].out[filter]) = chunk;
    }
  }
}

GPURT_INLINE void store_m_tile(float* acc, const Destination (&to)[2], Exchange& exchange) {
  if constexpr (GPURT_HAS_RESIDUAL) add_residual(acc, to);
  if constexpr (kChunked && sizeof(Out) == 2) {
    store_chunks(acc, to, exchange);
  } else {
    store_pairs(acc, to);
  }
}
