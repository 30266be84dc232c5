// The portable family's main loop. A block computes one tile of a product, through a multi-stage pipeline. An op
// supplies a loader for each operand, and an epilogue function for each accumulator value.
#pragma once

#include "gpurt/tile/atom.cuh"
#include "gpurt/tile/loaders.cuh"

namespace gpurt {

// gpurt/families/portable.py chooses these.
template <int kRows_, int kColumns_, int kDepth_, int kStages_, int kWarpRows_, int kWarpColumns_>
struct Tiling {
  static constexpr int kRows = kRows_, kColumns = kColumns_, kDepth = kDepth_, kStages = kStages_;
  static constexpr int kWarpRows = kWarpRows_, kWarpColumns = kWarpColumns_;  // one warp's part
  static constexpr int kThreads = kRows / kWarpRows * (kColumns / kWarpColumns) * kWarpSize;
};

// If kScaled, the accumulator is multiplied by its scales and added to a total after every 128 elements of k.
template <class T, class Out, class Shape, Major kMajorA, Major kMajorB, bool kReduced, bool kScaled = false>
class BlockProduct {
  using Mma = Atom<T, kReduced>;
  static constexpr int kAtomsM = Shape::kWarpRows / 16, kAtomsN = Shape::kWarpColumns / 16;
  static constexpr int kAhead = Shape::kStages - 1, kSlices = Shape::kDepth / Mma::kDepth;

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

  // Accumulates `steps` stages. Only `rows` rows are needed. A loader has start_step(tile, step) and finish(tile). It
  // sets kAllowsPrefetch if finish() does nothing, and it leaves registers for a second set of fragments.
  template <class LoaderA, class LoaderB, class LoaderOfScales = int>
  GPURT_INLINE void multiply(int steps, int rows, LoaderA a, LoaderB b, LoaderOfScales scales = 0) {
    if constexpr (Mma::kPrefetches && LoaderA::kAllowsPrefetch && LoaderB::kAllowsPrefetch && !kScaled) {
      multiply_prefetching(steps, a, b);
    } else {
      multiply_by_stages(steps, rows, a, b, scales);
    }
    __syncthreads();
  }

  // Writes finish(sum, row, column) to `rows` x `columns` of `out`. It goes through shared memory
  // so that each thread stores whole chunks.
  template <class Finish>
  GPURT_INLINE void store(Matrix<Out> out, int rows, int columns, Finish finish) {
#pragma unroll
    for (int atom = 0; atom < kAtomsM * kAtomsN; ++atom) {
#pragma unroll
      for (int i = 0; i < Mma::kAccs; i += 2) {
        int row = row_of(atom, i), column = column_of(atom, i);
        const float* pair = (kScaled ? totals_ : acc_)[atom % kAtomsM][atom / kAtomsM] + i;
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
  static GPURT_INLINE int row_of(int atom, int i) { return first_row() + atom % kAtomsM * 16 + Mma::row(i); }
  static GPURT_INLINE int column_of(int atom, int i) { return first_column() + atom / kAtomsM * 16 + Mma::column(i); }

  // A warp's operands for one atom's depth of k.
  struct Fragments {
    typename Mma::A a[kAtomsM];
    typename Mma::B b[kAtomsN];

    GPURT_INLINE void load(Stage& stage, int k) {
#pragma unroll
      for (int i = 0; i < kAtomsM; ++i) a[i] = Mma::load_a(stage.a, first_row() + i * 16, k);
#pragma unroll
      for (int j = 0; j < kAtomsN; ++j) b[j] = Mma::load_b(stage.b, first_column() + j * 16, k);
    }
  };

  // Each slice's fragments are read while the slice before is multiplied, even across the barrier between two stages.
  // A warp with no rows multiplies too, since a branch round each slice would cost a tenth of the speed.
  template <class LoaderA, class LoaderB>
  GPURT_INLINE void multiply_prefetching(int steps, LoaderA& a, LoaderB& b) {
    static_assert(kSlices % 2 == 0, "a stage must end on the set of fragments that it began with");
    auto load = [&](int step, Stage& stage) {
      if (step < steps) a.start_step(stage.a, step), b.start_step(stage.b, step);
    };
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) load(step, shared_.stages[step]), commit_copies();
    wait_for_copies<kAhead - 1>();
    __syncthreads();
    Fragments fragments[2];
    fragments[0].load(shared_.stages[0], 0);
    int reading = 0, writing = kAhead;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice == kSlices - 1) {
          commit_copies();
          wait_for_copies<kAhead - 1>();
          __syncthreads();  // the next stage has landed, and this one is free
          writing = reading;
          reading = reading == kAhead ? 0 : reading + 1;
        }
        fragments[(slice + 1) % 2].load(shared_.stages[reading], (slice + 1) % kSlices * Mma::kDepth);
#pragma unroll
        for (int atom = 0; atom < kAtomsM * kAtomsN; ++atom) {
          int i = atom % kAtomsM, j = atom / kAtomsM;
          Mma::multiply(acc_[i][j], fragments[slice % 2].a[i], fragments[slice % 2].b[j]);
        }
        if (slice == 0) load(step + kAhead, shared_.stages[writing]);
      }
    }
  }

  template <class LoaderA, class LoaderB, class LoaderOfScales>
  GPURT_INLINE void multiply_by_stages(int steps, int rows, LoaderA& a, LoaderB& b, LoaderOfScales& scales) {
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
  }

  GPURT_INLINE void multiply_stage(Stage& stage) {
    // Limit the unrolling: a PlainAtom's step is long, and a scaled product has no registers to spare for the next
    // step's operands.
    constexpr int kUnrolled = kScaled ? 1 : Mma::kDepth < 8 ? 2 : Shape::kDepth / Mma::kDepth;
#pragma unroll kUnrolled
    for (int k = 0; k < Shape::kDepth; k += Mma::kDepth) {
      typename Mma::A a[kAtomsM];
#pragma unroll
      for (int i = 0; i < kAtomsM; ++i) a[i] = Mma::load_a(stage.a, first_row() + i * 16, k);
#pragma unroll
      for (int j = 0; j < kAtomsN; ++j) {
        typename Mma::B b = Mma::load_b(stage.b, first_column() + j * 16, k);
#pragma unroll
        for (int i = 0; i < kAtomsM; ++i) Mma::multiply(acc_[i][j], a[i], b);
      }
    }
  }

  GPURT_INLINE void promote(const float* scales) {
#pragma unroll
    for (int atom = 0; atom < kAtomsM * kAtomsN; ++atom) {
#pragma unroll
      for (int i = 0; i < Mma::kAccs; ++i) {
        float& sum = acc_[atom % kAtomsM][atom / kAtomsM][i];
        totals_[atom % kAtomsM][atom / kAtomsM][i] +=
            sum * scales[row_of(atom, i)] * scales[Shape::kRows + column_of(atom, i)];
        sum = 0;
      }
    }
  }

  Shared& shared_;
  float acc_[kAtomsM][kAtomsN][Mma::kAccs] = {}, totals_[kAtomsM][kAtomsN][Mma::kAccs] = {};
};

}  // namespace gpurt
