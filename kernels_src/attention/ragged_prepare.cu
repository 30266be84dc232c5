// Writes the lengths and the offsets that a ragged cuDNN graph reads, none of which lead out of bounds. For the
// backward pass it also copies the stats. A thread takes one entry of cuDNN's batch, and one stat.
#include "attention/ragged.cuh"

constexpr int kThreads = 256;

struct Offsets {
  i64* data;       // null if the graph has no such operand
  i64 strides[3];  // of the operand's batch, heads and rows

  GPURT_INLINE void write(int entry, i64 batch, i64 head, i64 row) const {
    if (data) data[entry] = batch * strides[0] + head * strides[1] + row * strides[2];
  }
};

struct Tables {
  int *q_lengths, *kv_lengths;
  Offsets q, k, v, output, stats, dout, dk, dv;
  int entries;
  Divisor folded_heads, group;  // Each sequence has an entry for each folded head.
};

struct StatsCopy {
  Heads<float> to, delta;
  Heads<const float> source;
  Divisor heads, tiles;
  int blocks;
};

// The entries past the last sequence are empty, and start where it ends. So does the offset after the last entry.
GPURT_INLINE void locate(const Tables& tables, const RaggedSequences& sequences, int entry) {
  u32 sequence = entry, head = tables.folded_heads.divide(sequence);
  bool is_spare = sequence >= sequences.count;
  if (is_spare) sequence = sequences.count - 1, head = tables.folded_heads.value - 1;
  Range queries = sequences.rows(sequence), keys = sequences.swapped().rows(sequence);
  if (is_spare) queries.begin = queries.end, keys.begin = keys.end;
  if (entry < tables.entries) {
    tables.q_lengths[entry] = queries.end - queries.begin;
    tables.kv_lengths[entry] = keys.end - keys.begin;
  }

  u32 batch = sequences.is_packed ? 0 : sequence, kv_head = head;
  tables.group.divide(kv_head);
  tables.q.write(entry, batch, head, queries.begin);
  tables.output.write(entry, batch, head, queries.begin);
  tables.stats.write(entry, batch, head, queries.begin);
  tables.dout.write(entry, batch, head, queries.begin);
  tables.k.write(entry, batch, kv_head, keys.begin);
  tables.v.write(entry, batch, kv_head, keys.begin);
  tables.dk.write(entry, batch, head, keys.begin);
  tables.dv.write(entry, batch, head, keys.begin);
}

extern "C" __global__ void __launch_bounds__(kThreads)
ragged_prepare(Tables tables, RaggedSequences sequences, StatsCopy copy) {
  i64 entry = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (entry <= tables.entries) locate(tables, sequences, entry);
  if (blockIdx.x >= copy.blocks) return;

  u32 batch = blockIdx.x;
  int position = copy.tiles.divide(batch) * kThreads + threadIdx.x, head = copy.heads.divide(batch);
  // Without offsets, cuDNN may read a whole tile of both. The planned length is a multiple of kThreads.
  *copy.delta.row(batch, head, position) = 0;
  // It subtracts the stat, so a row that attends to nothing needs plus infinity to get weights of zero.
  float stat = position < sequences.own.longest ? *copy.source.row(batch, head, position) : infinity();
  *copy.to.row(batch, head, position) = stat == -infinity() ? infinity() : stat;
}
