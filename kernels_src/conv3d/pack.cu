// Copies a strided array to dense memory, and pads each group's channels with zeros.
// A thread gathers the elements of a few chunks, and then writes each chunk whole.
// gpurt/ops/conv3d/packing.py sets the GPURT_ macros, and keeps a launch below 2^31 chunks.
#include "gpurt/divisor.cuh"
#include "gpurt/prelude.cuh"

using namespace gpurt;
using Bits = GPURT_BITS;

constexpr int kThreads = 256, kInFlight = 4, kMaxAxes = 5;

// Strides are in elements. The axes lead to a group's first channel, fastest first.
struct Walk {
  i64 channel_stride, strides[kMaxAxes];
  Divisor group_chunks, extents[kMaxAxes - 1];  // the slowest axis needs no division
  int axes, channels;

  GPURT_INLINE i64 offset_of(u32 group) const {
    i64 offset = 0;
#pragma unroll
    for (int a = 0; a < kMaxAxes - 1; ++a) {
      if (a + 1 == axes) return offset + group * strides[a];
      offset += extents[a].divide(group) * strides[a];
    }
    return offset + group * strides[kMaxAxes - 1];
  }
};

extern "C" __global__ void __launch_bounds__(kThreads)
pack(Chunk<u32>* out, const Bits* source, Walk walk, u32 chunks) {
  constexpr u32 kPerBlock = kThreads * kInFlight;
  for (u32 first = blockIdx.x * kPerBlock + threadIdx.x; first < chunks; first += gridDim.x * kPerBlock) {
    // Each element gets its own register, since packing two together would wait for their loads.
    u32 held[kInFlight][kPerChunk<Bits>];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      u32 group = smaller(first + i * kThreads, chunks - 1);
      int channel = walk.group_chunks.divide(group) * kPerChunk<Bits>;
      const Bits* from = source + walk.offset_of(group) + channel * walk.channel_stride;
#pragma unroll
      for (int j = 0; j < kPerChunk<Bits>; ++j, from += walk.channel_stride) {
        held[i][j] = j < walk.channels - channel ? *from : 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      Chunk<u32> chunk;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if constexpr (sizeof(Bits) == 2) {
          chunk.items[j] = held[i][2 * j] | held[i][2 * j + 1] << 16;
        } else {
          chunk.items[j] = held[i][j];
        }
      }
      if (first + i * kThreads < chunks) out[first + i * kThreads] = chunk;
    }
  }
}
