// The tensor memory accelerator: one thread moves a whole box between global and shared memory.
// Loads fill what lies outside the tensor with zeros, and stores leave it out.
#pragma once

#include "gpurt/hopper/sync.cuh"

namespace gpurt::hopper {

// Encoded on the host, and passed as a __grid_constant__ parameter.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// A box's first element, innermost axis first.
struct Corner {
  int x, y, z;
};

constexpr int kSwizzleBytes = 128;  // the width of every box

// A box in shared memory. Chunk c of row r lies at position c ^ (r % 8).
template <int kRows>
struct alignas(8 * kSwizzleBytes) Box {
  u8 rows[kRows][kSwizzleBytes];

  static GPURT_INLINE u32 offset(u32 row, u32 index) { return row * kSwizzleBytes + (index ^ row % 8) * kChunkBytes; }
  GPURT_INLINE void* chunk(u32 row, u32 index) { return rows[0] + offset(row, index); }
};

GPURT_INLINE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }

GPURT_INLINE void load_box(void* to, const TensorMap& map, Corner at, Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
               :: "r"(shared_address(to)), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&landed))
               : "memory");
}

// The same from a map with five axes.
GPURT_INLINE void load_box_5d(void* to, const TensorMap& map, const int (&at)[5], Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
               :: "r"(shared_address(to)), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
                  "r"(shared_address(&landed)) : "memory");
}

// From an im2col map: the pixel that lies `shift` into each of a run of a filter's windows, the first of them `at`.
GPURT_INLINE void load_run(void* to, const TensorMap& map, const int (&at)[5], Corner shift, Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], {%8, %9, %10};"
               :: "r"(shared_address(to)), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
                  "r"(shared_address(&landed)), "h"(u16(shift.x)), "h"(u16(shift.y)), "h"(u16(shift.z)) : "memory");
}

// One read from L2 fills `to`, and signals `landed`, in every block of the cluster.
template <int kCluster>
GPURT_INLINE void broadcast_box(void* to, const TensorMap& map, Corner at, Barrier& landed) {
  if constexpr (kCluster == 1) {
    load_box(to, map, at, landed);
  } else {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 :: "r"(shared_address(to)), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&landed)),
                    "h"(u16((1 << kCluster) - 1))
                 : "memory");
  }
}

// Lets TMA and wgmma see what threads have written to shared memory.
GPURT_INLINE void fence_for_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

GPURT_INLINE void store_box(const TensorMap& map, Corner at, const void* from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
               :: "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(from)) : "memory");
}

GPURT_INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's latest commits have finished with their shared memory.
template <int kStillReading>
GPURT_INLINE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(kStillReading) : "memory"); }

}  // namespace gpurt::hopper
