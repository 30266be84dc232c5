// conv3d where each filter reads one channel. A thread sums kLanes adjacent filters for a run of kRun outputs along
// the width. A run's outputs are one dilation apart, so that their taps fall on the same inputs, each loaded once.
// gpurt/ops/conv3d/depthwise.py sets the GPURT_ macros.
#include "conv3d/geometry.cuh"
#include "conv3d/intrinsics.cuh"
#include "conv3d/tensor.cuh"
#include "gpurt/matrix.cuh"

using namespace gpurt;
using T = GPURT_TYPE;

constexpr int kThreads = 128, kRun = GPURT_RUN;
constexpr int kLanes = GPURT_CHUNKED ? kPerChunk<T> : 1;  // GPURT_CHUNKED promises whole, aligned chunks in x and w

// The width's taps are taken kTaps at a time: all at once, unless the filter is long.
constexpr int kTaps = GPURT_TAPS;
// A run's inputs are numbered without the gaps that a stride above kTaps leaves.
constexpr int kStride = GPURT_STRIDE, kInputs = (kRun - 1) * kStride + kTaps;

using Lanes = Vector<T, kLanes>;
using Floats = Vector<float, kLanes>;

struct Work {
  u64 items;
  Divisor lanes;       // the filters, in groups of kLanes
  Divisor runs;        // in one row of the output
  Divisor phases;      // the number of runs that interleave
  Divisor multiplier;  // the filters that read one channel
};

struct Run {
  u64 sample;
  u32 d, h, w, filter;
};

// Neighbouring threads step along the contiguous axis first, and then along the height, where they share inputs in L1.
GPURT_INLINE Run find_run(u64 item, const Work& work, const Geometry& geometry) {
  u32 lanes, index;
  (GPURT_CHANNELS_LAST ? lanes : index) = take_remainder(item, GPURT_CHANNELS_LAST ? work.lanes : work.runs);
  u32 h = take_remainder(item, geometry.axes[1].outputs);
  if (GPURT_CHANNELS_LAST) index = take_remainder(item, work.runs);
  u32 d = take_remainder(item, geometry.axes[0].outputs);
  if (!GPURT_CHANNELS_LAST) lanes = take_remainder(item, work.lanes);
  u32 phase = work.phases.divide(index);
  return {item, d, h, index * kRun * geometry.axes[2].dilation + phase, lanes * kLanes};
}

GPURT_INLINE Floats load(const T* from, bool present) {
  using Bits = Select<GPURT_CHUNKED, Chunk<u32>, Lanes>;  // so that narrow elements stay packed
  Bits bits = {};
  if (present) bits = *reinterpret_cast<const Bits*>(from);
  return widen_all(bit_cast<Lanes>(bits));
}

struct Row {
  const T* first;
  i64 stride;
};

GPURT_INLINE Row find_row(const Frames<const T>& input, u64 sample, int d, int h, u32 channel) {
  int frames = GPURT_HAS_HISTORY ? input.history_frames : 0;
  if (GPURT_HAS_HISTORY && d < frames) return {&input.history.at(sample, d, h, 0, channel), input.history.strides[3]};
  return {&input.x.at(sample, d - frames, h, 0, channel), input.x.strides[3]};
}

// Adds the products of the width's taps from `first_tap` on, at every depth and height.
GPURT_INLINE void accumulate(Floats (&acc)[kRun], const Frames<const T>& frames, const Tensor<const T>& w,
                             const Geometry& geometry, const Run& run, u32 channel, int first_tap) {
  const Axis &depth = geometry.axes[0], &height = geometry.axes[1], &width = geometry.axes[2];
  int taps = GPURT_LONG ? width.taps.value - first_tap : kTaps;
  u32 origin = width.origin(run.w);

#pragma unroll 1
  for (int tz = 0; tz < int(depth.taps.value); ++tz) {
#pragma unroll 1
    for (int ty = 0; ty < int(height.taps.value); ++ty) {
      int d = depth.origin(run.d) + tz * depth.dilation, h = height.origin(run.h) + ty * height.dilation;
      bool inside = depth.apply_padding(kDepthPadding, d) && height.apply_padding(kHeightPadding, h);
      Row row = find_row(frames, run.sample, d, h, channel);
      const T* filter = &w.at(run.filter, tz, ty, first_tap, 0);
      Floats weights[kTaps];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) weights[tap] = load(filter + tap * w.strides[3], tap < taps);

#pragma unroll
      for (int i = 0; i < kInputs; ++i) {
        // This overflows only for outputs past the end of the row, which are dropped.
        int at = origin + (u32(i / kStride) * width.stride + i % kStride + first_tap) * width.dilation;
        bool present = width.apply_padding(kWidthPadding, at) && inside;
        Floats input = load(row.first + at * row.stride, present);
#pragma unroll
        for (int r = 0; r < kRun; ++r) {
          int tap = i - r * kStride;
          if (tap < 0 || tap >= kTaps || tap >= taps) continue;
#pragma unroll
          for (int j = 0; j < kLanes; ++j) acc[r].items[j] += input.items[j] * weights[tap].items[j];
        }
      }
    }
  }
}

// Views a run's outputs as a matrix, indexed (output, lane).
template <class Element>
GPURT_INLINE Matrix<Element> outputs_of(const Tensor<Element>& tensor, const Run& run, int dilation) {
  return {&tensor.at(run.sample, run.d, run.h, run.w, run.filter), dilation * tensor.strides[3], tensor.strides[4]};
}

// `bias` and `residual` may be null.
extern "C" __global__ void __launch_bounds__(kThreads)
conv3d(Tensor<T> out, Frames<const T> input, Tensor<const T> w, Tensor<const GPURT_BIAS> bias,
       Tensor<const T> residual, Geometry geometry, Work work) {
  const Axis& width = geometry.axes[2];
  for (u64 item = u64(blockIdx.x) * kThreads + threadIdx.x; item < work.items; item += u64(gridDim.x) * kThreads) {
    Run run = find_run(item, work, geometry);
    u32 channel = run.filter;
    work.multiplier.divide(channel);

    Floats acc[kRun] = {}, biases = {};
#pragma unroll 1
    for (int tap = 0; tap < (GPURT_LONG ? int(width.taps.value) : kTaps); tap += kTaps) {
      accumulate(acc, input, w, geometry, run, channel, tap);
    }

    if (bias.data) {
#pragma unroll
      for (int j = 0; j < kLanes; ++j) biases.items[j] = convert<float>(bias.at(0, 0, 0, 0, run.filter + j));
    }
    Matrix<T> target = outputs_of(out, run, width.dilation);
    Matrix<const T> addends = outputs_of(residual, run, width.dilation);
#pragma unroll
    for (int r = 0; r < kRun; ++r) {
      if (run.w + u64(r) * width.dilation >= width.outputs.value) break;
      Floats addend = {};
      auto result = [&](int j) GPURT_INLINED {
        return activate<Activation::GPURT_ACTIVATION>(acc[r].items[j] + biases.items[j] + addend.items[j]);
      };
#if GPURT_CHUNKED
      if (residual.data) addend = widen_all(load_chunk(addends, r, 0, kLanes));
      store_chunk(target, r, 0, make_chunk<T>(result), kLanes);
#else
      addend = load(&addends.at(r, 0), residual.data);
      target.at(r, 0) = narrow_pair<T>(result(0), 0).items[0];
#endif
    }
  }
}
