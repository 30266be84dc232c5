// A problem as the portable kernels take it, and one sequence of it. gpurt/ops/attention/structs.py packs it.
//
// Query heads that share keys (grouped-query attention) are interleaved into one matrix, so that they read those keys
// together. Its row r is query r / group of head r % group.
#pragma once

#include "attention/problem.cuh"

constexpr bool kPacked = GPURT_PACKED, kPaged = GPURT_PAGED;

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

// Where a key lies in a paged cache.
struct Slot {
  u32 page, offset;
  bool exists;
};

struct Problem {
  Lengths queries, keys;
  Dropout dropout;
  Divisor group, kv_heads;
  int left, right, from_end;  // the window on each side of the diagonal; whether that is aligned bottom-right
  float scale;

  GPURT_INLINE int rows() const { return queries.longest * group.value; }
};

// What only some kernels read. It is a parameter of its own, since NVRTC keeps the loads from one of more than 128
// bytes inside the main loop.
struct Extras {
  float softcap, inverse_softcap;
  const void* sinks;
  i64 sink_stride;
  Lengths query_totals, key_totals;  // the running totals of packed sequences
  PageTable page_table;
};
static_assert(sizeof(Problem) <= 128 && sizeof(Extras) <= 128);

// The attention problem of one key/value head, and one batch element or packed sequence. Positions count from the
// sequence's start.
struct Sequence {
  const Problem& problem;
  const Extras& extras;
  u32 index;
  int batch, kv_head, queries, keys;
  int low, high;  // the bounds of key - query
  int first_query = 0, first_key = 0;  // where a packed sequence starts in the operands

  GPURT_INLINE Sequence(const Problem& problem, const Extras& extras, u32 index, u32 packed = 0)
      : problem(problem), extras(extras), index(index) {
    kv_head = problem.kv_heads.divide(index), batch = index;
    if constexpr (kPacked) {
      first_query = extras.query_totals.of(packed), first_key = extras.key_totals.of(packed);
      queries = extras.query_totals.of(packed + 1) - first_query;
      keys = extras.key_totals.of(packed + 1) - first_key;
      batch = 0;  // It is known to be, which spares the arithmetic.
    } else {
      queries = problem.queries.of(batch), keys = problem.keys.of(batch);
    }
    i64 diagonal = problem.from_end ? keys - queries : 0;
    low = larger<i64>(diagonal - problem.left, -queries), high = smaller<i64>(diagonal + problem.right, keys);
  }

  GPURT_INLINE int rows() const { return queries * problem.group.value; }

  // A padded sequence also writes the results past its length. A packed one has neighbours there.
  GPURT_INLINE int stored_queries() const { return kPacked ? queries : problem.queries.longest; }
  GPURT_INLINE int stored_keys() const { return kPacked ? keys : problem.keys.longest; }
  GPURT_INLINE int stored_rows() const { return stored_queries() * problem.group.value; }

  // Returns the index of the sequence's first RowStats.
  GPURT_INLINE u64 first_row() const { return u64(index) * problem.rows() + first_query * problem.group.value; }

  GPURT_INLINE Query query(u32 row) const {
    int head = kv_head * problem.group.value + problem.group.divide(row);
    return {head, int(row)};
  }

  template <class Element>
  GPURT_INLINE Element* row_of(const Heads<Element>& heads, Query query) const {
    return heads.row(batch, query.head, first_query + query.position);
  }

  template <class Element>
  GPURT_INLINE Element* row_of_key(const Heads<Element>& heads, int key) const {
    return heads.row(batch, kv_head, first_key + key);
  }

  // The sequence must have a key. No entry of the table past its length is read.
  GPURT_INLINE Slot slot_of(int key) const {
    const PageTable& table = extras.page_table;
    u32 entry = smaller(key, keys - 1), offset = table.page_size.divide(entry);
    i64 at = batch * table.strides[0] + entry * table.strides[1];
    u32 page = read_integer(table.data, table.type, at, table.pages, table.pages);
    return {page, offset, bool((key < keys) & (page < table.pages))};
  }

  GPURT_INLINE u32 row_seed(Query query) const {
    u64 head = u64(batch) * problem.kv_heads.value * problem.group.value + query.head;
    return problem.dropout.seed_of_row(head * problem.queries.longest + first_query + query.position);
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
    int position;       // in the operands, and so not from a packed sequence's start
    float inverse_sum;  // with an additive mask; see backward.cuh
  };
};
