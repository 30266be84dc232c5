// The operand of a product on Hopper that has a row for each token, where the product needs one for each slot. TMA
// cannot gather, so the helper warps copy those rows. Eight threads copy a row of a box.
#pragma once

#include "gpurt/hopper/roles.cuh"

namespace gpurt::hopper {

constexpr int kRowStep = kHelperThreads / 8;

GPURT_INLINE int copied_row(int i) { return helper_thread() / 8 + i * kRowStep; }
GPURT_INLINE int copied_chunk() { return threadIdx.x % 8; }

struct Tokens {
  const Chunk<u32>* x;
  const int* of_slot;
  u64 row_chunks;  // from one row of x to the next
};

// Where a thread's chunks go in a box. The swizzle repeats after every two row steps.
class CopiedPlaces {
 public:
  GPURT_INLINE CopiedPlaces() {
    for (int i = 0; i < 2; ++i) offsets_[i] = opaque(Box<8>::offset(copied_row(i), copied_chunk()));
  }

  GPURT_INLINE u32 at(u32 box, int i) const { return box + offsets_[i % 2] + i / 2 * 2 * kRowStep * kSwizzleBytes; }

 private:
  u32 offsets_[2];
};

constexpr u32 kNoRow = ~0u;

// Starts to copy the chunk that lies `start` chunks after `base`. It writes zeros if that is kNoRow, or if the chunk is
// not `in_row`. Repeating some other row would be slow, since every block would then read one line of L2 at once.
GPURT_INLINE void gather_chunk(u32 to, u64 base, u32 start, bool in_row) {
  asm volatile("{ .reg .b64 from; .reg .pred absent; mad.wide.u32 from, %2, 16, %1; setp.ge.u32 absent, %2, %3;\n"
               "cp.async.cg.shared.global.L2::256B [%0], [from], 16, absent; }"
               :: "r"(to), "l"(base), "r"(start), "r"(in_row ? kNoRow : 0) : "memory");
}

}  // namespace gpurt::hopper
