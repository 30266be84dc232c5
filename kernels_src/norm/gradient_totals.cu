// Adds up the tiles' sums. The first tasks each finish kWidth channels of dweight and dbias, and the rest a group each.
#include "norm/parameters.cuh"
#include "norm/partials.cuh"

using namespace gpurt;

constexpr int kThreads = GPURT_THREADS, kWidth = GPURT_WIDTH;

struct ByChannel {
  ParameterGradient dweight, dbias;
  const GradientSums* partials;  // [count, channels]
  i64 count;
  int channels;
};

struct ByGroup {
  GradientSums* totals;
  const GradientSums* partials;  // [groups, count]
  i64 count, groups;
};

extern "C" __global__ void __launch_bounds__(kThreads) gradient_totals(ByChannel by_channel, ByGroup by_group) {
  int strips = ceil_div(by_channel.channels, kWidth);
  for (i64 task = blockIdx.x; task < strips + by_group.groups; task += gridDim.x) {
    if (task < strips) {
      int first = task * kWidth, width = smaller(kWidth, by_channel.channels - first);
      auto total = add_columns<kThreads>(by_channel.partials + first, by_channel.count, by_channel.channels, width);
      if (int(threadIdx.x) < width) {
        by_channel.dweight.write(first + threadIdx.x, total.weighted);
        by_channel.dbias.write(first + threadIdx.x, total.plain);
      }
    } else {
      auto total = add_columns<kThreads>(by_group.partials + (task - strips) * by_group.count, by_group.count, 1, 1);
      if (threadIdx.x == 0) by_group.totals[task - strips] = total;
    }
  }
}
