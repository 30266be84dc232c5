// The first pass of group_norm: the moments of each tile's part of each group.
#include "norm/channel_sums.cuh"
#include "norm/tensors.cuh"

using namespace gpurt;

GPURT_TILED group_moments(Tiling tiling, Moments* partials, Tensor<const X> x, int bundle) {
  for_each_tile<Order::forward>(tiling, [&](const Thread& thread) GPURT_INLINED {
    // This is Welford's update, a step at a time. Distances are from the mean so far, and so stay small.
    float count = 0, means[kChannels] = {}, squares[kChannels] = {};
    Reader<X> xs(x, thread);
    for_each_step<Order::forward>(thread, [&](const Step& step) GPURT_INLINED {
      Fragment<X> values = xs.read(step);
      float distances[kChannels] = {}, new_squares[kChannels] = {};
#pragma unroll
      for (int c = 0; c < kChannels; ++c) means[c] = count ? means[c] : values(0, 0, c);
      for_each_access(step, [&](int i, int) GPURT_INLINED {
        count += kPixels;
#pragma unroll
        for (int e = 0; e < kRun; ++e) {
          float distance = values(i, 0, e) - means[e % kChannels];
          distances[e % kChannels] += distance;
          new_squares[e % kChannels] += distance * distance;
        }
      });
      float share = fast_reciprocal(larger(count, 1.0f));
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        float move = distances[c] * share;
        means[c] += move;
        squares[c] += new_squares[c] - distances[c] * move;
      }
    });
    ChannelSums<Moments> sums(thread, 0, [&](int c) { return Moments{count, means[c], squares[c]}; });
    sums.write_by_group(partials, bundle, [](Moments moments, int) { return moments; });
  });
}
