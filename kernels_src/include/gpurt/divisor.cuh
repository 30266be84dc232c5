// Fast division by a run-time constant, as a multiplication and a shift. gpurt/families/structs.py packs it.
#pragma once

#include "gpurt/basics.cuh"

namespace gpurt {

struct Divisor {
  u32 value, multiplier, shift;

  // Replaces `number`, which must be below 2^31, with the quotient, and returns the remainder.
  GPURT_INLINE u32 divide(u32& number) const {
    u32 quotient = u64(number) * multiplier >> shift, remainder = number - quotient * value;
    number = quotient;
    return remainder;
  }
};

}  // namespace gpurt
