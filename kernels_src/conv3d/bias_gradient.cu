// Sums dy over its pixels. A block has `across` threads along the channels, and the rest along a line of pixels.
// `splits` blocks interleave their steps over the same channels, and each writes a partial sum.
#include "gpurt/prelude.cuh"
#include "gpurt/vendor/fast_math.cuh"

using namespace gpurt;
using T = GPURT_TYPE;

constexpr int kThreads = 256, kInFlight = 8, kAxes = 4;
constexpr int kChannels = GPURT_CHANNELS, kPixels = GPURT_PIXELS;  // per access; at least one of them is 1
using Access = Vector<T, kChannels * kPixels>;

struct Lines {
  const T* data;
  i64 extents[kAxes], strides[kAxes], channel_stride;  // fastest first
};

extern "C" __global__ void __launch_bounds__(kThreads)
bias_gradient(GPURT_OUT* partials, i64 partial_stride, Lines dy, u64 steps, int channels, int across, int splits) {
  __shared__ float sums[kChannels][kThreads];
  int split = blockIdx.x % splits, down = kThreads / across;
  i64 channel = (i64(blockIdx.x / splits) * across + threadIdx.x % across) * kChannels;
  u64 step_pixels = down * kInFlight * kPixels, line_steps = (dy.extents[0] + step_pixels - 1) / step_pixels;

  float total[kChannels] = {};
  for (u64 step = split; step < steps && channel < channels; step += splits) {
    u64 line = step / line_steps;
    i64 pixel = (step - line * line_steps) * step_pixels + threadIdx.x / across * kPixels;
    const T* first = dy.data + channel * dy.channel_stride;
#pragma unroll
    for (int a = 1; a < kAxes; ++a) {
      if (line) first += line % dy.extents[a] * dy.strides[a], line /= dy.extents[a];
    }
    Access read[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, pixel += down * kPixels) {
      if (pixel < dy.extents[0]) read[i] = *reinterpret_cast<const Access*>(first + pixel * dy.strides[0]);
    }
    float part[kChannels] = {};  // summing each step separately reduces the rounding error
#pragma unroll
    for (int i = 0; i < kInFlight * kChannels * kPixels; ++i) {
      part[i % kChannels] += fast_widen(read[i / (kChannels * kPixels)].items[i % (kChannels * kPixels)]);
    }
#pragma unroll
    for (int c = 0; c < kChannels; ++c) total[c] += part[c];
  }

  for (int half = kThreads / 2; half >= across; half /= 2) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sums[c][threadIdx.x] = total[c];
    __syncthreads();
#pragma unroll
    for (int c = 0; c < kChannels; ++c) total[c] += sums[c][threadIdx.x ^ half];
    __syncthreads();
  }
  if (int(threadIdx.x) >= across || channel >= channels) return;
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    partials[(i64(split) * channels + channel + c) * partial_stride] = convert<GPURT_OUT>(total[c]);
  }
}
