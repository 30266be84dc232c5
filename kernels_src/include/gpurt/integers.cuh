// Integers that a user supplies, such as sizes or indices, in a type known only at run time.
#pragma once

#include "gpurt/basics.cuh"

namespace gpurt {

enum class IntegerType : int { int32, int64, uint64 };

GPURT_INLINE i64 read_integer(const void* data, IntegerType type, i64 index) {
  if (type == IntegerType::int32) return static_cast<const int*>(data)[index];
  i64 value = static_cast<const i64*>(data)[index];
  return type == IntegerType::uint64 ? smaller(u64(value), ~u64(0) >> 1) : value;
}

}  // namespace gpurt
