// Keeps memory busy with a block's next step while its threads wait for each other in this one.
//
// A thread copies its own accesses into its own slots of shared memory, so no barrier is needed.
#pragma once

#include "norm/tensors.cuh"

namespace gpurt {

constexpr bool kReadsAhead = GPURT_READS_AHEAD;

// Reads the `kIndex`-th of a kernel's `kArrays` inputs. Each step must read them all, in the order of their making.
template <class T, int kIndex = 0, int kArrays = 1>
class StepReader {
 public:
  GPURT_INLINE StepReader(const Tensor<const T>& tensor, const Thread& thread) : reader_(tensor, thread) {
    if constexpr (kReadsAhead) start({thread, thread.split * kDepth});
  }

  GPURT_INLINE Fragment<T> read(const Step& step) const {
    if constexpr (kReadsAhead) {
      Fragment<T> found;
      wait_for_copies<kArrays - 1>();
      for_each_access(step, [&](int i, int held) { found.accesses[i][held] = slot(i, held); });
      start({step.thread, step.first_slot + step.thread.tiling.splits * kDepth});
      return found;
    } else {
      return reader_.read(step);
    }
  }

  GPURT_INLINE void prefetch_after(const Step& step) const {
    if (!kReadsAhead) reader_.prefetch_after(step);
  }

 private:
  GPURT_INLINE static Access<T>& slot(int i, int held) {
    static_assert(sizeof(Access<T>) == kChunkBytes);
    return shared_memory<Access<T>[kArrays][kDepth][kHeld][kMostThreads]>()[kIndex][i][held][threadIdx.x];
  }

  GPURT_INLINE void start(const Step& step) const {
    auto at = reader_.addresses(step);
    for_each_access(step, [&](int i, int held) { copy_async(&slot(i, held), at.of[i][held], true); });
    commit_copies();
  }

  Reader<T> reader_;
};

}  // namespace gpurt
