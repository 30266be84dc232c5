// What both passes of group_norm's gradient recompute.
#pragma once

#include "norm/activation.cuh"
#include "norm/groups.cuh"
#include "norm/parameters.cuh"
#include "norm/tensors.cuh"

namespace gpurt {

using Y = GPURT_Y;

struct Saved {
  Groups groups;
  Parameter weight, bias;
};

// The forward pass of one channel: z = (x - mean) * gain + bias, and then the activation.
struct Channel {
  float mean, rstd, gain, bias;

  GPURT_INLINE static Channel of(const Saved& saved, i64 sample, int channel) {
    Statistics statistics = saved.groups.statistics[saved.groups.index(sample, channel)];
    float gain = saved.weight.read(channel, 1) * statistics.rstd;
    return {statistics.mean, statistics.rstd, gain, saved.bias.read(channel, 0)};
  }

  GPURT_INLINE float dz(float centred, float dy) const { return before_activation(fmaf(centred, gain, bias), dy); }
};

}  // namespace gpurt
