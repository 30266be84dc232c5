// Ragged dot on Hopper. gpurt/ops/ragged_dot/hopper.py sets the GPURT_ macros.
//
// A block computes the transpose of 128 columns by up to kRows rows of the output: the weights are
// wgmma's A and the tokens its B, whose width steps by 16, so a group's tail wastes almost nothing.
// The blocks of a cluster take adjacent columns of the same rows, and load those rows once.
//
// The grid is persistent. One warp finds tiles and feeds a ring of stages by TMA, two warpgroups
// multiply and store, and three spare warps zero the rows that belong to no group.
#include "gpurt/hopper/epilogue.cuh"
#include "gpurt/hopper/work_queue.cuh"
#include "ragged_dot/schedule.cuh"

using namespace gpurt;
using namespace gpurt::hopper;

using In = GPURT_IN;
using Out = GPURT_OUT;
using Bias = GPURT_BIAS;
constexpr Major kRhsMajor = Major::GPURT_RHS_MAJOR;
constexpr int kRows = GPURT_ROWS, kStages = GPURT_STAGES, kCluster = GPURT_CLUSTER;
constexpr int kLoadRows = GPURT_LOAD_ROWS;  // tokens in a box
constexpr int kConsumers = 2, kColumns = kConsumers * kWgmmaM;
constexpr int kBand = GPURT_BAND;

using Pipeline = Ring<kConsumers, kRows, kStages, kCluster>;
using Tiles = Mailbox<Tile, kStages, kCluster>;
using Store = Epilogue<Out, kRows>;
using TileSchedule = Schedule<kRows, kWidthStep, kBand>;

struct Shared {
  Pipeline::Stages stages;
  Store::Buffers results[kConsumers];
  Pipeline::Barriers barriers;
  Tiles tiles;
};
static_assert(sizeof(Shared) == GPURT_SHARED_BYTES);

struct Problem {
  GroupSizes sizes;
  Matrix<const Bias> bias;
  Output<Out> out;
  Tickets* tickets;
  int m, n, k;

  GPURT_INLINE int steps() const { return ceil_div(k, kStageDepth); }
  GPURT_INLINE TileSchedule schedule() const { return {sizes, m, int(ceil_div(n, kColumns * kCluster))}; }
};

GPURT_INLINE int rank_in_cluster() { return blockIdx.x % kCluster; }
GPURT_INLINE int first_column(Tile tile) { return (tile.column_block * kCluster + rank_in_cluster()) * kColumns; }

// The last box may run into the next group's rows. Those only reach sums that are never stored.
GPURT_INLINE void load_steps(Pipeline::Producer& ring, const TensorMap& lhs, const TensorMap& rhs, Tile tile,
                             int begin, int end) {
  int boxes = ceil_div(tile.rows, kLoadRows);
  int bytes = (kColumns + boxes * kLoadRows) * kSwizzleBytes;
#pragma unroll 1
  for (int k = begin * kStageDepth; begin < end; ++begin, k += kStageDepth) {
    ring.fill(bytes, [&](Pipeline::Stage& stage, Barrier& landed) {
#pragma unroll
      for (int i = 0; i < kConsumers; ++i) {
        int column = first_column(tile) + i * kWgmmaM;
        Corner corner = kRhsMajor == Major::k ? Corner{k, column, tile.group} : Corner{column, k, tile.group};
        load_box(&stage.a[i], rhs, corner, landed);
      }
#pragma unroll 1
      for (int row = rank_in_cluster() * kLoadRows; row < tile.rows; row += kCluster * kLoadRows) {
        broadcast_box<kCluster>(stage.b.rows[row], lhs, {k, tile.row + row, 0}, landed);
      }
    });
  }
}

GPURT_INLINE void produce(Shared& shared, const Problem& problem, const TensorMap& lhs, const TensorMap& rhs) {
  Pipeline::Producer ring{shared.stages, shared.barriers};
  TileSchedule schedule = problem.schedule();
  Tiles::Position position;
  bool leads = rank_in_cluster() == 0;
  u32 clusters = gridDim.x / kCluster, index = blockIdx.x / kCluster;
  // The next ticket is taken late enough to balance the load, and early enough to hide its latency.
  int steps = problem.steps(), early_steps = larger(steps - kStages, 0);

  for (;;) {
    if (leads) {
      Tile found = schedule.find(index);
      if (elected()) shared.tiles.post(position, found);
    }
    Tile tile = shared.tiles.receive(position);
    if (!tile.exists()) break;
    index = 0;
    if (elected()) {
      load_steps(ring, lhs, rhs, tile, 0, early_steps);
      if (leads) index = problem.tickets->take(clusters);
      load_steps(ring, lhs, rhs, tile, early_steps, steps);
    }
    index = __reduce_max_sync(~0u, index);
  }
  if (leads && elected()) problem.tickets->leave(clusters);
}

GPURT_INLINE void consume(Shared& shared, const Problem& problem, const TensorMap& windows, int warpgroup) {
  Pipeline::Consumer<In, kRhsMajor> ring{shared.stages, shared.barriers, warpgroup};
  Store epilogue(shared.results[warpgroup], problem.out, windows, warpgroup);
  Tiles::Position position;
  Sums sums = {};

  for (Tile tile; (tile = shared.tiles.receive(position)).exists();) {
    Patch patch{tile.row, tile.rows, first_column(tile) + warpgroup * kWgmmaM};
    Bias bias[2] = {};  // a thread's sums lie in two columns
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int column = patch.column + Sums::m(2 * i);
      if (GPURT_HAS_BIAS && column < problem.n) bias[i] = problem.bias.at(tile.group, column);
    }
    auto finish = [&](float sum, int i) { return GPURT_HAS_BIAS ? sum + convert<float>(bias[i / 2 % 2]) : sum; };

    ring.multiply(sums, problem.steps(), tile.rows);
    epilogue.store(patch, sums, finish);
  }
  epilogue.drain();
}

GPURT_INLINE void zero_uncovered_rows(const Problem& problem) {
  constexpr int kSpareWarps = 3;
  int warp = blockIdx.x * kSpareWarps + warp_index() - 1;
  zero_rows(problem.out.matrix, problem.schedule().covered_rows(), problem.m, problem.n, warp, gridDim.x * kSpareWarps);
}

extern "C" __global__ void __cluster_dims__(kCluster) __launch_bounds__((1 + kConsumers) * kWarpgroupThreads, 1)
ragged_dot(const __grid_constant__ TensorMap lhs, const __grid_constant__ TensorMap rhs,
           const __grid_constant__ TensorMap windows, const __grid_constant__ Problem problem) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    prefetch(lhs);
    prefetch(rhs);
    shared.barriers.init();
    shared.tiles.init();
  }
  publish_barriers<kCluster>();

  if (int warpgroup = warpgroup_index(); warpgroup == 0) {
    shrink_registers<56>();
    if (shuffle(warp_index(), 0) == 0) {
      produce(shared, problem, lhs, rhs);
    } else {
      zero_uncovered_rows(problem);
    }
  } else {
    grow_registers<224>();
    consume(shared, problem, windows, warpgroup - 1);
  }
  if constexpr (kCluster > 1) sync_cluster();  // a block must outlive its neighbour's signals to it
}
