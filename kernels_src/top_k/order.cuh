// Maps elements to unsigned keys, of which the greater comes first. A kernel is compiled only for an element's size:
// its type, and whether the largest or the smallest are wanted, are run-time arguments.
#pragma once

#include "gpurt/prelude.cuh"

namespace gpurt {

using Bits = GPURT_BITS;
using Key = Select<sizeof(Bits) == 8, u64, u32>;

constexpr Key kTopKey = ~Key(0);
constexpr u32 kLastIndex = ~0u;

struct Order {
  u64 sign;           // a float's sign bit; 0 for an integer
  u64 last_positive;  // bit patterns above this are negative, as a sign and a magnitude
  u64 last_number;    // greater magnitudes are NaN
  u64 lone_nan;       // the fnuz types have their NaN in place of -0
  u64 flip;           // XORed into the key: an integer's sign bit, inverted entirely if the smallest come first

  GPURT_INLINE Key operator()(Bits bits) const {
    Key wide = bits, key = wide > Key(last_positive) ? Key(Bits(0 - wide)) : wide | Key(sign);
    bool is_nan = (wide & ~Key(sign)) > Key(last_number) || (sizeof(Bits) == 1 && wide == Key(lone_nan));
    return (is_nan ? kTopKey : key) ^ Key(flip);
  }
};

// No two entries of a row are equal, so the result does not depend on the order in which threads find them.
struct alignas(2 * sizeof(Key)) Entry {
  u32 index;
  Key key;

  GPURT_INLINE bool precedes(Entry other) const {
    if constexpr (sizeof(Key) == 4) {
      return (u64(key) << 32 | other.index) > (u64(other.key) << 32 | index);
    } else {
      return key > other.key || (key == other.key && index < other.index);
    }
  }
};

// A butterfly shuffle: returns the key of lane `lane_index() ^ distance`.
GPURT_INLINE Key partner_key(Key key, int distance) {
  auto words = bit_cast<Vector<u32, sizeof(Key) / 4>>(key);
#pragma unroll
  for (u32& word : words.items) word = shuffle(word, lane_index() ^ distance);
  return bit_cast<Key>(words);
}

}  // namespace gpurt
