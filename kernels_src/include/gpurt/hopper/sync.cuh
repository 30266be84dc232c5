// Synchronisation on Hopper: warpgroups, clusters and mbarriers.
#pragma once

#include "gpurt/prelude.cuh"

namespace gpurt::hopper {

constexpr int kWarpgroupThreads = 128;
constexpr int kConsumers = 2;  // the warpgroups that multiply

// The shuffle tells the compiler that the value is warp-uniform, so that it can use uniform registers.
GPURT_INLINE int warpgroup_index() { return shuffle(int(threadIdx.x / kWarpgroupThreads), 0); }
GPURT_INLINE int warp_in_warpgroup() { return warp_index() % 4; }

// True in one lane of a converged warp, always the same one.
GPURT_INLINE bool elect_one() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

GPURT_INLINE void sync_warpgroup(int index) {  // barrier 0 belongs to __syncthreads
  asm volatile("bar.sync %0, %1;" :: "r"(index + 1), "n"(kWarpgroupThreads) : "memory");
}

GPURT_INLINE void sync_consumers() {
  asm volatile("bar.sync %0, %1;" :: "n"(kConsumers + 1), "n"(kConsumers * kWarpgroupThreads) : "memory");
}

// Makes the two consumer warpgroups take turns, the first one first. Both must take the same number.
template <bool kEnabled>
class Turns {
 public:
  GPURT_INLINE explicit Turns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == 1) pass();
  }

  GPURT_INLINE void wait() const {
    if (kEnabled) asm volatile("bar.sync %0, %1;" :: "r"(kFirstBarrier + warpgroup_), "n"(kThreads) : "memory");
  }
  GPURT_INLINE void pass() const {
    if (kEnabled) asm volatile("bar.arrive %0, %1;" :: "r"(kFirstBarrier + 1 - warpgroup_), "n"(kThreads) : "memory");
  }

 private:
  static constexpr int kFirstBarrier = kConsumers + 2, kThreads = kConsumers * kWarpgroupThreads;

  int warpgroup_;
};

GPURT_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <int kRegisters>
GPURT_INLINE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(kRegisters)); }
template <int kRegisters>
GPURT_INLINE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(kRegisters)); }

// Maps `pointer` to the same place in the shared memory of the cluster's block `rank`.
GPURT_INLINE u32 remote_address(const void* pointer, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Loads from distributed shared memory: reads `pointer` in the cluster's block `rank`.
GPURT_INLINE Chunk<float> load_remote(const Chunk<float>* pointer, int rank) {
  Chunk<float> read;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(read.items[0]), "=f"(read.items[1]), "=f"(read.items[2]), "=f"(read.items[3])
               : "r"(remote_address(pointer, rank)));
  return read;
}

// An mbarrier. A phase completes when all its arrivals have come, and all the bytes that they expect have landed.
class Barrier {
 public:
  GPURT_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  GPURT_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(this)) : "memory");
  }
  GPURT_INLINE void arrive_remote(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(remote_address(this, rank)) : "memory");
  }
  // Arrives once all this thread's copy_async calls so far have landed.
  GPURT_INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(shared_address(this)) : "memory");
  }
  GPURT_INLINE void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(shared_address(this)), "r"(bytes) : "memory");
  }
  GPURT_INLINE void arrive_remote_expect_tx(int rank, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;"
                 :: "r"(remote_address(this, rank)), "r"(bytes) : "memory");
  }
  GPURT_INLINE bool test_wait(u32 parity) {
    u32 ended;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended) : "r"(shared_address(this)), "r"(parity) : "memory");
    return ended;
  }
  // Waits for the phase with this parity to complete. A new barrier counts as having completed phase 1.
  GPURT_INLINE void wait(u32 parity) {
    asm volatile("{ .reg .pred ended;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
                 "@!ended bra again; }"
                 :: "r"(shared_address(this)), "r"(parity) : "memory");
  }

 private:
  u64 state_;
};

// Every thread calls this between Barrier::init and any barrier's first use.
template <int kCluster>
GPURT_INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if constexpr (kCluster > 1) {
    sync_cluster();
  } else {
    __syncthreads();
  }
}

}  // namespace gpurt::hopper
