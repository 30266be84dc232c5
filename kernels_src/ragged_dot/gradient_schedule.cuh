// The tile scheduler of a ragged dot whose sizes split k. Every group has a whole output matrix of tiles.
#pragma once

#include "gpurt/matrix.cuh"
#include "ragged_dot/sizes.cuh"

namespace gpurt {

struct alignas(16) GradientTile {
  int group, first_k, depth;
  u32 place;  // down * the tiles across + across

  GPURT_INLINE bool exists() const { return group >= 0; }
};

// A whole warp uses the scheduler together, and each lane looks at one group.
template <int kMaxBand>
class GradientSchedule {
 public:
  GPURT_INLINE GradientSchedule(GroupSizes sizes, int k, u32 down, u32 across)
      : sizes_(sizes), limit_(k), down_(down), across_(across) {}

  // Returns the tile with this index. Indices must not decrease from call to call.
  GPURT_INLINE GradientTile find(u32 index) {
    u32 group = index / (down_ * across_), lane = group % kWarpSize;
    if (group >= u32(sizes_.count)) return {-1};
    for (; next_group_ <= group; next_group_ += kWarpSize) {
      before_ = shuffle(end_, kWarpSize - 1);
      end_ = running_sum(before_, sizes_.at(next_group_ + lane_index(), limit_), limit_);
    }
    u32 begin = lane == 0 ? before_ : shuffle(end_, lane - 1);
    TileCoord place = TileCoord::rasterize(index - group * down_ * across_, down_, across_, kMaxBand);
    return {int(group), int(begin), int(shuffle(end_, lane) - begin), place.down * across_ + place.across};
  }

 private:
  GroupSizes sizes_;
  u32 limit_, down_, across_, next_group_ = 0;
  u32 before_ = 0, end_ = 0;  // where the warp's groups begin, and where this lane's ends
};

}  // namespace gpurt
