// Widens MXFP4's codes to pairs of bfloat16 on Hopper, from a checkpoint's byte order or from that of reorder.cu.
//
// A code's sign and its other three bits are put on a bfloat16's sign and on the bits round its exponent's end. That
// gives 2^-126 times its value, with 0.5 as a subnormal. A product then corrects the bias and applies the scale.
#pragma once

#include "gpurt/hopper/wgmma.cuh"

namespace gpurt::mxfp4 {

constexpr int kBlock = 32;
constexpr u32 kTwoToThe126 = 0x7e80;

GPURT_INLINE u32 byte_selector(int quarter) { return 0x4400 + 0x1111 * quarter; }

// Returns a block's pairs `quarter`, 4 + `quarter` and so on, times 2^-126. `selector` is byte_selector(quarter).
template <bool kPrepacked>
GPURT_INLINE Chunk<u32> spread_codes(const Chunk<u32>& block, int quarter, u32 selector) {
  if (kPrepacked) {
    constexpr u32 kFields = 0x81c081c0;
    u32 word = block.items[quarter];
    return {word & kFields, __funnelshift_r(word, word, 3) & kFields, __funnelshift_r(word, word, 6) & kFields,
            (word & 0x001b001b) * 0x4108 & kFields};
  }
  // A pair is one byte of a word. Each half gets its code as the high nibble of both its bytes, and the upper copy
  // supplies the sign. For a subnormal float16, times 4 is a shift that leaves the sign alone.
  Chunk<u32> words = block;
  for (u32& word : words.items) {
    word = hopper::multiply_pair<f16>(__byte_perm(word << 4, word, selector) & 0x80708070, 0x4400);
  }
  return words;
}

}  // namespace gpurt::mxfp4
