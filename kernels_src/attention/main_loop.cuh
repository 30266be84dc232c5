// The main loop of the three flash kernels. A block keeps kBlockRows rows of one side (queries or keys) resident in
// shared memory, and streams the other side's rows past them, kStep at a time. Each side has two operands: q and dout,
// or k and v. gpurt/ops/attention/tiles.py sets the sizes.
//
// A block computes at most kOut features of a result. A head that is too wide for shared memory is also sliced: kOut of
// its features are loaded at a time, when they are needed.
#pragma once

#include "attention/scheduler.cuh"
#include "attention/scores.cuh"

constexpr int kHead = GPURT_HEAD, kValue = GPURT_VALUE;  // rounded up to whole atoms
constexpr int kStages = GPURT_STAGES;
constexpr bool kSliced = GPURT_SLICED, kDrops = GPURT_DROPS;

GPURT_CONSTEXPR int loaded_features(int features) { return kSliced ? kOut : features; }

template <bool kQueriesResident, bool kBackward>
class MainLoop {
  struct Stage {
    Rows<kStep, loaded_features(kHead)> q_or_k;
    Rows<kStep, loaded_features(kValue)> v_or_dout;
    union {
      RowStats row_stats[kQueriesResident ? 1 : kStep];
      bool has_page[kPaged ? kStep : 1];
    };
  };

 public:
  struct Shared {
    Rows<kBlockRows, loaded_features(kHead)> q_or_k;
    Select<kBackward, Rows<kBlockRows, loaded_features(kValue)>, Chunk<u32>> v_or_dout;
    Stage stages[kStages];
    ScoreStaging staging;
  };
  static_assert(sizeof(Shared) <= GPURT_SHARED_BYTES);

  // `row_stats` are this sequence's. They are staged in shared memory when the queries are the streamed side.
  GPURT_INLINE MainLoop(const Operands& in, const Sequence& sequence, int block_row,
                        const RowStats* row_stats = nullptr)
      : resident_{{kQueriesResident ? in.q : in.k, sequence, in.head},
                  {kQueriesResident ? in.dout : in.v, sequence, in.value}},
        streamed_{{kQueriesResident ? in.k : in.q, sequence, in.head},
                  {kQueriesResident ? in.v : in.dout, sequence, in.value}},
        block_row_(block_row), row_stats_(row_stats) {}

  // Calls visit(the step's first row).
  template <class Visit>
  GPURT_INLINE void run(Range range, Visit visit) {
    constexpr int kAhead = kStages - 1;
    __syncthreads();  // the block's previous main loop has finished with shared memory
    if constexpr (!kSliced) {
      shared().q_or_k.start_load(resident_[0], block_row_);
      if constexpr (kBackward) shared().v_or_dout.start_load(resident_[1], block_row_);
    }
    int writing = 0;
#pragma unroll
    for (; writing < kAhead; ++writing) start_stage(writing, range.begin + writing * kStep, range.end);
    reading_ = 0;
#pragma unroll 1
    for (row_ = range.begin; row_ < range.end; row_ += kStep) {
      if constexpr (kAhead > 0) wait_for_copies<kAhead - 1>();
      __syncthreads();  // this step's stage has landed, and the previous one is free
      start_stage(writing, row_ + kAhead * kStep, range.end);
      if constexpr (kAhead == 0) finish_copies();
      visit(row_);
      writing = reading_;
      reading_ = reading_ == kAhead ? 0 : reading_ + 1;
    }
    wait_for_copies<0>();
  }

  GPURT_INLINE const RowStats& row_stats(int column) { return stage().row_stats[column]; }
  GPURT_INLINE bool has_page(int column) { return !kPaged || stage().has_page[column]; }

  // Each multiplies the resident rows by the step's rows: q with k, or dout with v.
  GPURT_INLINE Scores multiply_q_k() { return multiply_operand<kHead>(shared().q_or_k, stage().q_or_k, 0); }
  template <class AnyShared = Shared>
  GPURT_INLINE Scores multiply_dout_v() {
    return multiply_operand<kValue>(static_cast<AnyShared&>(shared()).v_or_dout, stage().v_or_dout, 1);
  }

  // Each adds the step's rows of one streamed operand, times `weights`, to `acc`, from `feature` on.
  template <int kColumns>
  GPURT_INLINE void accumulate_q_or_k(Accumulator<kColumns>& acc, Scores& weights, int feature) {
    accumulate_operand<kHead>(acc, weights, stage().q_or_k, 0, feature);
  }
  template <int kColumns>
  GPURT_INLINE void accumulate_v_or_dout(Accumulator<kColumns>& acc, Scores& weights, int feature) {
    accumulate_operand<kValue>(acc, weights, stage().v_or_dout, 1, feature);
  }

 private:
  static GPURT_INLINE Shared& shared() { return shared_memory<Shared>(); }
  GPURT_INLINE Stage& stage() { return shared().stages[reading_]; }

  static GPURT_INLINE void finish_copies() { commit_copies(), wait_for_copies<0>(), __syncthreads(); }

  GPURT_INLINE void start_stage(int index, int row, int end) {
    Stage& next = shared().stages[index];
    if (row < end) {
      if constexpr (!kSliced) next.q_or_k.start_load(streamed_[0], row), next.v_or_dout.start_load(streamed_[1], row);
      for (int i = threadIdx.x; !kQueriesResident && i < kStep; i += kThreads) {
        start_copy(&next.row_stats[i], row_stats_ + row + i, row + i < streamed_[0].end());
      }
      for (int i = threadIdx.x; kPaged && i < kStep; i += kThreads) next.has_page[i] = streamed_[0].row(row + i).exists;
    }
    commit_copies();
  }

  template <int kFeatures, class Resident, class Streamed>
  GPURT_INLINE Scores multiply_operand(Resident& resident, Streamed& streamed, int operand) {
    Scores scores;
#pragma unroll 1
    for (int feature = 0; feature < kFeatures; feature += loaded_features(kFeatures)) {
      if constexpr (kSliced) {
        __syncthreads();
        resident.start_load(resident_[operand], block_row_, feature);
        streamed.start_load(streamed_[operand], row_, feature);
        finish_copies();
      }
      multiply_transposed(scores, resident, streamed);
    }
    return scores;
  }

  template <int kFeatures, int kColumns, class Streamed>
  GPURT_INLINE void accumulate_operand(Accumulator<kColumns>& acc, Scores& weights, Streamed& streamed, int operand,
                                       int feature) {
    if (feature >= kFeatures) return;
    if constexpr (kSliced) __syncthreads(), streamed.start_load(streamed_[operand], row_, feature), finish_copies();
    accumulate_weighted(acc, weights, streamed, kSliced || kFeatures <= kOut ? 0 : feature, shared().staging);
  }

  Source<kQueriesResident> resident_[2];
  Source<!kQueriesResident> streamed_[2];
  int block_row_, row_, reading_;
  const RowStats* row_stats_;
};

#define GPURT_FLASH extern "C" __global__ void __launch_bounds__(kThreads, 1)
