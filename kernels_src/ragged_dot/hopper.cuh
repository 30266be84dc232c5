// What the Hopper kernels whose sizes split m have in common. gpurt/ops/ragged_dot/hopper.py sets the GPURT_ macros.
//
// A block computes the transpose of 128 columns by up to kRows rows of the output: the weights are
// wgmma's A and the tokens its B, whose width steps by 16, so a group's tail wastes almost nothing.
// The blocks of a cluster take adjacent columns of the same rows, and load those rows once.
#pragma once

#include "gpurt/hopper/main_loop.cuh"
#include "gpurt/hopper/output.cuh"
#include "gpurt/hopper/roles.cuh"
#include "ragged_dot/schedule.cuh"

using namespace gpurt;
using namespace gpurt::hopper;

using Lhs = GPURT_LHS;
using Rhs = GPURT_RHS;
using Out = GPURT_OUT;
using Bias = GPURT_BIAS;
using ResultSubtile = Subtile<Out, GPURT_SUBTILE_BYTES>;
constexpr Major kRhsMajor = Major::GPURT_RHS_MAJOR;
constexpr int kRows = GPURT_ROWS, kStages = GPURT_STAGES, kCluster = GPURT_CLUSTER;
#ifdef GPURT_ACTIVATION
constexpr bool kGathers = true;  // Threads then write the tokens, so wgmma needs a proxy fence to see them.
#else
constexpr bool kGathers = false;
#endif
constexpr int kLoadRows = GPURT_LOAD_ROWS;  // tokens per TMA box
constexpr int kColumns = GPURT_COLUMNS, kDepth = GPURT_DEPTH;  // of a tile, and the k of a stage
constexpr int kWeightBoxes = kColumns / kWgmmaM, kWeightBytes = GPURT_PACKED ? kDepth / 2 : kDepth * sizeof(Rhs);
constexpr int kTokenBoxes = kDepth / kStageDepth<Lhs>;  // along k, where the tokens are wider than the weights

using Stage = Operands<kTokenBoxes * kRows, kWeightBoxes, kWeightBytes>;

struct Problem {
  GroupSizes sizes;
  Matrix<const Bias> bias;
  Output<Out> out;
  TileCounter* tile_counter;
  int m, n, k;
  int clears;  // whether the rows of no group are set to zero

  GPURT_INLINE int steps() const { return ceil_div(k, kDepth); }
  GPURT_INLINE Schedule<kRows, GPURT_ROW_UNIT, GPURT_BAND> schedule() const {
    return {sizes, m, int(ceil_div(n, kColumns * kCluster))};
  }

  // The helper warps call this.
  GPURT_INLINE void clear_uncovered_rows() const {
    if (!clears) return;
    int warp = blockIdx.x * kHelperWarps + helper_thread() / kWarpSize;
    zero_rows(out.matrices.first, schedule().covered_rows(), m, out.columns, warp, gridDim.x * kHelperWarps);
  }
};

GPURT_INLINE int first_column(Tile tile) { return (tile.column_block * kCluster + blockIdx.x % kCluster) * kColumns; }

// The columns of the weights that a tile takes. Its later boxes start `gap` columns after its first.
struct WeightColumns {
  static constexpr int kEarly = ceil_div(kWeightBoxes, 2) * kWgmmaM;

  int first, gap;

  static GPURT_INLINE WeightColumns of(Tile tile) { return {first_column(tile), kEarly}; }
  GPURT_INLINE int at(int index) const { return first + (index < kEarly ? index : gap + index - kEarly); }
};

struct WeightLoader {
  const Problem& problem;
  const TensorMap& rhs;
  int group;
  WeightColumns columns;

  GPURT_INLINE int steps() const { return problem.steps(); }
  GPURT_INLINE int bytes() const { return kColumns * kWeightBytes; }
  GPURT_INLINE void load(Stage& stage, int step, Barrier& full) const {
#pragma unroll
    for (int i = 0; i < kWeightBoxes; ++i) {
      int k = step * (kWeightBytes / sizeof(Rhs)), n = columns.at(i * kWgmmaM);
      tma_load(&stage.a[i], rhs, kRhsMajor == Major::k ? TmaCoord{k, n, group} : TmaCoord{n, k, group}, full);
    }
  }
};

// Loads the weights and the tokens. The last box may include the next group's rows, whose results are never stored.
struct TileLoader : WeightLoader {
  const TensorMap& lhs;
  Tile tile;

  GPURT_INLINE TileLoader(const Problem& problem, const TensorMap& lhs, const TensorMap& rhs, Tile tile)
      : WeightLoader{problem, rhs, tile.group, WeightColumns::of(tile)}, lhs(lhs), tile(tile) {}

  GPURT_INLINE int bytes() const {
    return WeightLoader::bytes() + ceil_div(tile.rows, kLoadRows) * kLoadRows * kDepth * sizeof(Lhs);
  }
  GPURT_INLINE void load(Stage& stage, int step, Barrier& full) const {
    WeightLoader::load(stage, step, full);
#pragma unroll 1
    for (int row = blockIdx.x % kCluster * kLoadRows; row < tile.rows; row += kCluster * kLoadRows) {
#pragma unroll
      for (int i = 0; i < kTokenBoxes; ++i) {
        tma_load_multicast<kCluster>(stage.b.rows[i * kRows + row], lhs,
                                     {step * kDepth + i * kStageDepth<Lhs>, tile.row + row, 0}, full);
      }
    }
  }
};

// Stands for a copier of Block::help, in a kernel that has nothing of that kind to copy.
struct NoCopier {
  template <class... Arguments>
  GPURT_INLINE explicit NoCopier(const Arguments&...) {}

  GPURT_INLINE void copy(Stage&, int) {}
};

// A value for each of the two columns in which a thread's accumulator lies. It is read early, to hide the latency.
template <class T>
struct PerColumn {
  T values[2] = {};

  template <class Read>
  GPURT_INLINE PerColumn(int first, int end, Read read) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (int column = first + Accumulator::m(2 * i); column < end) values[i] = read(column);
    }
  }

  GPURT_INLINE float of_acc(int i) const { return convert<float>(values[i / 2 % 2]); }
};

struct Biases : PerColumn<Bias> {
  GPURT_INLINE Biases(const Problem& problem, int group, int first)
      : PerColumn(first, GPURT_HAS_BIAS ? problem.n : first,
                  [&](int column) { return problem.bias.at(group, column); }) {}

  GPURT_INLINE float operator()(float sum, int i) const { return GPURT_HAS_BIAS ? sum + of_acc(i) : sum; }
};
