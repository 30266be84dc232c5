// The Hopper family's main loop: a producer fills a ring of stages, and warpgroups multiply them.
//
// Each warpgroup has its own 64 rows of A, and all share B. B's width is chosen tile by tile, so
// the ragged axis of a problem (tokens, pixels) belongs there. An op supplies the loads.
#pragma once

#include "gpurt/hopper/wgmma.cuh"

namespace gpurt::hopper {

constexpr int kStageDepth = kSwizzleBytes / 2;  // elements of k in a stage

// A position in a ring of barriers.
template <int kSlots>
struct Turn {
  int slot = 0;
  u32 parity = 0;

  GPURT_INLINE void advance() {
    if (++slot == kSlots) slot = 0, parity ^= 1;
  }
};

template <int kWarpgroups, int kWidth, int kStages, int kCluster>
struct Ring {
  struct Stage {
    Box<kWgmmaM> a[kWarpgroups];
    Box<kWidth> b;
  };
  using Stages = Stage[kStages];

  struct Barriers {
    Barrier full[kStages], empty[kStages];

    // Broadcasts write into every block, so a stage is empty when the whole cluster has read it.
    GPURT_INLINE void init() {
      for (int i = 0; i < kStages; ++i) full[i].init(1), empty[i].init(kWarpgroups * 4 * kCluster);
    }
  };

  // Used by one thread.
  struct Producer {
    Stages& stages;
    Barriers& barriers;
    Turn<kStages> turn;

    // Waits for a free stage and calls load(stage, barrier), which must bring in `bytes`.
    template <class Load>
    GPURT_INLINE void fill(int bytes, Load load) {
      barriers.empty[turn.slot].wait(turn.parity ^ 1);
      barriers.full[turn.slot].arrive_expecting(bytes);
      load(stages[turn.slot], barriers.full[turn.slot]);
      turn.advance();
    }
  };

  // Used by a whole warpgroup.
  template <class T, Major kMajorA>
  struct Consumer {
    Stages& stages;
    Barriers& barriers;
    int warpgroup;
    Turn<kStages> turn;

    // Sets `sums` to the product of the next `steps` stages, over the first `width` columns of B.
    GPURT_INLINE void multiply(Sums& sums, int steps, int width) {
      int last_slot = multiply_between<kWidthStep, kWidth>(sums, steps, width);
      wait_for_wgmmas<0>();
      release(last_slot);
      pin(sums);
    }

    // Bisects to the narrowest wgmma that covers `width`.
    template <int kLow, int kHigh>
    GPURT_INLINE int multiply_between(Sums& sums, int steps, int width) {
      constexpr int kMiddle = (kLow + kHigh) / 2 / kWidthStep * kWidthStep;
      if constexpr (kLow == kHigh) {
        return multiply_at_width<kLow>(sums, steps);
      } else if (width <= kMiddle) {
        return multiply_between<kLow, kMiddle>(sums, steps, width);
      } else {
        return multiply_between<kMiddle + kWidthStep, kHigh>(sums, steps, width);
      }
    }

    // One stage's wgmmas stay in flight while the next are issued, so the tensor cores never drain.
    template <int kUsed>
    GPURT_INLINE int multiply_at_width(Sums& sums, int steps) {
      int previous = 0, step = 0;
#pragma unroll 1
      do {
        Descriptor<kMajorA> a(&stages[turn.slot].a[warpgroup]);
        Descriptor<Major::k> b(&stages[turn.slot].b);
        barriers.full[turn.slot].wait(turn.parity);
        begin_wgmmas();
#pragma unroll
        for (int i = 0; i < kStageDepth / kWgmmaK; ++i) wgmma<T, kUsed>(sums, a, b, i, step > 0 || i > 0);
        commit_wgmmas();
        wait_for_wgmmas<1>();
        if (step > 0) release(previous);
        previous = turn.slot;
        turn.advance();
      } while (++step < steps);
      return previous;
    }

    GPURT_INLINE void release(int slot) {
      if constexpr (kCluster == 1) {
        if (lane_index() == 0) barriers.empty[slot].arrive();
      } else {
        if (lane_index() < kCluster) barriers.empty[slot].arrive_in_block(lane_index());
      }
    }
  };
};

}  // namespace gpurt::hopper
