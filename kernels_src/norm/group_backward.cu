// The second pass of group_norm's gradient. With g = dz * weight, and means over the group,
// dx = rstd * (g - mean(g) - normalised * mean(g * normalised)).
#include "norm/group_backward.cuh"

using namespace gpurt;

GPURT_TILED group_backward(Tiling tiling, Tensor<X> dx, Tensor<const Y> dy, Tensor<const X> x, Saved saved,
                           const GradientSums* totals) {
  for_each_tile<Order::reverse>(tiling, [&](const Thread& thread) GPURT_INLINED {
    Channel channels[kChannels];
    float offsets[kChannels], slopes[kChannels], share = 1 / (float(tiling.pixels) * saved.groups.channels.value);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      channels[c] = Channel::of(saved, thread.sample, thread.clamped_channel(c));
      GradientSums total = totals[saved.groups.index(thread.sample, thread.clamped_channel(c))];
      offsets[c] = -total.plain * share * channels[c].rstd;
      slopes[c] = -total.weighted * share * channels[c].rstd * channels[c].rstd;
    }
    Reader<X> xs(x, thread);
    Reader<Y> dys(dy, thread);
    Writer<X> dxs(dx, thread);
    for_each_step<Order::reverse>(thread, [&](const Step& step) GPURT_INLINED {
      Fragment<X> values = xs.read(step);
      Fragment<Y> gradients = dys.read(step);
      dxs.write(step, [&](int i, int, int e) {
        int c = e % kChannels;
        float centred = values(i, 0, e) - channels[c].mean, dz = channels[c].dz(centred, gradients(i, 0, e));
        return fmaf(dz, channels[c].gain, fmaf(centred, slopes[c], offsets[c]));
      });
    });
  });
}
