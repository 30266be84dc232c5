// conv3d's weight gradient on Hopper. A stage holds one M tile of 8 x 8 pixels: its halos of x, whose shifted views are
// wgmma's A, and its dy, which is B. Persistent blocks stride over the work items, each a tile or a split of one.
#include "conv3d/hopper/gradient.cuh"

constexpr bool kGathers = GPURT_GATHERS;
constexpr int kDyRowBytes = GPURT_DY_ROW_BYTES, kDyBoxFilters = kDyRowBytes / sizeof(In);
constexpr int kDyBoxes = ceil_div(kFilters, kDyBoxFilters), kDyBoxBytes = kWgmmaM * kDyRowBytes;
constexpr int kTapDownBytes = HaloTiles::kDilationY * HaloTiles::kPitch;

// Tensor cores truncate each addition, so a long sum would drift towards zero. After this many M tiles, the accumulator
// is added to a float32 partial in memory.
constexpr u32 kPromotionInterval = GPURT_PROMOTION_INTERVAL;

struct Stage {
  Bytes<kHalos * HaloTiles::kMTileBytes> x;
  Bytes<kDyBoxes * kDyBoxBytes> dy;
};
using MainPipeline = Pipeline<Stage, GPURT_STAGES, 1, kGathers ? kHelperThreads : 1>;

// A tap group that is not full reads past its last tap, into accumulator rows that are never stored.
static_assert(sizeof(MainPipeline) + (kTapsPerGroup > 2) * kTapsPerGroup * kTapDownBytes <= GPURT_SHARED_BYTES);

struct TileAccumulator {
  float values[kTapGroups * kFilters / 2];
};

// One block's part of a tile. The blocks that split a tile interleave their M tiles, so that the whole GPU moves
// through the tensors together.
struct WorkItem {
  Tile tile;
  u32 first, step;  // the first M tile, and the distance to the next
  int slot;         // the index of its partial, or negative if it is the whole tile
};

template <class Visit>
GPURT_INLINE void for_each_work_item(const Problem& problem, Visit visit) {
  u32 count = problem.whole_tiles + problem.splits * problem.split_tiles.value;
#pragma unroll 1
  for (u32 index = blockIdx.x; index < count; index += gridDim.x) {
    int slot = index - problem.whole_tiles;
    u32 split = larger(slot, 0), split_tile = problem.split_tiles.divide(split);
    Tile tile = problem.tile(slot < 0 ? index : problem.whole_tiles + split_tile);
    visit(WorkItem{tile, split, slot < 0 ? 1 : problem.splits, slot});
  }
}

// Calls fill(stage, tile, the M tile's first pixel, full) for each stage.
template <class Fill>
GPURT_INLINE void for_each_stage(MainPipeline& pipeline, const Problem& problem, Fill fill) {
  MainPipeline::Producer producer{pipeline};
  for_each_work_item(problem, [&](WorkItem work) GPURT_INLINED {
#pragma unroll 1
    for (u32 m_tile = work.first; m_tile < problem.tiling.m_tiles; m_tile += work.step) {
      Pixel pixel = HaloTiles::pixel(problem.tiling, m_tile, 0);
      producer.fill([&](Stage& stage, Barrier& full) GPURT_INLINED { fill(stage, work.tile, pixel, full); });
    }
  });
}

GPURT_INLINE void load_dy(MainPipeline& pipeline, const Problem& problem, const TensorMap& dy) {
  for_each_stage(pipeline, problem, [&](Stage& stage, Tile tile, Pixel pixel, Barrier& full) {
    full.arrive_expect_tx(kDyBoxes * kDyBoxBytes);
#pragma unroll
    for (int box = 0; box < kDyBoxes; ++box) {
      int filter = tile.group * problem.padded_filters + tile.filter + box * kDyBoxFilters;
      tma_load_5d(stage.dy.bytes + box * kDyBoxBytes, dy,
                  {filter, pixel.at[2], pixel.at[1], pixel.at[0], pixel.sample}, full);
    }
  });
}

GPURT_INLINE void load_x(MainPipeline& pipeline, const Problem& problem, const TensorMap& x) {
  const Axis* axes = problem.tiling.geometry.axes;
  for_each_stage(pipeline, problem, [&](Stage& stage, Tile tile, Pixel pixel, Barrier& full) GPURT_INLINED {
    if constexpr (!kGathers) full.arrive_expect_tx(kHalos * HaloTiles::kLoadedBytes);
    int first = tile.group * problem.padded_channels;
#pragma unroll(kGathers ? 1 : kHalos)
    for (int halo = 0; halo < kHalos; ++halo) {
      u32 block = tile.halo + halo, pass = problem.passes.divide(block);
      Pixel origin = problem.tiling.origin(pixel), tap = problem.tap(pass * kHaloTaps);
      origin.at[0] += tap.at[0] * axes[0].dilation, origin.at[1] += tap.at[1] * axes[1].dilation;
      u8* to = stage.x.bytes + halo * HaloTiles::kMTileBytes;
      int channel = first + block * kRowChannels;
      if constexpr (kGathers) {
        HaloTiles::gather(to, {problem.x, problem.x, 0}, axes, origin, {channel, first + problem.padded_channels});
      } else {
        HaloTiles::load(to, {x, x, 0}, axes, origin, channel, full);
      }
    }
    if constexpr (kGathers) full.arrive_after_copies();
  });
  if constexpr (kGathers) commit_copies(), wait_for_copies<0>();
}

// Returns wgmma's A for one tap group and two lines of an M tile. Without a swizzle, the descriptor's leading and
// stride offsets swap roles.
GPURT_INLINE auto view(u32 x, TapGroup tap_group, int slice) {
  constexpr bool kSwizzled = kRowChunks > 1;
  int offset = TapGroup::offset_of(tap_group.first);
  int gap = tap_group.count > 1 ? TapGroup::offset_of(tap_group.first + tap_group.step) - offset : 0;
  using View = OperandView<Major::mn, kRowBytes, kSwizzled ? HaloTiles::kGroupBytes : kTapDownBytes>;
  View in_any_stage = View::at_address(offset, kSwizzled ? gap : HaloTiles::kGroupBytes);
  return View{in_any_stage.low + View::at_address(x).low}.moved(2 * slice * HaloTiles::kGroupBytes);
}

template <int kWarpgroup>
GPURT_INLINE void multiply(TileAccumulator& acc, MainPipeline::Consumer& consumer, int m_tiles) {
  int last = -1;
#pragma unroll 1
  do {
    u32 x = shared_address(&consumer.stage().x);
    auto dy = OperandView<Major::mn, kDyRowBytes>::at_address(shared_address(&consumer.stage().dy), kDyBoxBytes);
    consumer.wait();
    if constexpr (kGathers) fence_proxy_async();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice < 2) wgmma_fence();
#pragma unroll
      for (int tap_group = 0; tap_group < kTapGroups; ++tap_group) {
        auto a = view(x, TapGroup::at(kWarpgroup * kTapGroups + tap_group), slice);
        wgmma<In, kFilters>(acc.values + tap_group * kFilters / 2, a, dy.slice(slice));
      }
      if (slice == 0) wgmma_commit(), wgmma_wait<1>();
      if (slice == 0 && last >= 0) consumer.release(last);
    }
    wgmma_commit();
    last = consumer.advance();
  } while (--m_tiles);
  wgmma_wait<0>();
  consumer.release(last);
  fence_operands(acc);
}

GPURT_INLINE void store_partials(const TileAccumulator& acc, Strip* strips, bool adds) {
#pragma unroll
  for (int strip = 0; strip < kTapGroups * kStripsPerGroup; ++strip) {
    Chunk<float>& mine = strips[strip][threadIdx.x % kWarpgroupThreads];
    Chunk<float> total = adds ? mine : Chunk<float>{};
#pragma unroll
    for (int i = 0; i < 4; ++i) total.items[i] += acc.values[4 * strip + i];
    mine = total;
  }
}

GPURT_INLINE void store(const TileAccumulator& acc, const Problem& problem, Tile tile, int first_tap_group) {
#pragma unroll
  for (int tap_group = 0; tap_group < kTapGroups; ++tap_group) {
    TapGroupWriter writer(problem, tile, first_tap_group + tap_group);
#pragma unroll
    for (int strip = 0; strip < kStripsPerGroup; ++strip) {
      writer.write(strip, acc.values + 4 * (tap_group * kStripsPerGroup + strip));
    }
  }
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, 1)
weight_gradient(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap dy,
                const __grid_constant__ Problem problem) {
  MainPipeline& pipeline = shared_memory<MainPipeline>();
  if (threadIdx.x == 0) prefetch(dy), pipeline.init();
  publish_barriers<1>();

  auto produce = [&] {
    if (elect_one()) load_dy(pipeline, problem, dy);
  };
  auto help = [&] {
    if (kGathers || (shuffle(warp_index(), 0) == 1 && elect_one())) load_x(pipeline, problem, x);
  };
  auto consume = [&](int warpgroup) GPURT_INLINED {
    MainPipeline::Consumer consumer{held_in_register(pipeline), warpgroup};
    for_each_work_item(problem, [&](WorkItem work) GPURT_INLINED {
      u32 m_tiles = ceil_div(problem.tiling.m_tiles - work.first, work.step);
#pragma unroll 1
      for (u32 done = 0; done < m_tiles; done += kPromotionInterval) {
        TileAccumulator acc = {};
        int count = smaller(m_tiles - done, kPromotionInterval);
        warpgroup == 0 ? multiply<0>(acc, consumer, count) : multiply<1>(acc, consumer, count);
        if (GPURT_HAS_WHOLE_TILES && work.slot < 0) {
          store(acc, problem, work.tile, warpgroup * kTapGroups);
        } else {
          Strip* strips = problem.partials + (i64(work.slot) * kConsumers + warpgroup) * kTapGroups * kStripsPerGroup;
          store_partials(acc, strips, done > 0);
        }
      }
    });
  };
  dispatch_roles<kGathers ? 224 : 232>(produce, help, consume);
}
