// The schedulers of Hopper's attention kernel. They run on the producer warp, since the host never sees the lengths.
#pragma once

#include "attention/hopper/work.cuh"
#include "gpurt/hopper/work_queue.cuh"
#include "gpurt/matrix.cuh"
#include "ragged_dot/sizes.cuh"

constexpr int kKeys = GPURT_KEYS;    // in a step
constexpr int kPiece = GPURT_PIECE;  // keys in a TMA box, which lie in one page
constexpr bool kPacked = GPURT_PACKED, kPaged = GPURT_PAGED;

// One sequence's place in the operands.
struct Extents {
  int batch, query_origin, queries, stored, key_origin, keys;
};

struct Sequences {
  Lengths queries, keys;  // If the sequences are packed, these are their running totals, which never fall.
  int count, head_blocks;  // A block of heads is those that a tile packs.
  int pack, positions;     // in a tile
  int left, right, from_end;
  int band;  // how many blocks of heads have their keys in L2 together

  // Two more packed sequences, with no queries, stand for the rows before the first total and after the last.
  GPURT_INLINE Extents at(int index) const {
    if (!kPacked) return {index, 0, queries.of(index), queries.longest, 0, keys.of(index)};
    if (index >= count) {
      int begin = index == count ? queries.of(count) : 0, end = index == count ? queries.longest : queries.of(0);
      return {0, begin, 0, end - begin, 0, 0};
    }
    int begin = queries.of(index), length = queries.of(index + 1) - begin, first_key = keys.of(index);
    return {0, begin, length, length, first_key, keys.of(index + 1) - first_key};
  }

  // The work of up to `most` queries from `first` on, with all the keys that any of them sees.
  GPURT_INLINE Work work(const Extents& of, int head_block, int first, int most) const {
    Work work = {of.batch, head_block * pack, of.query_origin + first, clamp(of.queries - first, 0, most),
                 smaller(of.stored - first, most), of.key_origin, of.keys};
    i64 diagonal = first + (from_end ? of.keys - of.queries : 0);
    work.low = clamp<i64>(diagonal - left, -most, of.keys), work.high = clamp<i64>(diagonal + right, -most, of.keys);
    work.first_key = larger(work.low, 0) / (kPaged ? kPiece : 1) * (kPaged ? kPiece : 1);
    int end = work.queries > 0 ? smaller(work.high + work.queries, of.keys) : 0;
    work.steps = ceil_div(larger(end - work.first_key, 0), kKeys), work.slot = -1, work.has_sink = true;
    return work;
  }
};

// Finds the sequence that holds an item, when each has its own number of them. Each lane looks at one sequence.
class SequenceFinder {
 public:
  // Returns -1 past the last. `start` receives the sequence's first item. Items must not decrease from call to call.
  template <class ItemsOf>
  GPURT_INLINE int find(u32 item, u32& start, int sequences, ItemsOf items_of) {
    int lane;
    while ((lane = first_lane(end_ > item)) < 0) {
      if (next_ >= sequences) return -1;
      before_ = shuffle(end_, kWarpSize - 1);
      end_ = running_sum(before_, next_ + lane_index() < sequences ? items_of(next_ + lane_index()) : 0, ~0u / 2);
      next_ += kWarpSize;
    }
    start = lane == 0 ? before_ : shuffle(end_, lane - 1);
    return next_ - kWarpSize + lane;
  }

 private:
  int next_ = 0;
  u32 before_ = 0, end_ = 0;
};

// Gives whole tiles to whichever block is free. Within a band of heads the last queries go first, since under a causal
// mask they take longest.
class TileSchedule {
 public:
  GPURT_INLINE TileSchedule(const Sequences& sequences, TileCounter& counter)
      : sequences_(sequences), counter_(counter), taken_(blockIdx.x - gridDim.x) {}

  // The producer calls this before a tile's last load, which hides the atomic's latency.
  GPURT_INLINE void look_ahead() {
    if (lane_index() == 0) taken_ = counter_.fetch_next();
  }

  GPURT_INLINE Work next() {
    const Sequences& all = sequences_;
    u32 index = gridDim.x + shuffle(taken_, 0), blocks = all.head_blocks, start = 0;
    auto tiles_of = [&](int sequence) { return ceil_div(all.at(sequence).stored, all.positions); };
    int sequence = kPacked ? finder_.find(index / blocks, start, all.count + 2, tiles_of) : 0;
    u32 tiles = sequence < 0 ? 0 : tiles_of(sequence), height = kPacked ? blocks : all.count * blocks;
    if (index -= start * blocks; index >= u64(tiles) * height) {
      if (lane_index() == 0) counter_.finish(gridDim.x);
      return Work::none();
    }
    auto [block, tile] = TileCoord::rasterize(index, height, tiles, all.band);
    Extents extents = all.at(kPacked ? sequence : block / blocks);
    return all.work(extents, block % blocks, (tiles - 1 - tile) * all.positions, all.positions);
  }

 private:
  const Sequences& sequences_;
  TileCounter& counter_;
  SequenceFinder finder_;
  u32 taken_;
};

// Stream-K, for few queries. It lays all the tiles' steps end to end, and gives every block an equal run of them, so
// the load is even however much the lengths differ. A sequence's tiles all take the keys that any of its queries sees.
// Without `partials` nothing is split, and a whole tile counts as one step.
class DecodingSchedule {
  static constexpr u32 kShortestRun = 2;

 public:
  GPURT_INLINE DecodingSchedule(const Sequences& sequences, const Partials& partials)
      : sequences_(sequences), split_(partials.tiles ? partials.tiles + blockIdx.x : nullptr),
        tiles_(sequences.head_blocks * ceil_div(sequences.queries.longest, sequences.positions)) {
    u32 total = 0, longest = 1;
    for (int sequence = lane_index(); sequence < sequences.count; sequence += kWarpSize) {
      u32 each = cost(sequence);
      total += each, longest = larger(longest, each);
    }
    total = __reduce_add_sync(~0u, total) * tiles_, longest = __reduce_max_sync(~0u, longest);
    run_ = larger(ceil_div(total, gridDim.x), split_ ? kShortestRun : 1);
    // If the lengths are equal, a slightly longer run may hold whole tiles, and then there is nothing to combine.
    if (u32 whole = ceil_div(run_, longest) * longest; whole <= run_ + run_ / 10) run_ = whole;
    step_ = blockIdx.x * run_, end_ = smaller(step_ + run_, total);
    if (split_ && lane_index() == 0) split_->pieces = 0;
  }

  GPURT_INLINE void look_ahead() {}

  GPURT_INLINE Work next() {
    if (step_ >= end_) return Work::none();
    const Sequences& all = sequences_;
    u32 start = 0;
    int sequence = finder_.find(step_ / tiles_, start, all.count, [&](int index) { return cost(index); });
    Work whole = all_queries(sequence);
    u32 each = cost(sequence), tile = (step_ - start * tiles_) / each, done = (step_ - start * tiles_) % each;
    u32 steps = smaller(each - done, end_ - step_);

    int first = tile / all.head_blocks * all.positions;
    Work work = all.work(all.at(sequence), tile % all.head_blocks, first, all.positions);
    if (split_) work.first_key = whole.first_key + done * kKeys, work.steps = smaller<int>(steps, whole.steps);
    if (steps < each) {
      work.slot = Partials::slot_of(blockIdx.x, step_ == blockIdx.x * run_), work.has_sink = done == 0;
      if (done == 0 && lane_index() == 0) *split_ = {work, int(1 + ceil_div(each - steps, run_))};
    }
    step_ += steps;
    return work;
  }

 private:
  GPURT_INLINE Work all_queries(int sequence) const {
    return sequences_.work(sequences_.at(sequence), 0, 0, sequences_.queries.longest);
  }

  // A tile with no keys still has zeros to write.
  GPURT_INLINE u32 cost(int sequence) const { return split_ ? larger(all_queries(sequence).steps, 1) : 1; }

  const Sequences& sequences_;
  SplitTile* split_;
  SequenceFinder finder_;
  u32 tiles_, run_, step_, end_;  // tiles_ is the number in each sequence
};
