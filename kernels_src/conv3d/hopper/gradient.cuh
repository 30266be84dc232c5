// What the two kernels of the weight gradient share: how its elements are dealt into tiles, and how they are stored.
//
// A halo is one of squares.cuh's: one pass over the filter, for kRowBytes of channels. An atom is one tap of a halo,
// and a unit is the atoms that fill wgmma's M. A tile is all the units of kHalos halos, by kFilters filters.
#pragma once

#include "conv3d/hopper/squares.cuh"

constexpr int kHalos = GPURT_HALOS;
constexpr int kUnits = GPURT_UNITS;  // of each warpgroup
constexpr int kHaloTaps = Squares::kTapsDown * Squares::kTapsAcross, kUnitAtoms = kWgmmaM / kRowChannels;

// A unit's atoms must lie evenly spaced in a stage. Any two do, and so do the taps of one column of the filter.
struct Unit {
  int first, step, count;

  static GPURT_INLINE int offset_of(u32 atom) {
    return atom / kHaloTaps * Squares::kPatchBytes + Squares::offset_of_tap(atom % kHaloTaps);
  }

  static GPURT_INLINE Unit at(u32 index) {
    constexpr int kAcross = Squares::kTapsAcross, kDown = Squares::kTapsDown;
    if constexpr (kUnitAtoms <= 2) {
      int first = index * kUnitAtoms, count = smaller(kHalos * kHaloTaps - first, kUnitAtoms);
      if (count <= 0) return {};
      return count == 2 && offset_of(first + 1) < offset_of(first) ? Unit{first + 1, -1, 2} : Unit{first, 1, count};
    } else {
      constexpr u32 kInColumn = ceil_div(kDown, kUnitAtoms);
      int column = index / kInColumn, top = index % kInColumn * kUnitAtoms;
      int first = column / kAcross * kHaloTaps + top * kAcross + column % kAcross;
      return column < kHalos * kAcross ? Unit{first, kAcross, smaller(kDown - top, kUnitAtoms)} : Unit{};
    }
  }
};

struct Tile {
  int group, filter, halo;  // the first of each, within the group
};

// Four sums for each thread of a warpgroup: one unit by eight filters.
using Strip = Chunk<float>[kWarpgroupThreads];
constexpr int kUnitStrips = kFilters / 8, kTileStrips = kConsumers * kUnits * kUnitStrips;

struct Problem {
  Pixels<Out> dw;  // with a filter for each sample
  i64 dw_channel_stride;
  Pixels<const In> x;
  Strip* shares;  // of the shared tiles, split by split
  Patching patching;
  Divisor filter_blocks, halo_sets, passes;
  // One block sums each of the first `whole_tiles`. The others' patches are dealt among `splits` blocks.
  Divisor shared_tiles;
  u32 whole_tiles, splits;
  int filters, channels;                // of a group in dw
  int padded_filters, padded_channels;  // of a group in dy and x

  GPURT_INLINE Tile tile(u32 index) const {
    int filter = filter_blocks.divide(index) * kFilters, halo = halo_sets.divide(index) * kHalos;
    return {int(index), filter, halo};
  }

  // The tap at `index` in the order of dw.
  GPURT_INLINE Pixel tap(u32 index) const {
    const Axis* axes = patching.geometry.axes;
    int x = axes[2].taps.divide(index), y = axes[1].taps.divide(index);
    return {0, {int(index), y, x}};
  }
};

// Stores a thread's sums for one unit. They lie in two of its rows.
class UnitWriter {
 public:
  GPURT_INLINE UnitWriter(const Problem& problem, Tile tile, int index) : stride_(problem.dw.sample_stride) {
    Unit unit = Unit::at(index);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 row = Sums::m(2 * half), atom = unit.first + row / kRowChannels * unit.step;
      u32 block = tile.halo + atom / kHaloTaps, pass = problem.passes.divide(block);
      int channel = block * kRowChannels + row % kRowChannels;
      Pixel tap = problem.tap(pass * kHaloTaps + atom % kHaloTaps);
      tap.sample = tile.group * problem.filters + tile.filter;
      rows_[half] = problem.dw.of(tap) + channel * problem.dw_channel_stride;
      bool exists = row / kRowChannels < unit.count && channel < problem.channels;
      filters_[half] = exists ? problem.filters - tile.filter : 0;
    }
  }

  GPURT_INLINE void write(int strip, const float* sums) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int filter = strip * 8 + Sums::n(i);
      Out& element = rows_[i / 2][filter * stride_];
      if (filter < filters_[i / 2]) element = convert<Out>(GPURT_ADDS ? convert<float>(element) + sums[i] : sums[i]);
    }
  }

 private:
  Out* rows_[2];
  int filters_[2];
  i64 stride_;
};
