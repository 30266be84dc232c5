// Ragged dot on Hopper, for fp8 whose scales vary along k, in tall groups.
//
// With the tokens on wgmma's N side, each thread would read a scale for every second accumulator value of every stage,
// and shared memory would be the bottleneck. So here they are on the M side, where a thread needs two scales. That
// rounds a group up to bands of 64 rows. The warpgroups take a tile's bands alternately, across all its columns.
#include "ragged_dot/hopper_scales.cuh"

constexpr int kBands = kRows / kWgmmaM / kConsumers, kBandAccs = kColumns / 2;  // per warpgroup, and per thread

using WarpSubtile = Box<16>;
using Shared = Block<ScalePipeline, Tile, WarpSubtile[kConsumers * 4]>;
static_assert(sizeof(Shared) == GPURT_SHARED_BYTES);

GPURT_INLINE int first_row(int warpgroup, int band) { return (band * kConsumers + warpgroup) * kWgmmaM; }

template <int kUsedBands>
GPURT_INLINE void multiply_bands(ScalePipeline::Consumer& consumer, Accumulator& total, int steps) {
  Accumulator part = {};
  consumer.wait();
#pragma unroll 1
  for (int left = steps - 1; left >= 0; --left) {
    auto& stage = consumer.stage();
    int slot = consumer.advance();
    if (kUsedBands == 0) __syncwarp(), consumer.release(slot);
    if (kUsedBands == 0 && left > 0) consumer.wait();
#pragma unroll
    for (int band = 0; band < kUsedBands; ++band) {
      int row = first_row(consumer.warpgroup, band);
      multiply_stage<Lhs, Rhs, kColumns>(part, Descriptor<Major::k>(stage.b.rows[row]), Descriptor<Major::k>(stage.a),
                                         false);
      auto scales = reinterpret_cast<Vector<float, 2>*>(stage.b_scales[row / 16])[threadIdx.x % kWarpgroupThreads / 4];
      float factors[2] = {scales.items[0] * stage.a_scale, scales.items[1] * stage.a_scale};
      if (band == kUsedBands - 1 && left > 0) consumer.wait();  // overlaps with the wgmmas in flight
      wgmma_wait<0>();
      fence_operands(part);
      if (band == kUsedBands - 1) __syncwarp(), consumer.release(slot);
#pragma unroll
      for (int i = 0; i < kBandAccs; ++i) total.values[band * kBandAccs + i] += part.values[i] * factors[i / 2 % 2];
    }
  }
}

// Stores a warp's 16 rows of a band. 16-bit results are staged in its subtile, so that they leave as whole chunks.
template <class Value>
GPURT_INLINE void store_band(WarpSubtile& subtile, Matrix<Out> out, bool in_chunks, int rows, int columns,
                             Value value) {
  int lane = lane_index();
  if constexpr (sizeof(Out) == 4) {
#pragma unroll
    for (int i = 0; i < kBandAccs; ++i) {
      if (int row = Accumulator::m(i) % 16; row < rows && Accumulator::n(i) < columns) {
        out.at(row, Accumulator::n(i)) = convert<Out>(value(i));
      }
    }
  } else {
#pragma unroll
    for (int first = 0; first < kColumns; first += 64) {
#pragma unroll
      for (int chunk = 0; chunk < 8; chunk += 2) {
        auto words = bit_cast<Chunk<u32>>(make_chunk<Out>([&](int i) { return value(first / 2 + 4 * chunk + i); }));
        stmatrix<false>(shared_address(subtile.chunk(lane % 16, chunk + lane / 16)), words);
      }
      __syncwarp();
      int column = first + lane % 8 * kPerChunk<Out>;
      auto chunk_in = [&](int row) { return *static_cast<Chunk<u32>*>(subtile.chunk(row, lane % 8)); };
      if (in_chunks) {
        Chunk<u32> chunks[4] = {chunk_in(lane / 8), chunk_in(lane / 8 + 4), chunk_in(lane / 8 + 8),
                                chunk_in(lane / 8 + 12)};
        Out* to = out.data + lane / 8 * out.row_stride + column;
#pragma unroll
        for (int i = 0; i < 4; ++i, to += 4 * out.row_stride) {
          if (lane / 8 + 4 * i < rows && column < columns) *reinterpret_cast<Chunk<u32>*>(to) = chunks[i];
        }
      } else {
#pragma unroll 1
        for (int row = lane / 8; row < smaller(rows, 16); row += 4) {
          store_chunk(out, row, column, bit_cast<Chunk<Out>>(chunk_in(row)), columns - column);
        }
      }
      __syncwarp();
    }
  }
}

GPURT_PERSISTENT(kCluster)
ragged_dot(const __grid_constant__ TensorMap lhs, const __grid_constant__ TensorMap rhs,
           const __grid_constant__ TensorMap unused, const __grid_constant__ Problem problem,
           const __grid_constant__ Scaling scaling) {
  Shared& block = shared_memory<Shared>();
  if (threadIdx.x == 0) prefetch(lhs), prefetch(rhs);

  auto produce = [&] {
    block.produce(problem.schedule(), *problem.tile_counter,
                  [&](Tile tile) { return TileLoader(problem, lhs, rhs, tile); });
  };
  auto help = [&] {
    supply_scales(block, problem, scaling);
    problem.clear_uncovered_rows();
  };
  auto consume = [&](auto consumer) GPURT_INLINED {
    block.for_each_tile([&](Tile tile) GPURT_INLINED {
      static_assert(kBands == 2);
      Accumulator acc = {};
      if (tile.rows > first_row(consumer.warpgroup, 1)) {
        multiply_bands<2>(consumer, acc, problem.steps());
      } else if (tile.rows > first_row(consumer.warpgroup, 0)) {
        multiply_bands<1>(consumer, acc, problem.steps());
      } else {
        multiply_bands<0>(consumer, acc, problem.steps());
      }
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        int row = first_row(consumer.warpgroup, band) + shuffle(warp_in_warpgroup(), 0) * 16;
        int column = first_column(tile);
        if (row >= tile.rows || column >= problem.n) break;
        Matrix<Out> out = problem.out.matrices.first.from(tile.row + row, column);
        auto value = [&](int i) {
          float sum = acc.values[band * kBandAccs + i];
          if (!GPURT_HAS_BIAS) return sum;
          return sum + convert<float>(problem.bias.at(tile.group, smaller(column + Accumulator::n(i), problem.n - 1)));
        };
        WarpSubtile& subtile = block.results[consumer.warpgroup * 4 + warp_in_warpgroup()];
        store_band(subtile, out, problem.out.has_map, tile.rows - row, problem.n - column, value);
      }
      __syncwarp();
    });
  };
  block.run<224>(produce, help, consume);
}
