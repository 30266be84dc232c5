// Finds the scales of small blocks and quantizes them, reading x once. kThreadsPerScale threads, either part of a warp
// or the whole thread block, hold one quantization block in their registers.
#include "fp8/scaling.cuh"

using namespace gpurt;

using Fp8 = GPURT_FP8;
using Wide = GPURT_WIDE;
constexpr int kThreadsPerScale = GPURT_THREADS_PER_SCALE, kHeld = GPURT_HELD;  // each thread holds kHeld chunks
constexpr int kScalesAtOnce = kElementwiseThreads / kThreadsPerScale, kChunk = kPerChunk<Wide>;

// A block's threads take as many whole rows at a time as they can. The host folds one long row into several.
struct Block {
  i64 x_stride, out_stride;  // from row to row
  u32 row_chunks, chunks;
};

// 16-bit values are compared as raw bits. If widened here, they would all stay in registers until their division.
template <class T>
GPURT_INLINE u32 thread_amax(const Chunk<u32> (&held)[kHeld]) {
  u32 amax = 0, high = 0;
#pragma unroll
  for (int i = 0; i < kHeld * kChunk; ++i) {
    if constexpr (sizeof(T) > 2) {
      amax = larger(amax, magnitude_bits(convert<float>(bit_cast<Chunk<T>>(held[i / kChunk]).items[i % kChunk])));
    } else if (u32 pair = held[i / kChunk].items[i % kChunk / 2]; i % 2) {
      amax = larger(amax, pair & 0x7fff), high = larger(high, pair & 0x7fffffff);
    }
  }
  if constexpr (sizeof(T) == 2) amax = magnitude_bits(T{u16(larger(amax, high >> 16))}.widen());
  return amax;
}

GPURT_INLINE u32 reduce_amax(u32 value) {
  value = largest_of_lanes<smaller(kThreadsPerScale, kWarpSize)>(value);
  if constexpr (kThreadsPerScale > kWarpSize) {
    constexpr int kWarps = kElementwiseThreads / kWarpSize;
    __shared__ u32 of_warp[kWarps];
    __syncthreads();  // the previous block's maxima have been read
    if (lane_index() == 0) of_warp[warp_index()] = value;
    __syncthreads();
    value = largest_of_lanes<kWarps>(of_warp[lane_index() % kWarps]);
  }
  return value;
}

// The shape and the strides step from block to block.
GPURT_ELEMENTWISE quantize_blocks(Shape shape, Strided<Fp8> out, Strided<const Wide> x, Strided<float> scales,
                                  Block block) {
  u32 thread = threadIdx.x % kThreadsPerScale;
  u32 row = thread / block.row_chunks, column = thread % block.row_chunks * kChunk;
  u32 rows = kThreadsPerScale / block.row_chunks;
  int my_chunks = row < rows && thread < block.chunks ? ceil_div(block.chunks - thread, rows * block.row_chunks) : 0;

  for (u64 first = u64(blockIdx.x) * kScalesAtOnce; first < shape.items; first += u64(gridDim.x) * kScalesAtOnce) {
    u64 item = first + threadIdx.x / kThreadsPerScale;
    Position position = shape.locate(item, shape.extents[0], shape.extents[1]);
    auto for_my_chunks = [&](const auto& array, i64 stride, auto visit) {
      auto* chunk = array.at(position) + row * stride + column;
#pragma unroll
      for (int i = 0; i < kHeld; ++i, chunk += rows * stride) {
        if (item < shape.items && i < my_chunks) visit(i, chunk);
      }
    };

    Chunk<u32> held[kHeld] = {};  // as words, so that narrow elements stay packed
    for_my_chunks(x, block.x_stride,
                  [&](int i, const Wide* from) { held[i] = *reinterpret_cast<const Chunk<u32>*>(from); });

    float scale = scale_for<Fp8>(reduce_amax(thread_amax<Wide>(held)));
    if (item < shape.items && thread == 0) *scales.at(position) = scale;
    SharedScale shared(scale);
    for_my_chunks(out, block.out_stride, [&](int i, Fp8* to) {
      auto codes = shared.quantized<Fp8, true>(bit_cast<Chunk<Wide>>(held[i]));
      *reinterpret_cast<decltype(codes)*>(to) = codes;
    });
  }
}
