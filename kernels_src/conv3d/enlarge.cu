// Enlarges a box of an input by nearest neighbour, into dense memory. A thread moves one chunk of channels at a time.
// gpurt/ops/conv3d/upsampling/enlarging.py launches it.
#include "conv3d/tensor.cuh"
#include "gpurt/prelude.cuh"

using namespace gpurt;

constexpr int kThreads = 256;

struct EnlargedAxis {
  Divisor extent, factor;
  u32 first;  // how many copies of the first input lie before the box
};

struct Enlargement {
  i64 strides[4];  // of the input, in chunks
  EnlargedAxis axes[3];
};

extern "C" __global__ void __launch_bounds__(kThreads)
enlarge(Chunk<u32>* out, const Chunk<u32>* x, Enlargement box, Divisor pixel_chunks, u64 chunks) {
  for (u64 chunk = u64(blockIdx.x) * kThreads + threadIdx.x; chunk < chunks; chunk += u64(gridDim.x) * kThreads) {
    u64 rest = chunk;
    i64 offset = take_remainder(rest, pixel_chunks);
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      u32 at = box.axes[a].first + take_remainder(rest, box.axes[a].extent);
      box.axes[a].factor.divide(at);
      offset += at * box.strides[1 + a];
    }
    out[chunk] = x[offset + i64(rest) * box.strides[0]];
  }
}
