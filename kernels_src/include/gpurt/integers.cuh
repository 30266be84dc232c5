// Integers that a user supplies, such as sizes or indices, in a type known only at run time.
#pragma once

#include "gpurt/basics.cuh"

namespace gpurt {

enum class IntegerType : int { int32, int64, uint64 };

// Reads the integer at `index`, clamped to `limit`. A negative one gives `if_negative`. There is no branch, so that
// several calls' loads can overlap.
GPURT_INLINE u32 read_integer(const void* data, IntegerType type, i64 index, u32 if_negative, u32 limit) {
  int wide = type != IntegerType::int32;
  const u32* words = static_cast<const u32*>(data) + index * (1 + wide);
  u32 low = words[0], high = words[wide];
  return type != IntegerType::uint64 && int(high) < 0 ? if_negative : wide && high ? limit : smaller(low, limit);
}

}  // namespace gpurt
