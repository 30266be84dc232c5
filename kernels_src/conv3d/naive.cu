// conv3d by its definition: a thread for each output.
#include "conv3d/naive.cuh"

struct Factors {
  Divisor axes[3];
};

// An element of the history, followed by x enlarged.
GPURT_INLINE T read(const Frames<const T>& input, const Factors& upsample, u64 n, int d, int h, int w, int channel) {
  if (d < input.history_frames) return input.history.at(n, d, h, w, channel);
  u32 at[3] = {u32(d - input.history_frames), u32(h), u32(w)};
#pragma unroll
  for (int a = 0; a < 3; ++a) upsample.axes[a].divide(at[a]);
  return input.x.at(n, at[0], at[1], at[2], channel);
}

// `bias` and `residual` may be null. `channels` is for one group, and so is `group_filters`.
GPURT_NAIVE
conv3d(Tensor<GPURT_OUT> out, Frames<const T> input, Tensor<const T> w, Tensor<const GPURT_BIAS> bias,
       Tensor<const T> residual, Factors upsample, Geometry geometry, u64 outputs, int filters, int group_filters,
       int channels) {
  const Axis &depth = geometry.axes[0], &height = geometry.axes[1], &width = geometry.axes[2];
  for_each_item(outputs, [&](u64 n) {
    int k = take_remainder(n, filters), ow = take_remainder(n, width.outputs.value);
    int oh = take_remainder(n, height.outputs.value), od = take_remainder(n, depth.outputs.value);
    int first_channel = k / group_filters * channels;

    float sum = 0;
    for (int tz = 0; tz < int(depth.taps.value); ++tz) {
      for (int ty = 0; ty < int(height.taps.value); ++ty) {
#pragma unroll 1
        for (int tx = 0; tx < int(width.taps.value); ++tx) {
          int id = depth.origin(od) + tz * depth.dilation, ih = height.origin(oh) + ty * height.dilation;
          int iw = width.origin(ow) + tx * width.dilation;
          bool inside = depth.apply_padding(kDepthPadding, id) && height.apply_padding(kHeightPadding, ih);
          inside = inside && width.apply_padding(kWidthPadding, iw);
          for (int c = 0; c < channels; ++c) {
            float value = inside ? convert<float>(read(input, upsample, n, id, ih, iw, first_channel + c)) : 0;
            sum += value * convert<float>(w.at(k, tz, ty, tx, c));
          }
        }
      }
    }
    if (bias.data) sum += convert<float>(bias.at(0, 0, 0, 0, k));
    if (residual.data) sum += convert<float>(residual.at(n, od, oh, ow, k));
    out.at(n, od, oh, ow, k) = convert<GPURT_OUT>(activate<Activation::GPURT_ACTIVATION>(sum));
  });
}
