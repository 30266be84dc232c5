// Emulates asynchronous copies on the host. Each copy completes as late as is allowed, and its target holds NaNs until
// then, so that a missing wait or barrier gives a wrong result.
#pragma once

#include "gpurt/basics.cuh"

namespace gpurt {

constexpr bool kHasAsyncCopies = true;

struct PendingCopies {
  static constexpr u32 kCapacity = 256;
  struct {
    void* to;
    const void* from;
    u32 group;
  } copies[kCapacity];
  u32 started, landed, committed;
};
inline PendingCopies pending_copies[gpurt_cpu::kMaxThreads];

inline void copy_async(void* to, const void* from, bool present) {
  PendingCopies& mine = pending_copies[gpurt_cpu::thread_rank()];
  if (mine.started - mine.landed == mine.kCapacity) gpurt_cpu::fail("too many copies are in flight");
  if ((u64(to) | (present ? u64(from) : 0)) % kChunkBytes) gpurt_cpu::fail("a copy is misaligned");
  memset(to, 0xff, kChunkBytes);
  mine.copies[mine.started++ % mine.kCapacity] = {to, present ? from : nullptr, mine.committed};
}

inline void commit_copies() { ++pending_copies[gpurt_cpu::thread_rank()].committed; }

template <int kStillPending>
void wait_for_copies() {
  PendingCopies& mine = pending_copies[gpurt_cpu::thread_rank()];
  for (; mine.landed != mine.started; ++mine.landed) {
    auto& copy = mine.copies[mine.landed % mine.kCapacity];
    if (mine.committed - copy.group <= kStillPending) return;
    memset(copy.to, 0, kChunkBytes);
    if (copy.from) memcpy(copy.to, copy.from, kChunkBytes);
  }
}

}  // namespace gpurt
