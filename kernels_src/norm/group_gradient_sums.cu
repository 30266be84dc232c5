// The first pass of group_norm's gradient: each tile's sums by channel, for dweight and dbias, and by group, for dx.
#include "norm/channel_sums.cuh"
#include "norm/group_backward.cuh"

using namespace gpurt;

GPURT_TILED group_gradient_sums(Tiling tiling, GradientSums* by_channel, GradientSums* by_group, Tensor<const Y> dy,
                                Tensor<const X> x, Saved saved, int bundle) {
  for_each_tile<Order::forward>(tiling, [&](const Thread& thread) GPURT_INLINED {
    Channel channels[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) channels[c] = Channel::of(saved, thread.sample, thread.clamped_channel(c));

    GradientSums own[kChannels] = {};
    Reader<X> xs(x, thread);
    Reader<Y> dys(dy, thread);
    for_each_step<Order::forward>(thread, [&](const Step& step) GPURT_INLINED {
      Fragment<X> values = xs.read(step);
      Fragment<Y> gradients = dys.read(step);
      for_each_element(step, [&](int i, int, int e) {
        const Channel& channel = channels[e % kChannels];
        float centred = values(i, 0, e) - channel.mean, dz = channel.dz(centred, gradients(i, 0, e));
        own[e % kChannels] += {dz, dz * centred};
      });
    });

    ChannelSums<GradientSums> sums(thread, 0, [&](int c) {
      return GradientSums{own[c].plain, own[c].weighted * channels[c].rstd};
    });
    sums.write_by_channel(by_channel);
    sums.write_by_group(by_group, bundle, [&](GradientSums total, int channel) {
      float weight = saved.weight.read(channel, 1);
      return GradientSums{total.plain * weight, total.weighted * weight};
    });
  });
}
