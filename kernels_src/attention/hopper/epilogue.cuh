// The epilogue of Hopper's attention kernel. Each warp finishes its own 16 rows.
#pragma once

#include "attention/hopper/softmax.cuh"
#include "gpurt/hopper/epilogue.cuh"

constexpr int kValue = GPURT_VALUE;  // features, rounded up to 16
constexpr int kPanel = kSwizzleBytes / sizeof(T);  // the features in a box

using Totals = float[kValue / 2];
using WarpRows = Box<16>;

// Rounds 16 columns of an accumulator, into the layout that both stmatrix and wgmma's A take.
template <class Value>
GPURT_INLINE Chunk<u32> round_slice(int slice, Value value) {
  return bit_cast<Chunk<u32>>(make_chunk<T>([&](int i) { return value(8 * slice + i); }));
}

struct Sinks {
  const GPURT_SINK* data;  // may be null
  i64 stride;
};

class RowWriter {
 public:
  GPURT_INLINE RowWriter(const Results& results, const Work& work, int first_row)
      : results_(results), work_(work), first_row_(first_row) {}

  // Completes the softmax, and writes the stats.
  GPURT_INLINE void normalise(const OnlineSoftmax& softmax, const Sinks& sinks, const Partials& partials) {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      Query query = results_.query(own_row(own));
      float sum = softmax.sums[own], offset = softmax.offsets[own];
      for (int lanes = 1; lanes < 4; lanes *= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
      is_empty_[own] = sum == 0 || query.position >= work_.queries;
      float gain = 1;
      if (sinks.data && work_.has_sink) {
        float sink = convert<float>(sinks.data[(work_.head + query.head) * sinks.stride]) * kLog2E;
        float top = fmaxf(offset, sink);
        gain = fast_exp2(offset - top), sum = sum * gain + fast_exp2(sink - top), offset = top;
      }
      factors_[own] = __fdividef(gain, sum);
      float stat = query.position < work_.queries ? (offset + __log2f(sum)) * (1 / kLog2E) : -infinity();
      if (lane_index() % 4 > 0 || query.position >= work_.stored) continue;
      if (is_piece()) {
        partials.stat(work_.slot, own_row(own)) = stat;
      } else if (results_.stats.data) {
        *Results::row_of(results_.stats, work_, query) = stat;
      }
    }
  }

  GPURT_INLINE void write(const Totals& totals, WarpRows& staging, const Partials& partials) const {
    // Zero weights times NaNs in hidden values give NaNs, so an empty row cannot simply be multiplied by zero.
    auto value = [&](int i) { return is_empty_[i / 2 % 2] ? 0 : totals[i] * factors_[i / 2 % 2]; };
    if (is_piece()) {
#pragma unroll
      for (int i = 0; i < kValue / 2; i += 2) {
        if (int row = own_row(i / 2 % 2); row < work_.stored * int(results_.pack.value)) {
          float* to = partials.row(work_.slot, row) + Accumulator::n(i);
          *reinterpret_cast<Vector<float, 2>*>(to) = {value(i), value(i + 1)};
        }
      }
    } else {
      write_by_lines(value, staging);
    }
  }

 private:
  GPURT_INLINE bool is_piece() const { return GPURT_DECODES && work_.slot >= 0; }
  GPURT_INLINE int own_row(int own) const { return first_row_ + lane_index() / 4 + 8 * own; }

  // A panel at a time goes through shared memory, so that eight lanes store each whole line.
  template <class Value>
  GPURT_INLINE void write_by_lines(Value value, WarpRows& staging) const {
    int lane = lane_index(), column = lane % 8 * kPerChunk<T>;
    T* rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Query query = results_.query(first_row_ + 4 * i + lane / 8);
      rows[i] = query.position < work_.stored ? Results::row_of(results_.out, work_, query) + column : nullptr;
    }
#pragma unroll
    for (int first = 0; first < kValue; first += kPanel) {
#pragma unroll
      for (int at = 0; at < kPanel && first + at < kValue; at += 16) {
        u32 mine = shared_address(staging.chunk(lane % 16, at / 8 + lane / 16));
        stmatrix<false>(mine, round_slice((first + at) / 16, value));
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Chunk<u32> chunk = *static_cast<Chunk<u32>*>(staging.chunk(4 * i + lane / 8, lane % 8));
        if (rows[i] && first + column < results_.features) *reinterpret_cast<Chunk<u32>*>(rows[i] + first) = chunk;
      }
      __syncwarp();
    }
  }

  const Results& results_;
  const Work& work_;
  int first_row_;
  float factors_[2];
  bool is_empty_[2];
};
