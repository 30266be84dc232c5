// The portable family's main loop: one block's tile of a product, through a ring of stages.
// An op supplies a loader for each operand, and what is done to each sum at the end.
#pragma once

#include "gpurt/tile/atom.cuh"
#include "gpurt/tile/loaders.cuh"

namespace gpurt {

// gpurt/ops/tiling.py chooses these.
template <int kRows_, int kColumns_, int kDepth_, int kStages_, int kWarpRows_, int kWarpColumns_>
struct Tiling {
  static constexpr int kRows = kRows_, kColumns = kColumns_, kDepth = kDepth_, kStages = kStages_;
  static constexpr int kWarpRows = kWarpRows_, kWarpColumns = kWarpColumns_;  // one warp's part
  static constexpr int kThreads = kRows / kWarpRows * (kColumns / kWarpColumns) * kWarpSize;
};

// If it is kScaled, the sums of every 128 of k are multiplied by their scales and added to a total.
template <class T, class Out, class Shape, Major kMajorA, Major kMajorB, bool kReduced, bool kScaled = false>
class BlockProduct {
  using Unit = Atom<T, kReduced>;
  static constexpr int kDown = Shape::kWarpRows / 16, kAcross = Shape::kWarpColumns / 16;

 public:
  using TileA = OperandTile<T, Shape::kRows, Shape::kDepth, kMajorA>;
  using TileB = OperandTile<T, Shape::kColumns, Shape::kDepth, kMajorB>;
  struct PlainStage {
    TileA a;
    TileB b;
  };
  struct ScaledStage : PlainStage {
    typename ScaleLoader<Shape>::Tile scales;
  };
  using Stage = Select<kScaled, ScaledStage, PlainStage>;
  union Shared {
    Stage stages[Shape::kStages];
    SharedTile<Out, Shape::kRows, Shape::kColumns> result;
  };

  GPURT_INLINE explicit BlockProduct(Shared& shared) : shared_(shared) {}

  // Sums `steps` stages. A loader has start_step(tile, step) and finish(tile). Only `rows` rows are wanted.
  template <class LoaderA, class LoaderB, class LoaderOfScales = int>
  GPURT_INLINE void multiply(int steps, int rows, LoaderA a, LoaderB b, LoaderOfScales scales = 0) {
    constexpr int kAhead = Shape::kStages - 1;
    auto promotes = [&](int step) { return (step + 1) % (128 / Shape::kDepth) == 0 || step + 1 == steps; };
    int reading = 1, writing = 0;  // the first stage is read kAhead steps after it is written
#pragma unroll 1
    for (int step = -kAhead; step < steps; ++step) {
      if (step >= 0) {
        wait_for_copies<kAhead - 1>();
        __syncthreads();  // this step's stage has landed, and the previous one is free
      }
      Stage& next = shared_.stages[writing];
      bool loading = step + kAhead < steps;
      if (loading) a.start_step(next.a, step + kAhead), b.start_step(next.b, step + kAhead);
      commit_copies();
      if constexpr (kScaled) {
        if (loading && promotes(step + kAhead)) scales.start_step(step + kAhead);
      }
      bool multiplying = step >= 0 && first_row() < rows;
      if (multiplying) multiply_stage(shared_.stages[reading]);
      if (loading) a.finish(next.a), b.finish(next.b);
      if constexpr (kScaled) {
        if (multiplying && promotes(step)) promote(shared_.stages[reading].scales);
        if (loading && promotes(step + kAhead)) scales.finish(next.scales);
      }
      writing = reading;
      reading = reading == kAhead ? 0 : reading + 1;
    }
    __syncthreads();
  }

  // Writes finish(sum, row, column) to `rows` x `columns` of `out`. It goes through shared memory
  // so that each thread stores whole chunks.
  template <class Finish>
  GPURT_INLINE void store(Matrix<Out> out, int rows, int columns, Finish finish) {
#pragma unroll
    for (int atom = 0; atom < kDown * kAcross; ++atom) {
#pragma unroll
      for (int i = 0; i < Unit::kSums; i += 2) {
        int row = row_of(atom, i), column = column_of(atom, i);
        const float* pair = (kScaled ? totals_ : sums_)[atom % kDown][atom / kDown] + i;
        reinterpret_cast<Vector<Out, 2>&>(shared_.result.at(row, column)) =
            narrow_pair<Out>(finish(pair[0], row, column), finish(pair[1], row, column + 1));
      }
    }
    __syncthreads();
    store_tile<Shape::kThreads>(out, shared_.result, rows, columns);
    __syncthreads();
  }

 private:
  static GPURT_INLINE int first_row() {
    return warp_index() / (Shape::kColumns / Shape::kWarpColumns) * Shape::kWarpRows;
  }
  static GPURT_INLINE int first_column() {
    return warp_index() % (Shape::kColumns / Shape::kWarpColumns) * Shape::kWarpColumns;
  }
  static GPURT_INLINE int row_of(int atom, int i) { return first_row() + atom % kDown * 16 + Unit::row(i); }
  static GPURT_INLINE int column_of(int atom, int i) { return first_column() + atom / kDown * 16 + Unit::column(i); }

  GPURT_INLINE void multiply_stage(Stage& stage) {
    // Plain steps are long, and a scaled product has no registers to spare for the next step's operands.
    constexpr int kUnrolled = kScaled ? 1 : Unit::kDepth < 8 ? 2 : Shape::kDepth / Unit::kDepth;
#pragma unroll kUnrolled
    for (int k = 0; k < Shape::kDepth; k += Unit::kDepth) {
      typename Unit::A a[kDown];
#pragma unroll
      for (int i = 0; i < kDown; ++i) a[i] = Unit::load_a(stage.a, first_row() + i * 16, k);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        typename Unit::B b = Unit::load_b(stage.b, first_column() + j * 16, k);
#pragma unroll
        for (int i = 0; i < kDown; ++i) Unit::multiply(sums_[i][j], a[i], b);
      }
    }
  }

  GPURT_INLINE void promote(const float* scales) {
#pragma unroll
    for (int atom = 0; atom < kDown * kAcross; ++atom) {
#pragma unroll
      for (int i = 0; i < Unit::kSums; ++i) {
        float& sum = sums_[atom % kDown][atom / kDown][i];
        totals_[atom % kDown][atom / kDown][i] +=
            sum * scales[row_of(atom, i)] * scales[Shape::kRows + column_of(atom, i)];
        sum = 0;
      }
    }
  }

  Shared& shared_;
  float sums_[kDown][kAcross][Unit::kSums] = {}, totals_[kDown][kAcross][Unit::kSums] = {};
};

}  // namespace gpurt
