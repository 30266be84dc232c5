// conv3d's weight gradient by its definition. Each weight has `splits` threads, which interleave dy's lines.
#include "conv3d/naive.cuh"

// `partial` is the first split's, and the other splits' follow it. `channels` and `group_filters` are per group.
GPURT_NAIVE weight_gradient(Tensor<float> partial, Tensor<const T> x, Tensor<const T> dy, Geometry geometry,
                            u64 weights, u64 lines, int splits, int filters, int group_filters, int channels) {
  const Axis &depth = geometry.axes[0], &height = geometry.axes[1], &width = geometry.axes[2];
  for_each_item(weights * splits, [&](u64 split) {
    int k = take_remainder(split, filters), c = take_remainder(split, channels);
    int tx = take_remainder(split, width.taps.value), ty = take_remainder(split, height.taps.value);
    int tz = take_remainder(split, depth.taps.value), channel = k / group_filters * channels + c;

    float total = 0;
    for (u64 line = split; line < lines; line += splits) {
      u64 n = line;
      int oh = take_remainder(n, height.outputs.value), od = take_remainder(n, depth.outputs.value);
      int id = depth.origin(od) + tz * depth.dilation, ih = height.origin(oh) + ty * height.dilation;
      bool inside = depth.apply_padding(kDepthPadding, id) && height.apply_padding(kHeightPadding, ih);
      float sum = 0;
#pragma unroll 4
      for (int ow = 0; ow < int(width.outputs.value); ++ow) {
        int iw = width.origin(ow) + tx * width.dilation;
        bool present = inside && width.apply_padding(kWidthPadding, iw);
        float value = present ? convert<float>(x.at(n, id, ih, iw, channel)) : 0;
        sum += value * convert<float>(dy.at(n, od, oh, ow, k));
      }
      total += sum;
    }
    (&partial.at(k, tz, ty, tx, c))[split * weights] = total;
  });
}
