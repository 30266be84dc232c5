// How forward.cu divides a convolution into tiles, steps and terms.
#pragma once

#include "conv3d/hopper/phases.cuh"
#include "conv3d/hopper/im2col_tiles.cuh"
#include "conv3d/hopper/halo_tiles.cuh"

using PixelTiles = GPURT_KIND;
constexpr int kMTiles = GPURT_M_TILES, kBlockMTiles = kConsumers * kMTiles;
constexpr int kTerms = GPURT_TERMS, kSplit = GPURT_SPLIT, kStack = GPURT_STACK;
constexpr bool kPhased = GPURT_PHASED;

// A term is the taps that one row of a weight stage multiplies. That is one tap, unless a pixel is a single chunk wide.
// A wgmma is two chunks deep, so it then takes two taps, and a term is a whole row of the filter.
constexpr int kTermTaps = kRowChunks == 1 ? PixelTiles::kTapsAcross : 1;
constexpr int kPassTerms = PixelTiles::kTapsDown * PixelTiles::kTapsAcross / kTermTaps;
static_assert(kPassTerms % kTerms == 0 && (!kPhased || kTerms * kTermTaps * kStack == 1));

struct Tile {
  u32 m_tile;
  int group, filter;  // `filter` is the tile's first, counted within its group
  Range steps;
  Phase phase;
  u32 terms;  // a bit for each term that the tile's phase uses

  GPURT_INLINE bool has_term(int term) const { return !kPhased || terms >> term & 1; }
};

struct FilterStrides {
  i64 out, residual, bias;
};

struct Problem {
  Pixels<Out> out;
  Pixels<const In> x, history, residual;
  const GPURT_BIAS* bias;
  FilterStrides strides;
  PixelTiling tiling;
  PhaseAxis phase_axes[3];
  Divisor filter_blocks, groups, channel_blocks;
  int filters, channels;  // per group
  int history_frames;
  u32 tiles;
  int weights_resident;  // whether each pipeline stage always holds the same weights, and so is loaded once

  template <class Visit>
  GPURT_INLINE void for_each_tile(Visit visit) const {
#pragma unroll 1
    for (u32 index = blockIdx.x / kSplit; index < tiles; index += gridDim.x / kSplit) {
      u32 down = index, filter = filter_blocks.divide(down) * kFilters, group = groups.divide(down);
      u32 in_phase = down;
      Phase phase(phase_axes, in_phase);
      u32 m_tile = (kPhased ? in_phase : down) * kBlockMTiles, terms = 0;
      Range passes = kStack > 1
                         ? Range{0, tiling.sweep_planes + kStack - 1}
                         : PixelTiles::passes(tiling, m_tile, smaller(m_tile + kBlockMTiles, tiling.m_tiles) - 1);
      if constexpr (kPhased) {
        terms = phase.tap_mask<PixelTiles::kTapsDown, PixelTiles::kTapsAcross>();
        passes = terms ? phase.planes(passes) : Range{};
      }
      u32 first = passes.begin * channel_blocks.value, count = (passes.end - passes.begin) * channel_blocks.value;
      u32 rank = blockIdx.x % kSplit;
      Range steps = {int(first + count * rank / kSplit), int(first + count * (rank + 1) / kSplit)};
      visit(Tile{m_tile, int(group), int(filter), steps, phase, terms});
    }
  }

  // Calls visit(pass, first channel within the group).
  template <class Visit>
  GPURT_INLINE void for_each_step(Tile tile, Visit visit) const {
#pragma unroll 1
    for (int step = tile.steps.begin; step < tile.steps.end; ++step) {
      u32 pass = step, block = channel_blocks.divide(pass);
      visit(int(pass), int(block * kRowChannels));
    }
  }
};
