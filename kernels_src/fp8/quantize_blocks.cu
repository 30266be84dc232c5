// Finds the scales of small blocks and quantizes them, reading x once. A team of threads, either part
// of a warp or the whole thread block, holds one block in its registers.
#include "fp8/scaling.cuh"

using namespace gpurt;

using Fp8 = GPURT_FP8;
using Wide = GPURT_WIDE;
constexpr int kTeam = GPURT_TEAM, kHeld = GPURT_HELD;  // threads, and the chunks that each holds
constexpr int kTeams = kElementwiseThreads / kTeam, kChunk = kPerChunk<Wide>;

struct Block {
  i64 x_stride, out_stride;  // from row to row
  u32 row_chunks, chunks;
};

GPURT_INLINE u32 largest_in_team(u32 value) {
  value = largest_of_lanes<smaller(kTeam, kWarpSize)>(value);
  if constexpr (kTeam > kWarpSize) {
    constexpr int kWarps = kElementwiseThreads / kWarpSize;
    __shared__ u32 of_warp[kWarps];
    __syncthreads();  // the previous block's have been read
    if (lane_index() == 0) of_warp[warp_index()] = value;
    __syncthreads();
    value = largest_of_lanes<kWarps>(of_warp[lane_index() % kWarps]);
  }
  return value;
}

// The shape and the strides step from block to block.
GPURT_ELEMENTWISE quantize_blocks(Shape shape, Strided<Fp8> out, Strided<const Wide> x, Strided<float> scales, Block block) {
  for (u64 first = u64(blockIdx.x) * kTeams; first < shape.items; first += u64(gridDim.x) * kTeams) {
    u64 item = first + threadIdx.x / kTeam;
    Position position = shape.locate(item, shape.extents[0], shape.extents[1]);
    auto for_my_chunks = [&](i64 stride, auto visit) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        u32 chunk = threadIdx.x % kTeam + i * kTeam, row = GPURT_ONE_ROW ? 0 : chunk / block.row_chunks;
        if (item < shape.items && chunk < block.chunks) visit(i, row * stride + (chunk - row * block.row_chunks) * kChunk);
      }
    };

    Chunk<u32> held[kHeld] = {};  // as words, so that narrow elements stay packed
    const Wide* source = x.at(position);
    for_my_chunks(block.x_stride, [&](int i, i64 offset) { held[i] = *reinterpret_cast<const Chunk<u32>*>(source + offset); });
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < kHeld * kChunk; ++i) {
      largest = larger(largest, magnitude_bits(convert<float>(bit_cast<Chunk<Wide>>(held[i / kChunk]).items[i % kChunk])));
    }

    float scale = scale_for<Fp8>(largest_in_team(largest));
    if (item < shape.items && threadIdx.x % kTeam == 0) *scales.at(position) = scale;
    Fp8* target = out.at(position);
    for_my_chunks(block.out_stride, [&](int i, i64 offset) {
      auto codes = quantize<Fp8>(bit_cast<Chunk<Wide>>(held[i]), [&](int) { return scale; });
      *reinterpret_cast<decltype(codes)*>(target + offset) = codes;
    });
  }
}
