// How forward.cu deals a convolution into tiles, steps and terms.
#pragma once

#include "conv3d/hopper/phases.cuh"
#include "conv3d/hopper/runs.cuh"
#include "conv3d/hopper/squares.cuh"

using Patches = GPURT_KIND;
constexpr int kPatches = GPURT_PATCHES, kTilePatches = kConsumers * kPatches;
constexpr int kTerms = GPURT_TERMS, kSplit = GPURT_SPLIT, kStack = GPURT_STACK;
constexpr bool kPhased = GPURT_PHASED;

// A term is what one row of a stage of weights multiplies. That is one tap, unless pixels are a single chunk: a wgmma
// is two chunks deep, so it then takes two taps, and a term is a row of the filter.
constexpr int kTermTaps = kRowChunks == 1 ? Patches::kTapsAcross : 1;
constexpr int kPassTerms = Patches::kTapsDown * Patches::kTapsAcross / kTermTaps;
static_assert(kPassTerms % kTerms == 0 && (!kPhased || kTerms * kTermTaps * kStack == 1));

struct Tile {
  u32 patch;
  int group, filter;  // the first, within its group
  Range steps;
  Phase phase;
  u32 terms;  // a bit for each that its phase has

  GPURT_INLINE bool has_term(int term) const { return !kPhased || terms >> term & 1; }
};

struct Problem {
  Pixels<Out> out;
  Pixels<const In> x, residual;
  const GPURT_BIAS* bias;
  i64 bias_stride;
  Patching patching;
  Phasing phasing[3];
  Divisor filter_blocks, groups, channel_blocks;
  int filters, channels;  // of a group
  u32 tiles;
  int weights_stay;  // whether each lap of their ring holds the same

  template <class Visit>
  GPURT_INLINE void for_each_tile(Visit visit) const {
#pragma unroll 1
    for (u32 index = blockIdx.x / kSplit; index < tiles; index += gridDim.x / kSplit) {
      u32 down = index, filter = filter_blocks.divide(down) * kFilters, group = groups.divide(down);
      u32 in_phase = down;
      Phase phase(phasing, in_phase);
      u32 patch = (kPhased ? in_phase : down) * kTilePatches, terms = 0;
      Range passes = kStack > 1 ? Range{0, patching.sweep_planes + kStack - 1}
                                : Patches::passes(patching, patch, smaller(patch + kTilePatches, patching.patches) - 1);
      if constexpr (kPhased) {
        terms = phase.places<Patches::kTapsDown, Patches::kTapsAcross>();
        passes = terms ? phase.planes(passes) : Range{};
      }
      u32 first = passes.begin * channel_blocks.value, count = (passes.end - passes.begin) * channel_blocks.value;
      u32 rank = blockIdx.x % kSplit;
      Range steps = {int(first + count * rank / kSplit), int(first + count * (rank + 1) / kSplit)};
      visit(Tile{patch, int(group), int(filter), steps, phase, terms});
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
