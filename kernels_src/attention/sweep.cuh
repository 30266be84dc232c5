// What the three flash kernels share. A block keeps kOwn rows of one side (queries or keys), and sweeps through the
// other's kStep at a time. Each side has two operands: q and dout, or k and v.
// gpurt/ops/attention/tiles.py sets the sizes.
//
// A block makes at most kOut features of a result. A head that is too wide for shared memory is also sliced: kOut of
// its features are loaded at a time, when they are needed.
#pragma once

#include "attention/rows.cuh"

constexpr int kHead = GPURT_HEAD, kValue = GPURT_VALUE;  // rounded up to whole atoms
constexpr int kStages = GPURT_STAGES, kOut = GPURT_OUT_FEATURES;
constexpr bool kSliced = GPURT_SLICED, kDrops = GPURT_DROPS;

GPURT_CONSTEXPR int held(int features) { return kSliced ? kOut : features; }

using Mask = GPURT_MASK;
constexpr bool kHasMask = GPURT_HAS_MASK, kAddsMask = kHasMask && !is_same<Mask, bool>;

// Scores are kept in base 2. But an added mask may hold the lowest float, which would overflow there.
constexpr float kToScore = kAddsMask ? 1 : kLog2E;
GPURT_INLINE float weight_of(float score) { return two_to_the(kAddsMask ? score * kLog2E : score); }

struct Operands {
  Heads<const T> q, k, v, dout;
  Heads<const Mask> mask;
  int head, value;  // the features in those
};

// Turns a product into a score. `checks` may be false where the lengths and the window hide nothing.
GPURT_INLINE float score_of(float product, const Operands& in, const Sequence& sequence, Query query, int key,
                            bool checks) {
  float score = product * (sequence.problem.scale * kToScore);
  if (checks && !sequence.sees(query.position, key)) return -infinity();
  if constexpr (kHasMask) {
    Mask entry = sequence.row_of(in.mask, query)[key * in.mask.strides[3]];
    return kAddsMask ? score + convert<float>(entry) : convert<float>(entry) > 0 ? score : -infinity();
  } else {
    return score;
  }
}

// Calls use(checks) with a constant, so that the steps inside the window run without the checks.
template <class Use>
GPURT_INLINE void with_checks(bool checks, Use use) {
  if (checks || kHasMask) {
    use(true);
  } else {
    use(false);
  }
}

template <bool kOwnsQueries, bool kBackward>
class Sweep {
  struct Stage {
    Rows<kStep, held(kHead)> first;
    Rows<kStep, held(kValue)> second;
    RowFacts facts[kOwnsQueries ? 1 : kStep];
  };

 public:
  struct Shared {
    Rows<kOwn, held(kHead)> first;
    Select<kBackward, Rows<kOwn, held(kValue)>, Chunk<u32>> second;
    Stage stages[kStages];
    Handover handover;
  };
  static_assert(sizeof(Shared) <= GPURT_SHARED_BYTES);

  // `facts` are this sequence's, and are staged if the queries are swept.
  GPURT_INLINE Sweep(const Operands& in, const Sequence& sequence, int own_row, const RowFacts* facts = nullptr)
      : own_{{kOwnsQueries ? in.q : in.k, sequence, in.head}, {kOwnsQueries ? in.dout : in.v, sequence, in.value}},
        others_{{kOwnsQueries ? in.k : in.q, sequence, in.head}, {kOwnsQueries ? in.v : in.dout, sequence, in.value}},
        own_row_(own_row), facts_(facts) {}

  // Calls visit(the step's first row).
  template <class Visit>
  GPURT_INLINE void run(Range range, Visit visit) {
    constexpr int kAhead = kStages - 1;
    __syncthreads();  // the block's last sweep is over
    if constexpr (!kSliced) {
      shared().first.start_load(own_[0], own_row_);
      if constexpr (kBackward) shared().second.start_load(own_[1], own_row_);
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

  GPURT_INLINE const RowFacts& facts(int column) { return stage().facts[column]; }

  // The products of this block's rows with the step's, in the first operands or the second.
  GPURT_INLINE Scores compare_first() { return compared<kHead>(shared().first, stage().first, 0); }
  template <class AnyShared = Shared>
  GPURT_INLINE Scores compare_second() {
    return compared<kValue>(static_cast<AnyShared&>(shared()).second, stage().second, 1);
  }

  // Adds the step's rows of an operand, weighted, from `feature` on.
  template <int kColumns>
  GPURT_INLINE void mix_first(Sums<kColumns>& totals, Scores& weights, int feature) {
    mix_in<kHead>(totals, weights, stage().first, 0, feature);
  }
  template <int kColumns>
  GPURT_INLINE void mix_second(Sums<kColumns>& totals, Scores& weights, int feature) {
    mix_in<kValue>(totals, weights, stage().second, 1, feature);
  }

 private:
  static GPURT_INLINE Shared& shared() { return shared_memory<Shared>(); }
  GPURT_INLINE Stage& stage() { return shared().stages[reading_]; }

  static GPURT_INLINE void finish_copies() { commit_copies(), wait_for_copies<0>(), __syncthreads(); }

  GPURT_INLINE void start_stage(int index, int row, int end) {
    Stage& next = shared().stages[index];
    if (row < end) {
      if constexpr (!kSliced) next.first.start_load(others_[0], row), next.second.start_load(others_[1], row);
      for (int i = threadIdx.x; !kOwnsQueries && i < kStep; i += kThreads) {
        start_copy(&next.facts[i], facts_ + row + i, row + i < others_[0].end());
      }
    }
    commit_copies();
  }

  template <int kFeatures, class Own, class Others>
  GPURT_INLINE Scores compared(Own& own, Others& others, int operand) {
    Scores scores;
#pragma unroll 1
    for (int feature = 0; feature < kFeatures; feature += held(kFeatures)) {
      if constexpr (kSliced) {
        __syncthreads();
        own.start_load(own_[operand], own_row_, feature), others.start_load(others_[operand], row_, feature);
        finish_copies();
      }
      compare(scores, own, others);
    }
    return scores;
  }

  template <int kFeatures, int kColumns, class Others>
  GPURT_INLINE void mix_in(Sums<kColumns>& totals, Scores& weights, Others& others, int operand, int feature) {
    if (feature >= kFeatures) return;
    if constexpr (kSliced) __syncthreads(), others.start_load(others_[operand], row_, feature), finish_copies();
    mix(totals, weights, others, kSliced || kFeatures <= kOut ? 0 : feature, shared().handover);
  }

  Source<kOwnsQueries> own_[2];
  Source<!kOwnsQueries> others_[2];
  int own_row_, row_, reading_;
  const RowFacts* facts_;
};

// One block's work.
struct Job {
  u32 sequence, split;
  int row, feature;
};

// How the jobs are counted, fastest first. A sequence's are adjacent, so that they meet in L2.
struct Grid {
  Divisor splits, tiles;
  u32 jobs;

  // A causal sequence's longest jobs go first, so that short ones fill the end.
  template <int kFeatures, class Visit>
  GPURT_INLINE void for_each_job(bool backwards, Visit visit) const {
    constexpr u32 kParts = ceil_div(kFeatures, kOut);
    for (u32 job = blockIdx.x; job < jobs; job += gridDim.x) {
      u32 sequence = job / kParts, split = splits.divide(sequence), tile = tiles.divide(sequence);
      visit(Job{sequence, split, int(backwards ? tiles.value - 1 - tile : tile) * kOwn, int(job % kParts) * kOut});
    }
  }
};

#define GPURT_FLASH extern "C" __global__ void __launch_bounds__(kThreads, 1)
