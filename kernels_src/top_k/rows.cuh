// The rows that are searched, and those of the result. Within each, the elements are adjacent.
#pragma once

#include "top_k/order.cuh"

namespace gpurt {

template <class T>
struct Rows {
  const T* data;
  i64 stride;
  u32 length;
  u32 is_aligned;  // every run that starts within a row can be read as a vector

  GPURT_INLINE const T* operator[](u32 row) const { return data + row * stride; }

  // Reads the runs that begin at `starts`, all in flight at once. Past the row's end, its last elements repeat.
  template <int kRun, int kCount>
  GPURT_INLINE void read(u32 row, const u32 (&starts)[kCount], Vector<T, kRun> (&runs)[kCount]) const {
    const T* from = (*this)[row];
    if (is_aligned) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        runs[i] = *reinterpret_cast<const Vector<T, kRun>*>(from + smaller(starts[i], (length - 1) & ~u32(kRun - 1)));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount * kRun; ++i) {
        runs[i / kRun].items[i % kRun] = from[smaller(starts[i / kRun] + i % kRun, length - 1)];
      }
    }
  }
};

struct Result {
  Bits* values;
  i64* indices;
  i64 values_stride, indices_stride;

  GPURT_INLINE void write(u32 row, u32 rank, Bits value, u32 index) const {
    values[row * values_stride + rank] = value;
    indices[row * indices_stride + rank] = index;
  }
};

}  // namespace gpurt
