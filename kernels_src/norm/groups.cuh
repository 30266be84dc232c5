// Finds a channel's group.
#pragma once

#include "gpurt/divisor.cuh"
#include "norm/partials.cuh"

namespace gpurt {

struct Groups {
  const Statistics* statistics;  // [samples, count]
  int count;
  Divisor channels;  // in each

  GPURT_INLINE i64 index(i64 sample, u32 channel) const {
    channels.divide(channel);
    return sample * count + channel;
  }
};

}  // namespace gpurt
