// conv3d's weight gradient on Hopper. A stage is one square of pixels: its halos of x, whose shifted views are
// wgmma's A, and its dy, which is B. Persistent blocks take the tiles, or their shares of them, in turn.
#include "conv3d/hopper/gradient.cuh"

constexpr bool kGathers = GPURT_GATHERS;
constexpr int kDyRowBytes = GPURT_DY_ROW_BYTES, kDyBoxFilters = kDyRowBytes / sizeof(In);
constexpr int kDyBoxes = ceil_div(kFilters, kDyBoxFilters), kDyBoxBytes = kWgmmaM * kDyRowBytes;
constexpr int kTapDownBytes = Squares::kDilationY * Squares::kPitch;

// The tensor cores truncate each addition, so a long sum would shrink. After this many squares it moves to memory.
constexpr u32 kLongestChain = GPURT_LONGEST_CHAIN;

struct Stage {
  Bytes<kHalos * Squares::kPatchBytes> x;
  Bytes<kDyBoxes * kDyBoxBytes> dy;
};
using Stages = Ring<Stage, GPURT_STAGES, 1, kGathers ? kHelperThreads : 1>;

// A unit that is short of atoms reads on past its last, into sums that are never stored.
static_assert(sizeof(Stages) + (kUnitAtoms > 2) * kUnitAtoms * kTapDownBytes <= GPURT_SHARED_BYTES);

struct TileSums {
  float values[kUnits * kFilters / 2];
};

// Blocks that share a tile interleave their squares, so the whole chip moves through the tensors together.
struct Share {
  Tile tile;
  u32 first, step;  // of its squares
  int slot;         // for its sums, or negative if it is the whole tile
};

template <class Visit>
GPURT_INLINE void for_each_share(const Problem& problem, Visit visit) {
  u32 count = problem.whole_tiles + problem.splits * problem.shared_tiles.value;
#pragma unroll 1
  for (u32 index = blockIdx.x; index < count; index += gridDim.x) {
    int slot = index - problem.whole_tiles;
    u32 split = larger(slot, 0), shared = problem.shared_tiles.divide(split);
    Tile tile = problem.tile(slot < 0 ? index : problem.whole_tiles + shared);
    visit(Share{tile, split, slot < 0 ? 1 : problem.splits, slot});
  }
}

// Calls fill(stage, tile, the square's first pixel, full) for each stage.
template <class Fill>
GPURT_INLINE void for_each_stage(Stages& ring, const Problem& problem, Fill fill) {
  Stages::Writer writer{ring};
  for_each_share(problem, [&](Share share) GPURT_INLINED {
#pragma unroll 1
    for (u32 patch = share.first; patch < problem.patching.patches; patch += share.step) {
      Pixel pixel = Squares::pixel(problem.patching, patch, 0);
      writer.fill([&](Stage& stage, Barrier& full) GPURT_INLINED { fill(stage, share.tile, pixel, full); });
    }
  });
}

GPURT_INLINE void load_dy(Stages& ring, const Problem& problem, const TensorMap& dy) {
  for_each_stage(ring, problem, [&](Stage& stage, Tile tile, Pixel pixel, Barrier& full) {
    full.arrive_expecting(kDyBoxes * kDyBoxBytes);
#pragma unroll
    for (int box = 0; box < kDyBoxes; ++box) {
      int filter = tile.group * problem.padded_filters + tile.filter + box * kDyBoxFilters;
      load_box_5d(stage.dy.bytes + box * kDyBoxBytes, dy,
                  {filter, pixel.at[2], pixel.at[1], pixel.at[0], pixel.sample}, full);
    }
  });
}

GPURT_INLINE void load_x(Stages& ring, const Problem& problem, const TensorMap& x) {
  const Axis* axes = problem.patching.geometry.axes;
  for_each_stage(ring, problem, [&](Stage& stage, Tile tile, Pixel pixel, Barrier& full) GPURT_INLINED {
    if constexpr (!kGathers) full.arrive_expecting(kHalos * Squares::kLoadedBytes);
    int first = tile.group * problem.padded_channels;
#pragma unroll(kGathers ? 1 : kHalos)
    for (int halo = 0; halo < kHalos; ++halo) {
      u32 block = tile.halo + halo, pass = problem.passes.divide(block);
      Pixel corner = problem.patching.origin(pixel), tap = problem.tap(pass * kHaloTaps);
      corner.at[0] += tap.at[0] * axes[0].dilation, corner.at[1] += tap.at[1] * axes[1].dilation;
      u8* to = stage.x.bytes + halo * Squares::kPatchBytes;
      int channel = first + block * kRowChannels;
      if constexpr (kGathers) {
        Squares::gather(to, problem.x, axes, corner, {channel, first + problem.padded_channels});
      } else {
        Squares::load(to, x, corner, channel, full);
      }
    }
    if constexpr (kGathers) full.arrive_after_copies();
  });
  if constexpr (kGathers) commit_copies(), wait_for_copies<0>();
}

// wgmma's A for one unit and two lines of a square. Without a swizzle, the descriptor's two distances change places.
GPURT_INLINE auto view(u32 x, Unit unit, int slice) {
  constexpr bool kSwizzled = kRowChunks > 1;
  int offset = Unit::offset_of(unit.first), gap = unit.count > 1 ? Unit::offset_of(unit.first + unit.step) - offset : 0;
  using View = Window<Major::mn, kRowBytes, kSwizzled ? Squares::kGroupBytes : kTapDownBytes>;
  View in_any_stage = View::at_address(offset, kSwizzled ? gap : Squares::kGroupBytes);
  return View{in_any_stage.low + View::at_address(x).low}.moved(2 * slice * Squares::kGroupBytes);
}

template <int kWarpgroup>
GPURT_INLINE void multiply(TileSums& sums, Stages::Reader& reader, int squares) {
  int last = -1;
#pragma unroll 1
  do {
    u32 x = shared_address(&reader.stage().x);
    auto dy = Window<Major::mn, kDyRowBytes>::at_address(shared_address(&reader.stage().dy), kDyBoxBytes);
    reader.wait();
    if constexpr (kGathers) fence_for_async_reads();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice < 2) begin_wgmmas();
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) {
        auto a = view(x, Unit::at(kWarpgroup * kUnits + unit), slice);
        wgmma<In, kFilters>(sums.values + unit * kFilters / 2, a, dy.slice(slice));
      }
      if (slice == 0) commit_wgmmas(), wait_for_wgmmas<1>();
      if (slice == 0 && last >= 0) reader.release(last);
    }
    commit_wgmmas();
    last = reader.take();
  } while (--squares);
  wait_for_wgmmas<0>();
  reader.release(last);
  pin(sums);
}

GPURT_INLINE void deposit(const TileSums& sums, Strip* strips, bool adds) {
#pragma unroll
  for (int strip = 0; strip < kUnits * kUnitStrips; ++strip) {
    Chunk<float>& mine = strips[strip][threadIdx.x % kWarpgroupThreads];
    Chunk<float> total = adds ? mine : Chunk<float>{};
#pragma unroll
    for (int i = 0; i < 4; ++i) total.items[i] += sums.values[4 * strip + i];
    mine = total;
  }
}

GPURT_INLINE void store(const TileSums& sums, const Problem& problem, Tile tile, int first_unit) {
#pragma unroll
  for (int unit = 0; unit < kUnits; ++unit) {
    UnitWriter writer(problem, tile, first_unit + unit);
#pragma unroll
    for (int strip = 0; strip < kUnitStrips; ++strip) {
      writer.write(strip, sums.values + 4 * (unit * kUnitStrips + strip));
    }
  }
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, 1)
weight_gradient(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap dy,
                const __grid_constant__ Problem problem) {
  Stages& ring = shared_memory<Stages>();
  if (threadIdx.x == 0) prefetch(dy), ring.init();
  publish_barriers<1>();

  auto produce = [&] {
    if (elected()) load_dy(ring, problem, dy);
  };
  auto help = [&] {
    if (kGathers || (shuffle(warp_index(), 0) == 1 && elected())) load_x(ring, problem, x);
  };
  auto consume = [&](int warpgroup) GPURT_INLINED {
    Stages::Reader reader{held_in_register(ring), warpgroup};
    for_each_share(problem, [&](Share share) GPURT_INLINED {
      u32 squares = ceil_div(problem.patching.patches - share.first, share.step);
#pragma unroll 1
      for (u32 done = 0; done < squares; done += kLongestChain) {
        TileSums sums = {};
        int chain = smaller(squares - done, kLongestChain);
        warpgroup == 0 ? multiply<0>(sums, reader, chain) : multiply<1>(sums, reader, chain);
        if (GPURT_HAS_WHOLE_TILES && share.slot < 0) {
          store(sums, problem, share.tile, warpgroup * kUnits);
        } else {
          deposit(sums, problem.shares + (i64(share.slot) * kConsumers + warpgroup) * kUnits * kUnitStrips, done > 0);
        }
      }
    });
  };
  take_roles<kGathers ? 224 : 232>(produce, help, consume);
}
