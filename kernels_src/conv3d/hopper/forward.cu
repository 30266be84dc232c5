// conv3d on Hopper, as an implicit GEMM. In a block's tile, each of two warpgroups has kMTiles M tiles of 64 pixels
// (wgmma's A), by kFilters filters (its B). Persistent blocks stride over the tiles.
//
// A step is one pass over the filter's taps, for kRowBytes of channels. halo_tiles.cuh and im2col_tiles.cuh each define
// a pass. The helpers fill one pipeline with a stage of pixels for each step, and the producer fills another with the
// step's weights, kTerms terms at a time. If there are few tiles, the blocks of a cluster split one tile's steps
// (split-K), and reduce their partials.
//
// A wgmma under 64 filters wide is limited by reading its pixels. So with few filters, the filter's kStack planes are
// stacked along N, and a tile sweeps through the depth. Each input plane is then read once, adds to kStack output
// planes, and completes the oldest of them.
#include "conv3d/hopper/forward.cuh"
#include "conv3d/hopper/epilogue.cuh"

constexpr bool kGathers = GPURT_GATHERS;
constexpr int kTermBytes = kStack * kFilters * GPURT_WEIGHT_ROW_BYTES;
using Weights = OperandView<Major::k, GPURT_WEIGHT_ROW_BYTES>;

struct TileAccumulator {
  float values[kMTiles * kStack * kMTileAccs];

  GPURT_INLINE float* of(int m_tile, int plane = 0) { return values + (m_tile * kStack + plane) * kMTileAccs; }
};

using PixelPipeline =
    Pipeline<Bytes<kBlockMTiles * PixelTiles::kMTileBytes>, GPURT_PIXEL_STAGES, 1, kGathers * (kHelperThreads - 1)>;
using WeightPipeline = Pipeline<Bytes<kTerms * kTermBytes>, GPURT_WEIGHT_STAGES, 1>;

struct Shared {
  PixelPipeline pixels;
  WeightPipeline weights;
  Chunk<u32> zeros[kRowChunks == 1 ? PixelTiles::kMTileBytes / kChunkBytes : 1];  // pairs with an odd last tap
  Exchange exchanges[kConsumers * 4];
  Chunk<float> partials[kSplit > 1 ? sizeof(TileAccumulator) / kChunkBytes : 1]
                         [kSplit > 1 ? kConsumers * kWarpgroupThreads : 1];
};
static_assert(sizeof(Shared) <= GPURT_SHARED_BYTES);

// The map's axes are the channel, the filter, the pass, and the term within it.
GPURT_INLINE void load_weights(WeightPipeline& pipeline, const Problem& problem, const TensorMap& w) {
  WeightPipeline::Producer producer{pipeline};
  bool wrapped = false;
  problem.for_each_tile([&](Tile tile) {
    problem.for_each_step(tile, [&](int pass, int channel) {
#pragma unroll 1
      for (int term = 0; term < kPassTerms; term += kTerms) {
        if (!tile.has_term(term)) continue;
        int plane = kPhased ? tile.phase.tap(0, pass) : kStack > 1 ? 0 : pass;
        int tap = kPhased ? tile.phase.tap_in_plane(term / PixelTiles::kTapsAcross, term % PixelTiles::kTapsAcross)
                          : term;
        producer.fill([&](auto& stage, Barrier& full) {
          if (wrapped && problem.weights_resident) return full.arrive();
          int filter = tile.group * problem.filters + tile.filter;
          full.arrive_expect_tx(kTerms * kTermBytes);
          tma_load_5d(&stage, w, {channel, filter, plane, tap, 0}, full);
        });
        wrapped |= producer.state.slot == 0;
      }
    });
  });
}

template <class Loader = PixelTiles::Loader<kBlockMTiles>>
GPURT_INLINE void load_pixels(PixelPipeline& pipeline, const Problem& problem, const TensorMap& x,
                              const TensorMap& history) {
  PixelPipeline::Producer producer{pipeline};
  int history_frames = GPURT_HAS_HISTORY ? problem.history_frames : 0;
  problem.for_each_tile([&](Tile tile) GPURT_INLINED {
    Loader loader(problem.tiling, tile.m_tile);
    int first = tile.group * problem.channels;
    problem.for_each_step(tile, [&](int pass, int channel) GPURT_INLINED {
      producer.fill([&](auto& stage, Barrier& full) GPURT_INLINED {
        if constexpr (kGathers) {
          Range channels = {first + channel, first + problem.channels};
          loader.gather(stage.bytes, {problem.history, problem.x, history_frames}, pass, channels, full);
        } else {
          loader.load(stage.bytes, {history, x, history_frames}, pass, first + channel, full);
        }
      });
    });
  });
  if constexpr (kGathers) commit_copies(), wait_for_copies<0>();
}

// Starts an output plane: each plane's accumulator moves up the stack, and the new plane's is set to the bias.
GPURT_INLINE void begin_plane(TileAccumulator& acc, const Problem& problem, Tile tile) {
  const GPURT_BIAS* biases = problem.bias + tile.group * problem.filters * problem.strides.bias;
  bool stays = kStack > 1 && problem.tiles == 0;  // always false; it makes the compiler move in place, not spill
#pragma unroll
  for (int i = 0; i < kMTileAccs; ++i) {
    int filter = smaller(tile.filter + Accumulator::n(i), problem.filters - 1);
    float bias = GPURT_HAS_BIAS ? fast_widen(biases[filter * problem.strides.bias]) : 0;
    // Only one block of the split adds the bias. With a branch here, ptxas would serialise the wgmmas.
    if constexpr (kSplit > 1) bias = bit_cast<float>(bit_cast<u32>(bias) & -u32(blockIdx.x % kSplit == 0));
#pragma unroll
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
#pragma unroll
      for (int plane = kStack - 1; plane >= 0; --plane) {
        float& sum = acc.of(m_tile, plane)[i];
        sum = stays ? sum : plane ? acc.of(m_tile, plane - 1)[i] : bias;
      }
    }
  }
  if constexpr (GPURT_HAS_BIAS) fence_operands(acc);
}

// Issues one M tile's wgmmas for one term. `pixels` and `zeros` are shared-memory addresses.
GPURT_INLINE void multiply_term(float* acc, u32 pixels, int m_tile, int first, int term, Weights weights, u32 zeros) {
  using View = OperandView<Major::k, kRowBytes, PixelTiles::kGroupBytes>;
  int start = m_tile * PixelTiles::kMTileBytes + PixelTiles::offset_of_tap(term * kTermTaps);
  auto view = [&](u32 next) {
    return View::at_address(pixels, next).moved(PixelTiles::offset_of_tap(first * kTermTaps)).moved(start);
  };
  if constexpr (kRowChunks > 1) {
#pragma unroll
    for (int slice = 0; slice < kRowChunks / 2; ++slice) {
      wgmma<In, kStack * kFilters>(acc, view(0).slice(slice), weights.slice(slice));
    }
  } else {
#pragma unroll
    for (int tap = 0; tap < kTermTaps; tap += 2) {
      int offset = PixelTiles::offset_of_tap(tap);
      u32 next = tap + 1 < kTermTaps ? PixelTiles::offset_of_tap(tap + 1) - offset
                                     : zeros - pixels - m_tile * PixelTiles::kMTileBytes;
      wgmma<In, kStack * kFilters>(acc, view(next).moved(offset), weights.slice(tap / 2));
    }
  }
}

// The main loop. One stage's wgmmas stay in flight while the next stage's are issued, so the tensor cores never idle.
GPURT_INLINE void multiply(TileAccumulator& acc, PixelPipeline::Consumer& pixels, WeightPipeline::Consumer& weights,
                           u32 zeros, const Tile& tile, int steps) {
  if (steps == 0) return;
  int last_pixels = -1, last_weights = -1;
  auto release = [&] {
    if (last_weights >= 0) weights.release(last_weights);
    if (last_pixels >= 0) pixels.release(last_pixels);
    last_pixels = last_weights = -1;
  };
#pragma unroll 1
  do {
    u32 m_tiles = shared_address(&pixels.stage()) + pixels.warpgroup * kMTiles * PixelTiles::kMTileBytes;
    // If the pixels are late, loading is the bottleneck. Release the previous stage first, so the loader never waits.
    if (!pixels.is_ready()) wgmma_wait<0>(), release(), pixels.wait();
    if constexpr (kGathers) fence_proxy_async();
#pragma unroll 1
    for (int first = 0; first < kPassTerms; first += kTerms) {
      if (!tile.has_term(first)) continue;
      Weights stage = Weights::at_address(shared_address(&weights.stage()));
      weights.wait();
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
        if (term < 2) wgmma_fence();
#pragma unroll
        for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
          multiply_term(acc.of(m_tile), m_tiles, m_tile, first, term, stage.moved(term * kTermBytes), zeros);
        }
        if (term == 0) wgmma_commit(), wgmma_wait<1>(), release();
      }
      if (kTerms > 1) wgmma_commit();
      last_weights = weights.advance();
    }
    last_pixels = pixels.advance();
  } while (--steps);
  wgmma_wait<0>();
  release();
  fence_operands(acc);
}

// A depth sweep stores often. Delaying one warpgroup lets each multiply while the other stores.
GPURT_INLINE void stagger_warpgroup(PixelPipeline::Consumer& pixels) {
  constexpr int kCycles = 500 * kMTiles;
  pixels.wait();
  for (i64 start = clock64(); clock64() - start < kCycles;) {}
}

// Reduces each warp's split-K partials in one block of the cluster, in a fixed order. Returns whether this is that
// block.
GPURT_INLINE bool reduce_partials(TileAccumulator& acc, Shared& shared) {
  constexpr int kChunks = sizeof(shared.partials) / sizeof(shared.partials[0]);
  u32 thread = threadIdx.x - kWarpgroupThreads, rank = blockIdx.x % kSplit;
  bool collects = thread / kWarpSize % kSplit == rank;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const float* own = acc.values + 4 * i;
    if (!collects) shared.partials[i][thread] = {own[0], own[1], own[2], own[3]};
  }
  sync_cluster();
  if (!collects) return false;
#pragma unroll 2
  for (int other = 1; other < kSplit; ++other) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      Chunk<float> partial = load_remote(&shared.partials[i][thread], (rank + other) % kSplit);
#pragma unroll
      for (int j = 0; j < 4; ++j) acc.values[4 * i + j] += partial.items[j];
    }
  }
  return true;
}

// Calls visit(M tile, this thread's two pixels in it) for each of a warpgroup's M tiles.
template <class Visit>
GPURT_INLINE void for_each_destination(const Problem& problem, Tile tile, int warpgroup, int plane, Visit visit) {
  int filter = tile.group * problem.filters + tile.filter, filters = smaller(problem.filters - tile.filter, kFilters);
  i64 out_stride = kChunked ? 1 : problem.strides.out, residual_stride = kChunked ? 1 : problem.strides.residual;
#pragma unroll
  for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
    Destination to[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 index = tile.m_tile + warpgroup * kMTiles + m_tile;
      Pixel pixel = PixelTiles::pixel(problem.tiling, index, Accumulator::m(2 * half));
      pixel.at[0] += plane;
      bool exists = problem.tiling.has(pixel);
      if constexpr (kPhased) exists &= tile.phase.to_result(pixel);
      to[half] = {Strided<Out>{problem.out.of(pixel), out_stride}.from(filter),
                  Strided<const In>{problem.residual.of(pixel), residual_stride}.from(filter), exists ? filters : 0};
    }
    visit(m_tile, to);
  }
}

extern "C" __global__ void __cluster_dims__(kSplit) __launch_bounds__(kBlockThreads, 1)
conv3d(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap history,
       const __grid_constant__ TensorMap w, const __grid_constant__ Problem problem) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) prefetch(w), shared.weights.init();
  if (threadIdx.x == kWarpSize) shared.pixels.init();
  if constexpr (kRowChunks == 1) {
    for (u32 i = threadIdx.x; i < sizeof(shared.zeros) / kChunkBytes; i += kBlockThreads) shared.zeros[i] = {};
    fence_proxy_async();
  }
  publish_barriers<1>();

  auto produce = [&] {
    if (elect_one()) load_weights(shared.weights, problem, w);
    if constexpr (kSplit > 1) sync_cluster();
  };
  auto help = [&] {
    if (kGathers || shuffle(warp_index(), 0) == 1) load_pixels(shared.pixels, problem, x, history);
    if constexpr (kSplit > 1) sync_cluster();
  };
  auto consume = [&](int warpgroup) GPURT_INLINED {
    Shared& block = held_in_register(shared);
    PixelPipeline::Consumer pixels{block.pixels, warpgroup};
    WeightPipeline::Consumer weights{block.weights, warpgroup};
    if (kStack > 1 && warpgroup > 0) stagger_warpgroup(pixels);
    problem.for_each_tile([&](Tile tile) GPURT_INLINED {
      TileAccumulator acc = {};
      int steps = kStack > 1 ? problem.channel_blocks.value : tile.steps.end - tile.steps.begin;
#pragma unroll 1
      for (int plane = 1 - kStack; plane < (kStack > 1 ? problem.tiling.sweep_planes : 1); ++plane) {
        if constexpr (GPURT_HAS_RESIDUAL && kChunked) {
          for_each_destination(problem, tile, warpgroup, plane, [](int, auto& to) GPURT_INLINED {
            prefetch_residual(to[0]), prefetch_residual(to[1]);
          });
        }
        begin_plane(acc, problem, tile);
        multiply(acc, pixels, weights, shared_address(block.zeros), tile, steps);
        if (plane >= 0 && (kSplit == 1 || reduce_partials(acc, block))) {
          for_each_destination(problem, tile, warpgroup, plane, [&](int m_tile, auto& to) GPURT_INLINED {
            store_m_tile(acc.of(m_tile, kStack - 1), to, block.exchanges[warp_index() - 4]);
          });
        }
      }
    });
  };
  dispatch_roles<kGathers ? 224 : 232>(produce, help, consume);
  if constexpr (kSplit > 1) sync_cluster();  // a block must not exit while its neighbours read its partials
}
