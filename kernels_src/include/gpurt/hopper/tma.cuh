// The tensor memory accelerator: one thread moves a whole box between global and shared memory.
// Loads fill what lies outside the tensor with zeros, and stores leave it out.
#pragma once

#include "gpurt/hopper/sync.cuh"

namespace gpurt::hopper {

// Encoded on the host, and passed as a __grid_constant__ parameter.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// The coordinates of a box's first element, innermost axis first.
struct TmaCoord {
  int x, y, z;
};

constexpr int kSwizzleBytes = 128;  // the width of nearly every box

// A box in shared memory, with the 128-byte swizzle: chunk c of row r lies at position c ^ (r % 8). A narrower box
// has the swizzle of its own width, in which the rows that share 128 bytes count as one.
template <int kRows, int kBytes = kSwizzleBytes>
struct alignas(8 * kSwizzleBytes) Box {
  u8 rows[kRows][kBytes];

  static GPURT_INLINE u32 offset(u32 row, u32 index) {
    return row * kBytes + (index ^ row % 8 / (kSwizzleBytes / kBytes)) * kChunkBytes;
  }
  GPURT_INLINE void* chunk(u32 row, u32 index) { return rows[0] + offset(row, index); }
};

GPURT_INLINE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }

GPURT_INLINE void tma_load(void* to, const TensorMap& map, TmaCoord at, Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];"
               :: "r"(shared_address(to)), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&landed))
               : "memory");
}

// These load a box through a tensor map with more axes.
GPURT_INLINE void tma_load_4d(void* to, const TensorMap& map, const int (&at)[4], Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5}], [%6];"
               :: "r"(shared_address(to)), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
                  "r"(shared_address(&landed)) : "memory");
}

GPURT_INLINE void tma_load_5d(void* to, const TensorMap& map, const int (&at)[5], Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
               :: "r"(shared_address(to)), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
                  "r"(shared_address(&landed)) : "memory");
}

// Loads through an im2col map. For consecutive filter windows, of which the first starts at `at`, it gathers the pixel
// at offset `shift` in each.
GPURT_INLINE void tma_load_im2col(void* to, const TensorMap& map, const int (&at)[5], TmaCoord shift, Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], {%8, %9, %10};"
               :: "r"(shared_address(to)), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
                  "r"(shared_address(&landed)), "h"(u16(shift.x)), "h"(u16(shift.y)), "h"(u16(shift.z)) : "memory");
}

// One read from L2 fills `to`, and signals `landed`, in every block of the cluster.
template <int kCluster>
GPURT_INLINE void tma_load_multicast(void* to, const TensorMap& map, TmaCoord at, Barrier& landed) {
  if constexpr (kCluster == 1) {
    tma_load(to, map, at, landed);
  } else {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 :: "r"(shared_address(to)), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&landed)),
                    "h"(u16((1 << kCluster) - 1))
                 : "memory");
  }
}

// Copies four bytes that TMA cannot address. Barrier::arrive_after_copies waits for them.
GPURT_INLINE void copy_word_async(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(to), "l"(from) : "memory");
}

// Lets TMA and wgmma see what threads have written to shared memory.
GPURT_INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

GPURT_INLINE void tma_store(const TensorMap& map, TmaCoord at, const void* from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
               :: "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(from)) : "memory");
}

GPURT_INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's latest commits have finished with their shared memory.
template <int kStillReading>
GPURT_INLINE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(kStillReading) : "memory");
}

}  // namespace gpurt::hopper
