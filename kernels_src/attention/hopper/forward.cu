// Flash attention's forward pass on Hopper. Each consumer warpgroup keeps 64 rows of a tile.
//
// Keys and values share one pipeline, in the order K0, K1, V0, K2, V1 and so on: a step's softmax runs while the step
// before it is multiplied by its values. The warpgroups also take turns to issue their wgmmas, so that the tensor cores
// work for one while the other is in its softmax.
#include "attention/hopper/epilogue.cuh"
#include "gpurt/hopper/roles.cuh"

constexpr int kHead = GPURT_HEAD;  // features, rounded up to 16
constexpr int kHeadPanels = ceil_div(kHead, kPanel), kValuePanels = ceil_div(kValue, kPanel);
constexpr bool kDecodes = GPURT_DECODES;  // whether there are few queries for the keys

using Queries = Pipeline<Box<kRows>[kHeadPanels], GPURT_QUERY_STAGES, 1>;
using KeysAndValues = Pipeline<Box<kKeys>[larger(kHeadPanels, kValuePanels)], GPURT_STAGES, 1>;

// A work is published with its queries. It is still read after they are released, so it has one more slot.
using WorkPosition = PipelineState<Queries::kStages + 1>;

struct Shared {
  Queries queries;
  KeysAndValues stream;
  WarpRows staging[kRows / 16];
  Work works[Queries::kStages + 1];
};
static_assert(sizeof(Shared) == GPURT_SHARED_BYTES);

struct Arguments {
  Sequences sequences;
  Results results;
  Partials partials;
  PageTable table;
  Matrix<const u8> mask;  // indexed (batch, key)
  Sinks sinks;
  TileCounter* tile_counter;
  Scoring scoring;
  int group, unused;
};

// The maps are indexed (feature, position, head, batch or page), but for q's, whose heads come before its positions.
class Loader {
 public:
  GPURT_INLINE Loader(Shared& shared, const Arguments& given)
      : shared_(shared), given_(given), queries_{shared.queries}, stream_{shared.stream} {}

  template <class Schedule>
  GPURT_INLINE void run(Schedule schedule, const TensorMap& q, const TensorMap& k, const TensorMap& v) {
    for (;;) {
      Work work = schedule.next();
      int kv_head = u32(work.head) / given_.group;
      Place keys = place(work, 0), values;
      if (work.steps > 0) load<kHeadPanels>(k, keys, kv_head);
      publish(work, q);
      if (work.steps < 0) return;
      Place next = place(work, 1);
#pragma unroll 1
      for (int step = 1; step < work.steps; ++step) {
        values = keys, keys = next, next = place(work, step + 1);
        load<kHeadPanels>(k, keys, kv_head), load<kValuePanels>(v, values, kv_head);
      }
      schedule.look_ahead();
      if (work.steps > 0) load<kValuePanels>(v, keys, kv_head);
    }
  }

 private:
  static constexpr int kPieces = kKeys / kPiece;

  struct Place {
    int position, batch_or_page;
  };

  // With pages, each lane has one piece of a step. TMA fills a piece that has no page with zeros. The table is read for
  // several steps at once, since this warp waits for each load.
  GPURT_INLINE Place place(const Work& work, int step) {
    constexpr int kAtOnce = kWarpSize / kPieces;
    u32 key = work.first_key + step * kKeys + (kPaged ? lane_index() * kPiece : 0);
    if (!kPaged) return {work.key_origin + int(key), work.batch};
    if (step % kAtOnce == 0) pages_ = page_of(given_.table, work, key);
    return {int(given_.table.page_size.divide(key)), shuffle(pages_, step % kAtOnce * kPieces + lane_index())};
  }

  template <int kPanels>
  GPURT_INLINE void load(const TensorMap& map, Place from, int kv_head) {
    stream_.fill([&](auto& boxes, Barrier& full) {
      if (elect_one()) full.arrive_expect_tx(kPanels * sizeof(boxes[0]));
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        Place at = kPaged ? Place{shuffle(from.position, piece), shuffle(from.batch_or_page, piece)} : from;
        if (!elect_one()) continue;
#pragma unroll
        for (int i = 0; i < kPanels; ++i) {
          tma_load_4d(boxes[i].rows[piece * kPiece], map, {i * kPanel, at.position, kv_head, at.batch_or_page}, full);
        }
      }
      __syncwarp();
    });
  }

  GPURT_INLINE void publish(const Work& work, const TensorMap& q) {
    queries_.fill([&](auto& boxes, Barrier& full) {
      if (elect_one()) {
        shared_.works[at_.slot] = work;
        int rows = work.steps > 0 ? given_.sequences.positions * given_.sequences.pack : 0;
        full.arrive_expect_tx(rows * kHeadPanels * kSwizzleBytes);
#pragma unroll
        for (int i = 0; rows && i < kHeadPanels; ++i) {
          tma_load_4d(&boxes[i], q, {i * kPanel, work.head, work.position, work.batch}, full);
        }
      }
      __syncwarp();
    });
    at_.advance();
  }

  Shared& shared_;
  const Arguments& given_;
  Queries::Producer queries_;
  KeysAndValues::Producer stream_;
  WorkPosition at_;
  int pages_ = 0;
};

// A consumer warpgroup.
class Attender {
  using Weights = Chunk<u32>[kKeys / 16];

 public:
  GPURT_INLINE Attender(Shared& shared, const Arguments& given, int warpgroup)
      : shared_(shared), given_(given), queries_{shared.queries, warpgroup}, stream_{shared.stream, warpgroup},
        turns_(warpgroup), warpgroup_(warpgroup) {}

  GPURT_INLINE void run() {
    int first_row = warpgroup_ * kWgmmaM + warp_in_warpgroup() * 16, positions[2];
    for (int i = 0; i < 2; ++i) positions[i] = given_.results.query(first_row + lane_index() / 4 + 8 * i).position;
    Totals totals = {};
    for (WorkPosition at;; at.advance()) {
      queries_.wait();
      const Work& work = shared_.works[at.slot];
      int steps = shuffle(work.steps, 0);
      if (steps < 0) return;
      OnlineSoftmax softmax(given_.scoring, work, positions);
      bool has_rows = !kDecodes || warpgroup_ * kWgmmaM < shuffle(work.queries, 0) * given_.sequences.pack;
      if (steps > 0 && has_rows) {
        attend(work, steps, softmax, totals);
      } else {
        skip(steps);
      }
      RowWriter writer(given_.results, work, first_row);
      writer.normalise(softmax, given_.sinks, given_.partials);
      writer.write(totals, shared_.staging[first_row / 16], given_.partials);
    }
  }

 private:
  GPURT_INLINE void attend(const Work& work, int steps, OnlineSoftmax& softmax, Totals& totals) {
    int key = shuffle(work.first_key, 0);
    Scores scores = {};
    Weights weights;
    KeyMask first_mask(given_.mask, given_.table, work, key);
    stream_.wait();
    turns_.wait();
    int keys = multiply_keys(scores);
    turns_.pass();
    wgmma_wait<0>();
    release_keys(keys, scores, steps == 1);
    softmax.advance(scores, key, first_mask);
    round(weights, scores);
    stream_.wait();
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      KeyMask mask(given_.mask, given_.table, work, key += kKeys);
      turns_.wait();
      keys = multiply_keys(scores);
      stream_.wait();
      int values = multiply_values(totals, weights, step > 1);
      turns_.pass();
      wgmma_wait<1>();
      release_keys(keys, scores, step + 1 == steps);
      softmax.advance(scores, key, mask);
      fence_operands<kKeys / 2>(scores);
      stream_.wait();  // Its loop also keeps ptxas from moving the next line above the softmax.
      wgmma_wait<0>();
      fence_operands<kValue / 2>(totals);
      stream_.release(values);
      round(weights, scores);
      softmax.rescale(totals);
    }
    if (kPaged || given_.sequences.keys.data) clear_values(shuffle(work.keys, 0) - key);
    turns_.wait();
    int values = multiply_values(totals, weights, steps > 1);
    turns_.pass();
    wgmma_wait<0>();
    fence_operands<kValue / 2>(totals);
    stream_.release(values);
  }

  GPURT_INLINE void skip(int steps) {
    queries_.release(queries_.advance());
    for (int stage = 0; stage < 2 * steps; ++stage) stream_.wait(), stream_.release(stream_.advance());
  }

  // Each of these two starts its product with the pipeline's next stage, and returns that stage's slot.
  GPURT_INLINE int multiply_keys(Scores& scores) {
    Descriptor<Major::k> q(queries_.stage()[0].rows[warpgroup_ * kWgmmaM]), k(stream_.stage());
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kHead / 16; ++i) {
      u64 a = q.after(i / kSlices * sizeof(Box<kRows>)).at(i % kSlices);
      u64 b = k.after(i / kSlices * sizeof(Box<kKeys>)).at(i % kSlices);
      issue_wgmma<T, T, kKeys, Major::k, Major::k>(scores, a, b, i > 0);
    }
    wgmma_commit();
    return stream_.advance();
  }

  GPURT_INLINE int multiply_values(Totals& totals, const Weights& weights, bool add) {
    auto v = OperandView<Major::mn, kSwizzleBytes>::at_address(shared_address(stream_.stage()), sizeof(Box<kKeys>));
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      issue_wgmma<T, kValue, Major::mn>(totals, weights[i], v.slice(i).descriptor(), add || i > 0);
    }
    wgmma_commit();
    return stream_.advance();
  }

  GPURT_INLINE void release_keys(int slot, Scores& scores, bool are_last) {
    fence_operands<kKeys / 2>(scores);
    stream_.release(slot);
    if (are_last) queries_.release(queries_.advance());
  }

  static GPURT_INLINE void round(Weights& weights, const Scores& scores) {
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) weights[i] = round_slice(i, [&](int j) { return scores[j]; });
  }

  // The rows past a length may hold NaN, which a zero weight would not stop. Both warpgroups write the same zeros.
  GPURT_INLINE void clear_values(int first) {
    if (first >= kKeys) return;
    int thread = threadIdx.x % kWarpgroupThreads;
#pragma unroll 1
    for (int row = first + thread / 8; row < kKeys; row += kWarpgroupThreads / 8) {
      for (int i = 0; i < kValuePanels; ++i) *static_cast<Chunk<u32>*>(stream_.stage()[i].chunk(row, thread % 8)) = {};
    }
    fence_proxy_async();
    sync_warpgroup(warpgroup_);
  }

  Shared& shared_;
  const Arguments& given_;
  Queries::Consumer queries_;
  KeysAndValues::Consumer stream_;
  Turns<!kDecodes> turns_;  // With few queries, the second warpgroup often has none.
  int warpgroup_;
};

GPURT_PERSISTENT(1)
attention(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
          const __grid_constant__ Arguments given) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) prefetch(q), prefetch(k), prefetch(v), shared.queries.init(), shared.stream.init();
  publish_barriers<1>();
  if (kDecodes) launch_dependents();
  auto produce = [&] {
    if constexpr (kDecodes) {
      Loader(shared, given).run(DecodingSchedule(given.sequences, given.partials), q, k, v);
    } else {
      Loader(shared, given).run(TileSchedule(given.sequences, *given.tile_counter), q, k, v);
    }
  };
  auto consume = [&](int warpgroup) GPURT_INLINED { Attender(held_in_register(shared), given, warpgroup).run(); };
  dispatch_roles<232>(produce, [] {}, consume);
}
