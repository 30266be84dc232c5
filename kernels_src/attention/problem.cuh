// Attention as the kernels take it. gpurt/ops/attention/structs.py packs it.
//
// Query heads that share keys (grouped-query attention) are interleaved into one matrix, so that they read those keys
// together. Its row r is query r / group of head r % group.
#pragma once

#include "gpurt/divisor.cuh"
#include "gpurt/integers.cuh"
#include "gpurt/prelude.cuh"

using namespace gpurt;

constexpr float kLog2E = 1.4426950408889634f;

GPURT_INLINE float infinity() { return bit_cast<float>(0x7f800000); }

#if __CUDA_ARCH__
GPURT_INLINE float max_float(float a, float b) { return fmaxf(a, b); }
GPURT_INLINE float natural_log(float x) { return logf(x); }
GPURT_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
GPURT_INLINE float max_float(float a, float b) { return __builtin_fmaxf(a, b); }
GPURT_INLINE float natural_log(float x) { return __builtin_logf(x); }
GPURT_INLINE float fast_exp2(float x) { return __builtin_exp2f(x); }
#endif

// Indexed (batch, head, position, feature).
template <class Element>
struct Heads {
  Element* data;
  i64 strides[4];

  GPURT_INLINE Element* row(i64 batch, i64 head, i64 position) const {
    return data + batch * strides[0] + head * strides[1] + position * strides[2];
  }
};

struct Lengths {
  const void* data;  // null if every length is `longest`
  i64 stride;
  IntegerType type;
  int longest;

  GPURT_INLINE int of(int batch) const { return data ? read_integer(data, type, batch * stride, 0, longest) : longest; }
};

// A hash of the seed and an element's position decides whether dropout keeps it. reference.py has the same hash.
struct Dropout {
  const u64* seed_on_device;
  u64 seed;
  u32 threshold;
  float gain;

  GPURT_INLINE u32 seed_of_row(u64 row) const {
    u64 hash = ((seed_on_device ? *seed_on_device : seed) + 1) * 0x9e3779b97f4a7c15ull;
    for (int round = 0; round < 3; ++round) hash = (hash ^ hash >> 29 ^ (round == 1 ? row : 0)) * 0xd6e8feb86659fd93ull;
    return hash >> 32;
  }

  GPURT_INLINE bool keeps(u32 row_seed, u32 key) const {
    u32 hash = row_seed ^ key * 0x9e3779b9u;
    for (int round = 0; round < 2; ++round) hash = (hash ^ hash >> 16) * 0x45d9f3bu;
    return (hash ^ hash >> 16) >= threshold;
  }
};

struct Range {
  int begin, end;
};

struct Problem {
  Lengths queries, keys;
  Dropout dropout;
  Divisor group, kv_heads;
  int left, right, from_end;  // the window on each side of the diagonal; whether that is aligned bottom-right
  float scale;

  GPURT_INLINE int rows() const { return queries.longest * group.value; }
};

struct Query {
  int head, position;
};

// The attention problem of one batch element and one key/value head.
struct Sequence {
  const Problem& problem;
  u32 index;
  int batch, kv_head, queries, keys;
  int low, high;  // the bounds of key - query

  GPURT_INLINE Sequence(const Problem& problem, u32 index) : problem(problem), index(index) {
    kv_head = problem.kv_heads.divide(index), batch = index;
    queries = problem.queries.of(batch), keys = problem.keys.of(batch);
    i64 diagonal = problem.from_end ? keys - queries : 0;
    low = larger<i64>(diagonal - problem.left, -queries), high = smaller<i64>(diagonal + problem.right, keys);
  }

  GPURT_INLINE int rows() const { return queries * problem.group.value; }

  GPURT_INLINE Query query(u32 row) const {
    int head = kv_head * problem.group.value + problem.group.divide(row);
    return {head, int(row)};
  }

  template <class Element>
  GPURT_INLINE Element* row_of(const Heads<Element>& heads, Query query) const {
    return heads.row(batch, query.head, query.position);
  }

  GPURT_INLINE u32 row_seed(Query query) const {
    u64 head = u64(batch) * problem.kv_heads.value * problem.group.value + query.head;
    return problem.dropout.seed_of_row(head * problem.queries.longest + query.position);
  }

  GPURT_INLINE bool sees(int position, int key) const {
    return (position < queries) & (key < keys) & (key - position >= low) & (key - position <= high);
  }

  GPURT_INLINE bool sees_all(Range some_rows, Range some_keys) const {
    int first = query(some_rows.begin).position, last = query(some_rows.end - 1).position;
    return sees(first, some_keys.end - 1) && sees(last, some_keys.begin);
  }

  GPURT_INLINE Range keys_seen_by(Range some_rows) const {
    if (some_rows.begin >= rows()) return {};
    i64 first = query(some_rows.begin).position, last = query(smaller(some_rows.end, rows()) - 1).position;
    return {int(clamp<i64>(first + low, 0, keys)), int(clamp<i64>(last + high + 1, 0, keys))};
  }

  GPURT_INLINE Range rows_that_see(Range some_keys) const {
    if (some_keys.begin >= keys) return {};
    i64 first = i64(some_keys.begin) - high, end = i64(smaller(some_keys.end, keys)) - low;
    int group = problem.group.value;
    return {int(clamp<i64>(first, 0, queries)) * group, int(clamp<i64>(end, 0, queries)) * group};
  }
};

// What the backward pass needs of each row.
struct alignas(16) RowStats {
  float stat;   // the log-sum-exp; infinite if the row attends to nothing, which makes all its weights zero
  float delta;  // the sum of dout * out
  u32 row_seed;
  union {
    int position;
    float inverse_sum;  // with an additive mask; see backward.cuh
  };
};
