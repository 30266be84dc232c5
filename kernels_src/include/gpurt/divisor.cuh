// Division by a multiplication and a shift. gpurt/ops/divisors.py packs it.
#pragma once

#include "gpurt/basics.cuh"

namespace gpurt {

struct Divisor {
  u32 value, multiplier, shift;

  // Divides `number`, which must be below 2^31, and returns the remainder.
  GPURT_INLINE u32 divide(u32& number) const {
    u32 quotient = u64(number) * multiplier >> shift, remainder = number - quotient * value;
    number = quotient;
    return remainder;
  }
};

}  // namespace gpurt
