// A ring of stages in shared memory, each 128 bytes of k deep, between those who load and those who multiply.
#pragma once

#include "gpurt/hopper/wgmma.cuh"

namespace gpurt::hopper {

template <class T>
constexpr int kStageDepth = kSwizzleBytes / sizeof(T);

// Each warpgroup has its own 64 rows of A, and all share B. B's width is chosen tile by tile, so
// the ragged axis of a problem (tokens, pixels) belongs there.
template <int kWidth_>
struct Operands {
  static constexpr int kWidth = kWidth_;

  Box<kWgmmaM> a[kConsumers];
  Box<kWidth> b;
};

// A position in a ring of barriers.
template <int kSlots>
struct Turn {
  int slot = 0;
  u32 parity = 0;

  GPURT_INLINE void advance() {
    if (++slot == kSlots) slot = 0, parity ^= 1;
  }
};

// A stage is full when its boxes have landed and kHelpers other threads have arrived.
template <class Stage_, int kStages_, int kCluster_, int kHelpers = 0>
struct Ring {
  using Stage = Stage_;
  static constexpr int kStages = kStages_, kCluster = kCluster_;

  Stage stages[kStages];
  Barrier full[kStages], empty[kStages];

  // Broadcasts write into every block, so a stage is empty when the whole cluster has read it.
  GPURT_INLINE void init() {
    for (int i = 0; i < kStages; ++i) full[i].init(1 + kHelpers), empty[i].init(kConsumers * 4 * kCluster);
  }

  struct Writer {
    Ring& ring;
    Turn<kStages> turn;

    // Waits for a free stage and calls write(stage, full), which must arrive on that barrier.
    template <class Write>
    GPURT_INLINE void fill(Write write) {
      ring.empty[turn.slot].wait(turn.parity ^ 1);
      write(ring.stages[turn.slot], ring.full[turn.slot]);
      turn.advance();
    }
  };

  // Used by a whole warpgroup.
  struct Reader {
    using Stage = Stage_;
    static constexpr bool kHelped = kHelpers > 0;

    Ring& ring;
    int warpgroup;
    Turn<kStages> turn;

    GPURT_INLINE Stage& stage() { return ring.stages[turn.slot]; }

    GPURT_INLINE bool is_ready() { return __all_sync(~0u, ring.full[turn.slot].has_ended(turn.parity)); }
    GPURT_INLINE void wait() { ring.full[turn.slot].wait(turn.parity); }

    // Moves past stage(), and returns what releases it.
    GPURT_INLINE int take() {
      int slot = turn.slot;
      turn.advance();
      return slot;
    }

    GPURT_INLINE void release(int slot) {
      if constexpr (kCluster == 1) {
        if (lane_index() == 0) ring.empty[slot].arrive();
      } else {
        if (lane_index() < kCluster) ring.empty[slot].arrive_in_block(lane_index());
      }
    }
  };
};

}  // namespace gpurt::hopper
