// Ragged dot on Hopper, for fp8 whose scales vary along k, in tall groups.
#include "ragged_dot/hopper_blocks.cuh"

constexpr int kSubtileColumns = 64;
constexpr bool kStagesAll = sizeof(Out) == 2 && kBands == 1 && sizeof(WarpSubtiles) == 16 * kColumns * sizeof(Out);

// Rounds the accumulator values of the 64 columns from `first` on, and writes them to a subtile.
template <class Value>
GPURT_INLINE void stage_results(WarpSubtile& subtile, int first, Value value) {
#pragma unroll
  for (int chunk = 0; chunk < 8; chunk += 2) {
    auto words = bit_cast<Chunk<u32>>(make_chunk<Out>([&](int i) { return value(first / 2 + 4 * chunk + i); }));
    stmatrix<false>(shared_address(subtile.chunk(lane_index() % 16, chunk + lane_index() / 16)), words);
  }
}

// Stores a warp's 16 rows of a band by TMA, which goes on during the next tile. `at` is in a window; see View::windows.
template <class Value>
GPURT_INLINE void store_by_tma(WarpSubtiles& subtiles, const TensorMap& windows, TmaCoord at, Value value) {
#pragma unroll
  for (int first = 0; first < kColumns; first += kSubtileColumns) {
    stage_results(subtiles[first / kSubtileColumns], first, value);
  }
  fence_proxy_async();
  __syncwarp();
  if (lane_index() == 0) {
#pragma unroll
    for (int first = 0; first < kColumns; first += kSubtileColumns) {
      tma_store(windows, {at.x + first, at.y, at.z}, &subtiles[first / kSubtileColumns]);
    }
    tma_store_commit();
  }
}

// The same by the threads themselves. 16-bit results are staged, so that they leave as whole chunks.
template <class Value>
GPURT_INLINE void store_by_threads(WarpSubtile& subtile, Matrix<Out> out, bool in_chunks, int rows, int columns,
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
    for (int first = 0; first < kColumns; first += kSubtileColumns) {
      stage_results(subtile, first, value);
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
           const __grid_constant__ TensorMap windows, const __grid_constant__ Problem problem,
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
        auto value = [&](int i) {
          float sum = acc.values[band * kBandAccs + i];
          if (!GPURT_HAS_BIAS) return sum;
          return sum + convert<float>(problem.bias.at(tile.group, smaller(column + Accumulator::n(i), problem.n - 1)));
        };
        WarpSubtiles& subtiles = block.results[consumer.warpgroup * 4 + warp_in_warpgroup()];
        if constexpr (kStagesAll) {
          if (lane_index() == 0) tma_store_wait<0>();
          __syncwarp();
          if (int unused = larger(row + 16 - tile.rows, 0); problem.out.has_map && tile.row + row >= unused) {
            store_by_tma(subtiles, windows, {column, unused, tile.row + row - unused}, value);
            break;
          }
        }
        Matrix<Out> out = problem.out.matrices.first.from(tile.row + row, column);
        store_by_threads(subtiles[0], out, problem.out.has_map, tile.rows - row, problem.n - column, value);
      }
      __syncwarp();
    });
    if (lane_index() == 0) tma_store_wait<0>();  // Shared memory must outlive the stores that read it.
  };
  block.run<232>(produce, help, consume);
}
