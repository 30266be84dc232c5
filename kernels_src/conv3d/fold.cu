// Folds a nearest-neighbour enlargement into a filter: for each phase, it sums the taps that fall on one input.
// A thread reads one channel of one filter once, and writes it for every phase. So a warp's reads cover whole lines of
// w in either memory order, and its writes are adjacent. gpurt/ops/conv3d/upsampling/folding.py sets the GPURT_ macros.
#include "conv3d/tensor.cuh"
#include "gpurt/prelude.cuh"

using namespace gpurt;
using T = GPURT_TYPE;

constexpr int kThreads = 128;

struct FoldedAxis {
  int taps, dilation, factor;
  int first;  // which copy of an input lies under the first tap of the first phase

  GPURT_CONSTEXPR int folded_tap(int phase, int tap) const {
    return ((first + phase) % factor + tap * dilation) / factor;
  }
  GPURT_CONSTEXPR int folded_taps(int phase) const { return folded_tap(phase, taps - 1) + 1; }
};

// `out` gets each phase's [filters, depth, height, width, padded_channels] in turn, with the width's phase fastest.
extern "C" __global__ void __launch_bounds__(kThreads)
fold(T* out, Tensor<const T> w, u64 filters, int channels, int padded_channels) {
  constexpr FoldedAxis kZ = {GPURT_DEPTH}, kY = {GPURT_HEIGHT}, kX = {GPURT_WIDTH};
  constexpr int kTaps = kZ.taps * kY.taps * kX.taps, kPhases = kZ.factor * kY.factor * kX.factor;

  u64 items = filters * padded_channels;
  for (u64 item = u64(blockIdx.x) * kThreads + threadIdx.x; item < items; item += u64(gridDim.x) * kThreads) {
    u64 filter = item / padded_channels;
    int channel = item % padded_channels;
    T weights[kTaps] = {};
    if (channel < channels) {
#pragma unroll
      for (int i = 0; i < kTaps; ++i) {
        weights[i] = w.at(filter, i / kX.taps / kY.taps, i / kX.taps % kY.taps, i % kX.taps, channel);
      }
    }

    T* phase_out = out + channel;
#pragma unroll
    for (int phase = 0; phase < kPhases; ++phase) {
      int pz = phase / kX.factor / kY.factor, py = phase / kX.factor % kY.factor, px = phase % kX.factor;
      int rows = kY.folded_taps(py), columns = kX.folded_taps(px), taps = kZ.folded_taps(pz) * rows * columns;
      float sums[kTaps] = {};
#pragma unroll
      for (int i = 0; i < kTaps; ++i) {
        int z = kZ.folded_tap(pz, i / kX.taps / kY.taps), y = kY.folded_tap(py, i / kX.taps % kY.taps);
        sums[(z * rows + y) * columns + kX.folded_tap(px, i % kX.taps)] += convert<float>(weights[i]);
      }
#pragma unroll
      for (int i = 0; i < kTaps; ++i) {
        if (i < taps) phase_out[(filter * taps + i) * padded_channels] = narrow_pair<T>(sums[i], 0).items[0];
      }
      phase_out += taps * items;
    }
  }
}
