// Divides a flash kernel's work into tiles, one for each block.
#pragma once

#include "attention/rows.cuh"

constexpr int kOut = GPURT_OUT_FEATURES;  // the most features of a result that a block computes

// One block's work.
struct WorkTile {
  u32 sequence, split;
  int row, feature;
  u32 packed;  // which of the packed sequences
};

// Numbers the work tiles, fastest axis first. One sequence's tiles are adjacent, so that they share its data in L2.
struct Scheduler {
  Divisor splits, tiles;
  u32 work_tiles;
  u32 packed_sequences;
  const u32* first_tiles;  // from prepare_packed.cu. Then `tiles` is an upper bound on those of all the sequences.

  // Under a causal mask the longest tiles should go first, so that short ones fill the tail. `backwards` arranges that.
  template <int kFeatures, class Visit>
  GPURT_INLINE void for_each_tile(bool backwards, Visit visit) const {
    constexpr u32 kParts = ceil_div(kFeatures, kOut);
    for (u32 work = blockIdx.x; work < work_tiles; work += gridDim.x) {
      u32 sequence = work / kParts, split = splits.divide(sequence), tile = tiles.divide(sequence);
      tile = backwards ? tiles.value - 1 - tile : tile;
      u32 packed = 0;
      if constexpr (kPacked) {
        if (tile >= first_tiles[packed_sequences]) continue;
        packed = owner_of(tile), tile -= first_tiles[packed];
      }
      visit(WorkTile{sequence, split, int(tile) * kBlockRows, int(work % kParts) * kOut, packed});
    }
  }

  // Returns the packed sequence that has this tile.
  GPURT_INLINE u32 owner_of(u32 tile) const {
    u32 low = 0, high = packed_sequences;
    while (high - low > 1) {
      u32 middle = (low + high) / 2;
      if (first_tiles[middle] <= tile) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};
