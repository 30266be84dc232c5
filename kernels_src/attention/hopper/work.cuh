// The work of Hopper's attention kernel. gpurt/ops/attention/hopper.py packs these structs, and sets the GPURT_ macros.
//
// A tile is kRows rows of queries. It packs heads that share their keys: row r is query r / pack of head r % pack.
#pragma once

#include "attention/problem.cuh"
#include "gpurt/hopper/dependent_launch.cuh"
#include "gpurt/hopper/wgmma.cuh"

using namespace gpurt::hopper;

using T = GPURT_TYPE;
constexpr int kRows = kConsumers * kWgmmaM;

// A tile of queries, and the keys that it takes. Queries count from the tile's first, and keys from the sequence's.
struct Work {
  int batch, head, position;  // of the first row, in q and in the results
  int queries, stored;        // The rows that are stored past the last query are zeros.
  int key_origin, keys;       // the sequence's place in k and v, and its length
  int low, high;              // Query i sees the keys from low + i to high + i.
  int first_key, steps;       // Negative steps end the kernel.
  int slot;                   // of its partial result, or -1 if it takes all the tile's keys
  int has_sink;               // Of the pieces of a tile, only the first does.

  static GPURT_INLINE Work none() {
    Work work = {};
    work.steps = -1;
    return work;
  }
};

// Returns `table.pages` for an entry that is out of range, and for a key past the length, whose entry is not read.
GPURT_INLINE u32 page_of(const PageTable& table, const Work& work, u32 key) {
  if (key >= u32(work.keys)) return table.pages;
  table.page_size.divide(key);
  i64 entry = work.batch * table.strides[0] + key * table.strides[1];
  return read_integer(table.data, table.type, entry, table.pages, table.pages);
}

struct Results {
  Heads<T> out;        // Its rows are whole, aligned chunks.
  Heads<float> stats;  // may be null
  Divisor pack;
  int features;

  GPURT_INLINE Query query(u32 row) const {
    int head = pack.divide(row);
    return {head, int(row)};
  }

  template <class Element>
  static GPURT_INLINE Element* row_of(const Heads<Element>& heads, const Work& work, Query query) {
    return heads.row(work.batch, work.head + query.head, work.position + query.position);
  }
};

// A tile whose keys several blocks share. The block that begins it writes this, and the next blocks have the rest.
struct alignas(16) SplitTile {
  Work first;
  int pieces;  // 0 if the block begins no such tile
};

// Each piece is normalised by itself, and has its own log-sum-exp. A block has two slots, since only its first and its
// last work can be pieces.
struct Partials {
  SplitTile* tiles;  // one for each block
  float *values, *stats;
  int rows, features;  // in a slot

  static GPURT_INLINE int slot_of(int block, bool is_first_work) { return 2 * block + !is_first_work; }
  GPURT_INLINE float& stat(int slot, int row) const { return stats[slot * rows + row]; }
  GPURT_INLINE float* row(int slot, int row) const { return values + (slot * rows + row) * features; }
};
