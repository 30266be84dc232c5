// conv3d's data gradient by its definition: a thread for each input, which looks for every tap that reads it.
#include "conv3d/naive.cuh"

// Calls visit(output, tap) for each output and tap that fall on `at`, or on the padding that replicates it.
template <class Visit>
GPURT_INLINE void for_each_tap_on(const Axis& axis, bool replicates, int at, Visit visit) {
  bool from_start = replicates && at == 0, to_end = replicates && at == axis.size - 1;
#pragma unroll 1
  for (int tap = 0; tap < int(axis.taps.value); ++tap) {
    int distance = at + axis.before - tap * axis.dilation;  // from the first window to this tap's
    int last = axis.outputs.value - 1;
    int low = from_start || distance < 0 ? 0 : ceil_div(distance, axis.stride);
    int high = to_end ? last : distance < 0 ? -1 : smaller(distance / axis.stride, last);
#pragma unroll 1
    for (int output = low; output <= high; ++output) visit(output, tap);
  }
}

// Calls visit(output, tap) for each output and tap that read `input`, along one axis.
template <Padding kMode, class Visit>
GPURT_INLINE void for_each_reader(const Axis& axis, int input, Visit visit) {
  for_each_tap_on(axis, kMode == Padding::replicate, input, visit);
  if constexpr (kMode == Padding::reflect) {
    int last = axis.size - 1, reach = axis.origin(axis.outputs.value - 1) + (axis.taps.value - 1) * axis.dilation;
    if (input > 0 && input <= axis.before) for_each_tap_on(axis, false, -input, visit);
    if (input < last && last - input <= reach - last) for_each_tap_on(axis, false, last + (last - input), visit);
  }
}

// `bias` may be null. `filters` and `channels` are for one group.
GPURT_NAIVE data_gradient(Tensor<T> dx, Tensor<const T> dy, Tensor<const T> w, Tensor<const GPURT_BIAS> bias,
                          Geometry geometry, u64 inputs, int groups, int filters, int channels) {
  const Axis &depth = geometry.axes[0], &height = geometry.axes[1], &width = geometry.axes[2];
  for_each_item(inputs, [&](u64 n) {
    int c = take_remainder(n, channels), group = take_remainder(n, groups), iw = take_remainder(n, width.size);
    int ih = take_remainder(n, height.size), id = take_remainder(n, depth.size);

    float sum = 0;
    for_each_reader<kDepthPadding>(depth, id, [&](int od, int tz) {
      for_each_reader<kHeightPadding>(height, ih, [&](int oh, int ty) {
        for_each_reader<kWidthPadding>(width, iw, [&](int ow, int tx) {
#pragma unroll 1
          for (int k = group * filters; k < (group + 1) * filters; ++k) {
            sum += convert<float>(dy.at(n, od, oh, ow, k)) * convert<float>(w.at(k, tz, ty, tx, c));
          }
        });
      });
    });
    if (bias.data) sum += convert<float>(bias.at(0, 0, 0, 0, group * channels + c));
    dx.at(n, id, ih, iw, group * channels + c) = convert<T>(sum);
  });
}
