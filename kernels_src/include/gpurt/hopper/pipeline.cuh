// The multi-stage pipeline in shared memory between the producers, which load, and the consumers, which multiply. A
// stage usually holds 128 bytes of k.
#pragma once

#include "gpurt/hopper/wgmma.cuh"

namespace gpurt::hopper {

template <class T>
constexpr int kStageDepth = kSwizzleBytes / sizeof(T);

// Each warpgroup has its own 64 rows of A, and all share B. B's width is chosen tile by tile, so
// the ragged axis of a problem (tokens, pixels) belongs there.
template <int kWidth_, int kBoxes = kConsumers, int kBoxBytes = kSwizzleBytes>
struct Operands {
  static constexpr int kWidth = kWidth_;

  Box<kWgmmaM, kBoxBytes> a[kBoxes];
  Box<kWidth> b;
};

// A position in a circular buffer of mbarriers: the stage's index, and the parity of the phase to wait for.
template <int kSlots>
struct PipelineState {
  int slot = 0;
  u32 parity = 0;

  GPURT_INLINE void advance() {
    if (++slot == kSlots) slot = 0, parity ^= 1;
  }
};

// A stage is full when its TMA loads have completed and kHelpers other threads have arrived.
template <class Stage_, int kStages_, int kCluster_, int kHelpers = 0>
struct Pipeline {
  using Stage = Stage_;
  static constexpr int kStages = kStages_, kCluster = kCluster_;

  Stage stages[kStages];
  Barrier full[kStages], empty[kStages];

  // A multicast writes into every block, so a stage is empty only when the whole cluster has read it.
  GPURT_INLINE void init() {
    for (int i = 0; i < kStages; ++i) full[i].init(1 + kHelpers), empty[i].init(kConsumers * 4 * kCluster);
  }

  struct Producer {
    Pipeline& pipeline;
    PipelineState<kStages> state;

    // Waits for a free stage and calls write(stage, full), which must arrive on that barrier.
    template <class Write>
    GPURT_INLINE void fill(Write write) {
      pipeline.empty[state.slot].wait(state.parity ^ 1);
      write(pipeline.stages[state.slot], pipeline.full[state.slot]);
      state.advance();
    }
  };

  // All the threads of a consumer warpgroup use this together.
  struct Consumer {
    using Stage = Stage_;
    static constexpr bool kHasHelpers = kHelpers > 0;

    Pipeline& pipeline;
    int warpgroup;
    PipelineState<kStages> state;

    GPURT_INLINE Stage& stage() { return pipeline.stages[state.slot]; }

    GPURT_INLINE bool is_ready() { return __all_sync(~0u, pipeline.full[state.slot].test_wait(state.parity)); }
    GPURT_INLINE void wait() { pipeline.full[state.slot].wait(state.parity); }

    // Moves to the next stage. Returns the slot of the current one, to be passed to release().
    GPURT_INLINE int advance() {
      int slot = state.slot;
      state.advance();
      return slot;
    }

    GPURT_INLINE void release(int slot) {
      if constexpr (kCluster == 1) {
        if (lane_index() == 0) pipeline.empty[slot].arrive();
      } else {
        if (lane_index() < kCluster) pipeline.empty[slot].arrive_remote(lane_index());
      }
    }
  };
};

}  // namespace gpurt::hopper
