// conv3d on Hopper, as an implicit product. A tile is kPatches patches of 64 pixels for each of two warpgroups
// (wgmma's A) by kFilters filters (its B). Persistent blocks take the tiles in turn.
//
// A step is one pass over the filter's taps (squares.cuh and runs.cuh say what that is) for kRowBytes of channels.
// The helpers feed one ring with a stage of pixels for each step, and the producer another with its weights, kTerms
// terms at a time. If there are few tiles, the blocks of a cluster share one tile's steps and add up their sums.
//
// A wgmma under 64 filters wide is limited by reading its pixels. So few filters are stacked with themselves, once
// for each plane of the filter, and a tile sweeps through the depth: each input plane is then read once, adds to kStack
// output planes, and completes the oldest of them.
#include "conv3d/hopper/forward.cuh"
#include "conv3d/hopper/results.cuh"

constexpr bool kGathers = GPURT_GATHERS;
constexpr int kTermBytes = kStack * kFilters * GPURT_WEIGHT_ROW_BYTES;
using Weights = Window<Major::k, GPURT_WEIGHT_ROW_BYTES>;

struct TileSums {
  float values[kPatches * kStack * kPatchSums];

  GPURT_INLINE float* of(int patch, int plane = 0) { return values + (patch * kStack + plane) * kPatchSums; }
};

using PixelRing =
    Ring<Bytes<kTilePatches * Patches::kPatchBytes>, GPURT_PIXEL_STAGES, 1, kGathers * (kHelperThreads - 1)>;
using WeightRing = Ring<Bytes<kTerms * kTermBytes>, GPURT_WEIGHT_STAGES, 1>;

struct Shared {
  PixelRing pixels;
  WeightRing weights;
  Chunk<u32> zeros[kRowChunks == 1 ? Patches::kPatchBytes / kChunkBytes : 1];  // the partner of an odd last tap
  Exchange exchanges[kConsumers * 4];
  Chunk<float> shares[kSplit > 1 ? sizeof(TileSums) / kChunkBytes : 1][kSplit > 1 ? kConsumers * kWarpgroupThreads : 1];
};
static_assert(sizeof(Shared) <= GPURT_SHARED_BYTES);

// The map's axes are the channel, the filter, the pass, and the term within it.
GPURT_INLINE void load_weights(WeightRing& ring, const Problem& problem, const TensorMap& w) {
  WeightRing::Writer writer{ring};
  bool lapped = false;
  problem.for_each_tile([&](Tile tile) {
    problem.for_each_step(tile, [&](int pass, int channel) {
#pragma unroll 1
      for (int term = 0; term < kPassTerms; term += kTerms) {
        if (!tile.has_term(term)) continue;
        int plane = kPhased ? tile.phase.tap(0, pass) : kStack > 1 ? 0 : pass;
        int tap = kPhased ? tile.phase.tap_in_plane(term / Patches::kTapsAcross, term % Patches::kTapsAcross) : term;
        writer.fill([&](auto& stage, Barrier& full) {
          if (lapped && problem.weights_stay) return full.arrive();
          int filter = tile.group * problem.filters + tile.filter;
          full.arrive_expecting(kTerms * kTermBytes);
          load_box_5d(&stage, w, {channel, filter, plane, tap, 0}, full);
        });
        lapped |= writer.turn.slot == 0;
      }
    });
  });
}

template <class Loader = Patches::Loader<kTilePatches>>
GPURT_INLINE void load_pixels(PixelRing& ring, const Problem& problem, const TensorMap& x) {
  PixelRing::Writer writer{ring};
  problem.for_each_tile([&](Tile tile) GPURT_INLINED {
    Loader loader(problem.patching, tile.patch);
    int first = tile.group * problem.channels;
    problem.for_each_step(tile, [&](int pass, int channel) GPURT_INLINED {
      writer.fill([&](auto& stage, Barrier& full) GPURT_INLINED {
        if constexpr (kGathers) {
          loader.gather(stage.bytes, problem.x, pass, {first + channel, first + problem.channels}, full);
        } else {
          loader.load(stage.bytes, x, pass, first + channel, full);
        }
      });
    });
  });
  if constexpr (kGathers) commit_copies(), wait_for_copies<0>();
}

// Each plane's sums move up the stack, and a new plane's start as the bias.
GPURT_INLINE void begin_plane(TileSums& sums, const Problem& problem, Tile tile) {
  const GPURT_BIAS* biases = problem.bias + tile.group * problem.filters * problem.bias_stride;
  bool stays = kStack > 1 && problem.tiles == 0;  // never; but it makes the compiler move them in place, and not spill
#pragma unroll
  for (int i = 0; i < kPatchSums; ++i) {
    int filter = smaller(tile.filter + Sums::n(i), problem.filters - 1);
    float bias = GPURT_HAS_BIAS ? convert<float>(biases[filter * problem.bias_stride]) : 0;
    // Only one of a tile's blocks adds it. With a branch here, ptxas would serialise the wgmmas.
    if constexpr (kSplit > 1) bias = bit_cast<float>(bit_cast<u32>(bias) & -u32(blockIdx.x % kSplit == 0));
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
#pragma unroll
      for (int plane = kStack - 1; plane >= 0; --plane) {
        float& sum = sums.of(patch, plane)[i];
        sum = stays ? sum : plane ? sums.of(patch, plane - 1)[i] : bias;
      }
    }
  }
  if constexpr (GPURT_HAS_BIAS) pin(sums);
}

// Starts one patch's wgmmas for one term. `pixels` and `zeros` are shared addresses.
GPURT_INLINE void multiply_term(float* sums, u32 pixels, int patch, int first, int term, Weights weights, u32 zeros) {
  using View = Window<Major::k, kRowBytes, Patches::kGroupBytes>;
  int start = patch * Patches::kPatchBytes + Patches::offset_of_tap(term * kTermTaps);
  auto view = [&](u32 next) {
    return View::at_address(pixels, next).moved(Patches::offset_of_tap(first * kTermTaps)).moved(start);
  };
  if constexpr (kRowChunks > 1) {
#pragma unroll
    for (int slice = 0; slice < kRowChunks / 2; ++slice) {
      wgmma<In, kStack * kFilters>(sums, view(0).slice(slice), weights.slice(slice));
    }
  } else {
#pragma unroll
    for (int tap = 0; tap < kTermTaps; tap += 2) {
      int offset = Patches::offset_of_tap(tap);
      u32 next = tap + 1 < kTermTaps ? Patches::offset_of_tap(tap + 1) - offset
                                     : zeros - pixels - patch * Patches::kPatchBytes;
      wgmma<In, kStack * kFilters>(sums, view(next).moved(offset), weights.slice(tap / 2));
    }
  }
}

// The last stage's wgmmas stay in flight while the next are issued, so the tensor cores never drain.
GPURT_INLINE void multiply(TileSums& sums, PixelRing::Reader& pixels, WeightRing::Reader& weights, u32 zeros,
                           const Tile& tile, int steps) {
  if (steps == 0) return;
  int last_pixels = -1, last_weights = -1;
  auto release = [&] {
    if (last_weights >= 0) weights.release(last_weights);
    if (last_pixels >= 0) pixels.release(last_pixels);
    last_pixels = last_weights = -1;
  };
#pragma unroll 1
  do {
    u32 patches = shared_address(&pixels.stage()) + pixels.warpgroup * kPatches * Patches::kPatchBytes;
    // Unless loading is the limit, in which case it must not wait for a stage.
    if (!pixels.is_ready()) wait_for_wgmmas<0>(), release(), pixels.wait();
    if constexpr (kGathers) fence_for_async_reads();
#pragma unroll 1
    for (int first = 0; first < kPassTerms; first += kTerms) {
      if (!tile.has_term(first)) continue;
      Weights stage = Weights::at_address(shared_address(&weights.stage()));
      weights.wait();
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
        if (term < 2) begin_wgmmas();
#pragma unroll
        for (int patch = 0; patch < kPatches; ++patch) {
          multiply_term(sums.of(patch), patches, patch, first, term, stage.moved(term * kTermBytes), zeros);
        }
        if (term == 0) commit_wgmmas(), wait_for_wgmmas<1>(), release();
      }
      if (kTerms > 1) commit_wgmmas();
      last_weights = weights.take();
    }
    last_pixels = pixels.take();
  } while (--steps);
  wait_for_wgmmas<0>();
  release();
  pin(sums);
}

// A sweep stores often. With one warpgroup behind the other, each multiplies while the other stores.
GPURT_INLINE void fall_behind(PixelRing::Reader& pixels) {
  constexpr int kCycles = 500 * kPatches;
  pixels.wait();
  for (i64 start = clock64(); clock64() - start < kCycles;) {}
}

// Each warp's sums are added up in one block of the cluster, in a fixed order. Returns whether that is this one.
GPURT_INLINE bool add_shares(TileSums& sums, Shared& shared) {
  constexpr int kChunks = sizeof(shared.shares) / sizeof(shared.shares[0]);
  u32 thread = threadIdx.x - kWarpgroupThreads, rank = blockIdx.x % kSplit;
  bool collects = thread / kWarpSize % kSplit == rank;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const float* own = sums.values + 4 * i;
    if (!collects) shared.shares[i][thread] = {own[0], own[1], own[2], own[3]};
  }
  sync_cluster();
  if (!collects) return false;
#pragma unroll 2
  for (int other = 1; other < kSplit; ++other) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      Chunk<float> share = read_in_block(&shared.shares[i][thread], (rank + other) % kSplit);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums.values[4 * i + j] += share.items[j];
    }
  }
  return true;
}

GPURT_INLINE void store(TileSums& sums, const Problem& problem, u32 first_patch, int plane, Tile tile,
                        Exchange& exchange) {
  int filter = tile.group * problem.filters + tile.filter, filters = smaller(problem.filters - tile.filter, kFilters);
#pragma unroll
  for (int patch = 0; patch < kPatches; ++patch) {
    Destination to[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Pixel pixel = Patches::pixel(problem.patching, first_patch + patch, Sums::m(2 * half));
      pixel.at[0] += plane;
      bool exists = problem.patching.has(pixel);
      if constexpr (kPhased) exists &= tile.phase.spread(pixel);
      to[half] = {problem.out.of(pixel) + filter, problem.residual.of(pixel) + filter, exists ? filters : 0};
    }
    store_patch(sums.of(patch, kStack - 1), to, exchange);
  }
}

extern "C" __global__ void __cluster_dims__(kSplit) __launch_bounds__(kBlockThreads, 1)
conv3d(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w,
       const __grid_constant__ Problem problem) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) prefetch(w), shared.weights.init();
  if (threadIdx.x == kWarpSize) shared.pixels.init();
  if constexpr (kRowChunks == 1) {
    for (u32 i = threadIdx.x; i < sizeof(shared.zeros) / kChunkBytes; i += kBlockThreads) shared.zeros[i] = {};
    fence_for_async_reads();
  }
  publish_barriers<1>();

  auto produce = [&] {
    if (elected()) load_weights(shared.weights, problem, w);
    if constexpr (kSplit > 1) sync_cluster();
  };
  auto help = [&] {
    if (kGathers || shuffle(warp_index(), 0) == 1) load_pixels(shared.pixels, problem, x);
    if constexpr (kSplit > 1) sync_cluster();
  };
  auto consume = [&](int warpgroup) GPURT_INLINED {
    Shared& block = held_in_register(shared);
    PixelRing::Reader pixels{block.pixels, warpgroup};
    WeightRing::Reader weights{block.weights, warpgroup};
    if (kStack > 1 && warpgroup > 0) fall_behind(pixels);
    problem.for_each_tile([&](Tile tile) GPURT_INLINED {
      TileSums sums = {};
      int steps = kStack > 1 ? problem.channel_blocks.value : tile.steps.end - tile.steps.begin;
#pragma unroll 1
      for (int plane = 1 - kStack; plane < (kStack > 1 ? problem.patching.sweep_planes : 1); ++plane) {
        begin_plane(sums, problem, tile);
        multiply(sums, pixels, weights, shared_address(block.zeros), tile, steps);
        if (plane >= 0 && (kSplit == 1 || add_shares(sums, block))) {
          store(sums, problem, tile.patch + warpgroup * kPatches, plane, tile, block.exchanges[warp_index() - 4]);
        }
      }
    });
  };
  take_roles<kGathers ? 224 : 232>(produce, help, consume);
  if constexpr (kSplit > 1) sync_cluster();  // a block must outlive its neighbours' reads of it
}
