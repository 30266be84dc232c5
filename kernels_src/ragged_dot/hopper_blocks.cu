// Ragged dot on Hopper, for fp8 whose scales vary along k, in tall groups.
#include "ragged_dot/hopper_blocks.cuh"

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
      if (in_chunks) {
        store_chunks(subtile, out.from(0, first), rows, columns - first);
      } else {
        int column = first + lane % 8 * kPerChunk<Out>;
#pragma unroll 1
        for (int row = lane / 8; row < smaller(rows, 16); row += 4) {
          store_chunk(out, row, column, *static_cast<Chunk<Out>*>(subtile.chunk(row, lane % 8)), columns - column);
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
    block.help(problem.steps(),
               [&](Tile tile) { return ScaleCopier(problem, scaling, tile, WeightColumns::of(tile)); });
    problem.clear_uncovered_rows();
  };
  auto consume = [&](auto consumer) GPURT_INLINED {
    block.for_each_tile([&](Tile tile) GPURT_INLINED {
      Accumulator acc = {};
      multiply_blocks(consumer, acc, {problem.steps(), tile.rows});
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
  block.run<232>(produce, help, consume);
}
