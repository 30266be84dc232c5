// The forward kernel's epilogue, which stores a warp's accumulator for one M tile. A thread has two pixels, eight rows
// apart, and two adjacent filters out of every eight.
#pragma once

#include "conv3d/hopper/problem.cuh"
#include "gpurt/hopper/epilogue.cuh"
#include "gpurt/vendor/addresses.cuh"
#include "gpurt/vendor/fast_math.cuh"

constexpr int kMTileAccs = kFilters / 2;

// Whether every pixel of the output and of the residual starts on a chunk, and has whole chunks.
constexpr bool kChunked = GPURT_CHUNKED;

using Pair = Vector<In, 2>;
using PairBits = Vector<u32, sizeof(Pair) / sizeof(u32)>;

// Shared memory through which a warp regroups pairs into whole chunks, or back. It holds 16 pixels of 32 filters, and
// is swizzled against bank conflicts.
struct Exchange {
  Chunk<u32> chunks[2][kWarpSize];

  // This lane's row for stmatrix and ldmatrix.
  GPURT_INLINE u32 row(int half) const {
    u32 lane = lane_index();
    return shared_address(&chunks[half][lane % 8 * 4 + (lane / 8 ^ lane % 8 / 2)]);
  }

  // The four threads that share a pixel each own one of its chunks.
  GPURT_INLINE Chunk<u32>& chunk(int half) { return chunks[half][lane_index() ^ lane_index() / 8]; }
  static GPURT_INLINE int chunk_filter() { return lane_index() % 4 * 8; }
};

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

GPURT_INLINE void add_pair(float* acc, Pair pair) {
  acc[0] += fast_widen(pair.items[0]), acc[1] += fast_widen(pair.items[1]);
}

// Starts bringing a pixel's residual into L2. The four threads that share the pixel take its lines in turn.
GPURT_INLINE void prefetch_residual(const Destination& to) {
  constexpr int kLine = 128 / sizeof(In);
#pragma unroll
  for (int first = 0; first < kFilters; first += 4 * kLine) {
    int filter = first + lane_index() % 4 * kLine;
    if (filter < to.filters) prefetch_to_l2(&to.residual[filter]);
  }
}

// Loads of pairs would each touch eight lines, and take as long as a tenth of the tile's products.
template <class Word = u32>  // a template, so that it is not compiled for a 32-bit In
GPURT_INLINE void add_residual_chunks(float* acc, const Destination (&to)[2], Exchange& exchange) {
  Chunk<u32> loaded[ceil_div(kFilters, 32)][2] = {};
#pragma unroll
  for (int first = 0; first < kFilters; first += 32) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int filter = first + Exchange::chunk_filter();
      const auto* source = reinterpret_cast<const Chunk<u32>*>(&to[half].residual[filter]);
      if (filter < to[half].filters) loaded[first / 32][half] = *source;
    }
  }
#pragma unroll
  for (int first = 0; first < kFilters; first += 32) {
    __syncwarp();
    exchange.chunk(0) = loaded[first / 32][0], exchange.chunk(1) = loaded[first / 32][1];
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Chunk<u32> blocks = ldmatrix(exchange.row(half));
#pragma unroll
      for (int i = 0; i < smaller(4, (kFilters - first) / 8); ++i) {
        add_pair(acc + first / 2 + 4 * i + 2 * half, bit_cast<Pair>(Word{blocks.items[i]}));
      }
    }
  }
}

GPURT_INLINE void add_residual_pairs(float* acc, const Destination (&to)[2]) {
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
    add_pair(acc + i, pair);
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

template <class Word = u32>  // a template, so that it is not compiled for a 32-bit Out
GPURT_INLINE void store_chunks(const float* acc, const Destination (&to)[2], Exchange& exchange) {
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
      stmatrix<false>(exchange.row(half), blocks);
    }
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int filter = first + Exchange::chunk_filter();
      Chunk<u32> chunk = exchange.chunk(half);
      if (filter < to[half].filters) *reinterpret_cast<Chunk<u32>*>(&to[half].out[filter]) = chunk;
    }
  }
}

GPURT_INLINE void store_m_tile(float* acc, const Destination (&to)[2], Exchange& exchange) {
  if constexpr (GPURT_HAS_RESIDUAL && kChunked && sizeof(In) == 2) {
    add_residual_chunks(acc, to, exchange);
  } else if constexpr (GPURT_HAS_RESIDUAL) {
    add_residual_pairs(acc, to);
  }
  if constexpr (kChunked && sizeof(Out) == 2) {
    store_chunks(acc, to, exchange);
  } else {
    store_pairs(acc, to);
  }
}
