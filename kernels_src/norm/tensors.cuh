// How a thread reads and writes its part of a tile.
#pragma once

#include "gpurt/vendor/addresses.cuh"
#include "gpurt/vendor/fast_math.cuh"
#include "norm/tiles.cuh"

namespace gpurt {

using X = GPURT_X;

// kRun adjacent elements. Those of 16 bits stay packed in words until they are used.
template <class T>
struct Access {
  static constexpr bool kIsPacked = sizeof(T) == 2 && kRun > 1;
  Vector<Select<kIsPacked, u32, T>, kIsPacked ? kRun / 2 : kRun> stored;

  GPURT_INLINE float operator[](int i) const {
    if constexpr (kIsPacked && is_same<T, bf16>) {
      return bit_cast<float>(i % 2 ? stored.items[i / 2] & 0xffff0000u : stored.items[i / 2] << 16);
    } else if constexpr (kIsPacked) {
      return fast_widen(f16{u16(stored.items[i / 2] >> i % 2 * 16)});
    } else {
      return fast_widen(stored.items[i]);
    }
  }
};

template <class T>
GPURT_INLINE Access<T> load(const T* from) {
  // Neighbouring blocks need the rest of these lines, and DRAM is quicker with one long burst.
  if constexpr (kShortRows && sizeof(Access<T>) == kChunkBytes) return bit_cast<Access<T>>(load_with_neighbours(from));
  return {*reinterpret_cast<const decltype(Access<T>::stored)*>(from)};
}

// Stores value(i), rounded, as the i-th element of an access.
template <class T, class Value>
GPURT_INLINE void store(T* to, Value value) {
  if constexpr (kRun == 1) {
    *to = narrow_pair<T>(value(0), 0).items[0];
  } else {
    Vector<Vector<T, 2>, kRun / 2> pairs;
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) pairs.items[i] = narrow_pair<T>(value(2 * i), value(2 * i + 1));
    using Words = Vector<u32, sizeof(pairs) / 4>;
    *reinterpret_cast<Words*>(to) = bit_cast<Words>(pairs);
  }
}

template <class T>
GPURT_INLINE T* moved(T* pointer, i64 bytes) { return (T*)((const char*)pointer + bytes); }

// The strides are in bytes. The host works out the last two, so that they cost no registers.
template <class T>
struct Tensor {
  T* data;
  i64 sample_stride, pixel_stride, channel_stride, slot_stride, held_stride;
};

// A step's accesses to one tensor. Those outside it are zeros.
template <class T>
struct Fragment {
  Access<T> accesses[kDepth][kHeld] = {};

  GPURT_INLINE float operator()(int i, int held, int element) const { return accesses[i][held][element]; }
};

// A thread's view of a tensor, for one tile.
template <class T, class Element>
class Cursor {
 public:
  GPURT_INLINE Cursor(const Tensor<Element>& tensor, const Thread& thread) : tensor_(tensor) {
    i64 within = thread.row * kPixels * tensor.pixel_stride + thread.channel() * tensor.channel_stride;
    first_ = moved(tensor.data, thread.sample * tensor.sample_stride + within);
  }

  struct Addresses {
    Element* of[kDepth][kHeld];
  };

  // Each costs one addition. Left to itself, the compiler would multiply it out again inside its access's branch.
  GPURT_INLINE Addresses addresses(const Step& step) const {
    Addresses found;
#pragma unroll
    for (int n = 0; n < kDepth * kHeld; ++n) {
      int i = n / kHeld, held = n % kHeld;
      found.of[i][held] = computed_here(held ? moved(found.of[i][held - 1], tensor_.held_stride)
                                        : i  ? moved(found.of[i - 1][0], tensor_.slot_stride)
                                             : moved(first_, u32(step.first_slot) * tensor_.slot_stride));
    }
    return found;
  }

  // The loads are all in flight together.
  GPURT_INLINE Fragment<T> read(const Step& step) const {
    auto at = addresses(step);
    Fragment<T> found;
    for_each_access(step, [&](int i, int held) { found.accesses[i][held] = load(at.of[i][held]); });
    return found;
  }

  // Keeps memory busy with the block's next step while its threads wait for each other in this one.
  GPURT_INLINE void prefetch_after(const Step& step) const {
    Step next = {step.thread, step.first_slot + step.thread.tiling.splits * kDepth};
    auto at = addresses(next);
    for_each_access(next, [&](int i, int held) { prefetch_to_l2(at.of[i][held]); });
  }

  // Stores value(i, held, element) for each element.
  template <class Value>
  GPURT_INLINE void write(const Step& step, Value value) const {
    auto at = addresses(step);
    for_each_access(step, [&](int i, int held) GPURT_INLINED {
      store(at.of[i][held], [&](int element) GPURT_INLINED { return value(i, held, element); });
    });
  }

 private:
  const Tensor<Element>& tensor_;
  Element* first_;
};

template <class T>
using Reader = Cursor<T, const T>;
template <class T>
using Writer = Cursor<T, T>;

}  // namespace gpurt
