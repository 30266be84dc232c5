// What a layer's two kernels for a few tokens have in common. gpurt/ops/moe/decoding.py sets the GPURT_ macros.
//
// Only reading the weights takes time, so many small blocks load them straight into registers, as mma.sync's A. The
// tokens are its eight columns, in their own order, so nothing is sorted or gathered. A block computes 16 columns of
// weights, and its warps divide k among them. Each lane loads whole chunks, which permutes k alike in both operands.
#pragma once

#include "gpurt/hopper/dependent_launch.cuh"
#include "gpurt/scales.cuh"
#include "moe/choices.cuh"
#include "mxfp4/widening.cuh"

using namespace gpurt;
using namespace gpurt::hopper;

using T = GPURT_TYPE;
using Codes = GPURT_CODES;
constexpr int kWarps = GPURT_WARPS, kTileColumns = 16;
constexpr bool kIsMxfp4 = is_same<Codes, e2m1x2>, kIsFp8 = sizeof(Codes) == 1 && !kIsMxfp4;

#define GPURT_DECODING_KERNEL extern "C" __global__ void __launch_bounds__(kWarps * kWarpSize, GPURT_RESIDENT)

// One product's weights, indexed (expert, column, k). Their rows are whole, aligned chunks.
struct Weights {
  Batch<const Codes> codes;
  ScalesIn<GPURT_SCALE> scales;
  Matrix<const GPURT_BIAS> bias;  // may be null
  int n, k;

  GPURT_INLINE float bias_at(u32 expert, int column) const {
    return bias.data ? convert<float>(bias.at(expert, column)) : 0;
  }
};

// A lane's sums: those of its first column for two tokens, and then those of its second.
using LaneAccumulator = Vector<float, 4>;

GPURT_INLINE int loaded_token() { return lane_index() / 4; }
GPURT_INLINE int summed_token(int which) { return lane_index() % 4 * 2 + which; }

// The experts of up to 64 (token, choice) pairs, held by a warp. A set of pairs is a mask.
class Pairs {
 public:
  GPURT_INLINE explicit Pairs(const Choices& choices)
      : choices_(choices), experts_{choices.expert(lane_index()), choices.expert(kWarpSize + lane_index())} {}

  static GPURT_INLINE int first(u64 pairs) { return __ffsll(pairs) - 1; }

  GPURT_INLINE u32 expert(int pair) const { return shuffle(pair < kWarpSize ? experts_[0] : experts_[1], pair); }
  GPURT_INLINE u64 used() const { return ~of_expert(choices_.experts); }

  GPURT_INLINE u64 of_expert(u32 expert) const {
    return __ballot_sync(~0u, experts_[0] == expert) | u64(__ballot_sync(~0u, experts_[1] == expert)) << kWarpSize;
  }

  GPURT_INLINE u64 of_token(int token) const {
    u32 begin = token * choices_.per_token;
    return begin < choices_.pairs ? ~0ull >> (64 - choices_.per_token) << begin : 0;
  }

 private:
  const Choices& choices_;
  u32 experts_[2];
};

// A lane's part of a tile's weights, for kDepth of k. All its loads are in flight together.
class Fragment {
  static constexpr int kChunks = GPURT_CHUNKS;  // of each of the lane's two columns
  static constexpr int kValues = kIsMxfp4 ? mxfp4::kBlock : kPerChunk<Codes>;  // in a chunk
  static constexpr int kScaleRun = kIsFp8 ? 2 : 1;  // A quad's two chunks of fp8 are 128 of k.

 public:
  static constexpr int kDepth = kChunks * 4 * kValues;

  GPURT_INLINE Fragment(const Weights& weights, u32 expert, const int (&columns)[2], int index)
      : first_(index * kDepth + lane_index() % 4 * kValues), left_(weights.k - first_) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      auto row = reinterpret_cast<const Chunk<u32>*>(weights.codes.from(expert, columns[which], 0).data);
#pragma unroll
      for (int i = 0; i < kChunks; ++i) codes_[i][which] = load_once(row + first_ / kValues + 4 * i, has(i));
    }
    if constexpr (kIsMxfp4 || kIsFp8) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        auto line = kIsFp8 ? weights.scales.line(expert, columns[which])
                           : weights.scales.grid.from(expert, columns[which], 0).data;
#pragma unroll
        for (int i = 0; i < kChunks; i += kScaleRun) scales_[i][which] = scale(weights, line, i);
      }
    }
  }

  // Adds the product with this lane's loaded_token(), whose row is null if it did not choose the expert.
  GPURT_INLINE void multiply(LaneAccumulator& sums, const T* token) const {
    LaneAccumulator unscaled = {};
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      Widened first = widen(i, 0), second = widen(i, 1);
#pragma unroll
      for (int at = 0; at < kValues / 2; at += 4) {
        Chunk<u32> values = {};
        if (token && has(i)) values = *reinterpret_cast<const Chunk<u32>*>(token + first_ + 4 * i * kValues + 2 * at);
        for (int j = at; j < at + 4; j += 2) {
          Chunk<u32> a = {first.items[j], second.items[j], first.items[j + 1], second.items[j + 1]};
          mma<T>((kIsFp8 ? unscaled : sums).items, a, values.items + j % 4);
        }
      }
      if (kIsFp8 && i % kScaleRun == kScaleRun - 1) {
        for (int j = 0; j < 4; ++j) sums.items[j] += unscaled.items[j] * scales_[i + 1 - kScaleRun][j / 2];
        unscaled = {};
      }
    }
  }

 private:
  using Widened = Vector<u32, kValues / 2>;

  GPURT_INLINE bool has(int chunk) const { return 4 * chunk * kValues < left_; }

  static GPURT_INLINE Chunk<u32> load_once(const Chunk<u32>* from, bool present) {
    Chunk<u32> chunk = {};
    u64 policy;  // Weights that are read once should not push anything else out of L2.
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("{ .reg .pred present; setp.ne.u32 present, %5, 0;\n"
                 "@present ld.global.nc.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32"
                 " {%0, %1, %2, %3}, [%4], %6; }"
                 : "+r"(chunk.items[0]), "+r"(chunk.items[1]), "+r"(chunk.items[2]), "+r"(chunk.items[3])
                 : "l"(from), "r"(u32(present)), "l"(policy));
    return chunk;
  }

  // fp8's scale multiplies a whole quad's sums, so a lane needs it even if its own chunk lies past k.
  GPURT_INLINE float scale(const Weights& weights, const GPURT_SCALE* line, int chunk) const {
    if (kIsMxfp4) return convert<float>(has(chunk) ? line[first_ / kValues + 4 * chunk] : GPURT_SCALE{});
    u32 k = smaller(first_ + 4 * chunk * kValues, weights.k - 1);
    return line ? convert<float>(line[k / GPURT_SCALE_DEPTH * weights.scales.grid.first.column_stride]) : 1;
  }

  GPURT_INLINE Widened widen(int chunk, int which) const {
    Widened pairs;
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) {
      Chunk<u32> codes = codes_[chunk][which];
      if constexpr (kIsMxfp4) {
        u32 spread = mxfp4::spread_codes<GPURT_PREPACKED>(codes, i % 4, mxfp4::byte_selector(i % 4)).items[i / 4];
        u32 values = multiply_pair<bf16>(spread, mxfp4::kTwoToThe126);
        pairs.items[i] = multiply_pair<bf16>(values, bit_cast<u32>(scales_[chunk][which]), 1);
      } else if constexpr (kIsFp8) {
        auto narrow = bit_cast<Chunk<Codes>>(codes);
        pairs.items[i] = bit_cast<u32>(widen_pair<T>(narrow.items[2 * i], narrow.items[2 * i + 1]));
      } else {
        pairs.items[i] = codes.items[i];
      }
    }
    return pairs;
  }

  int first_, left_;  // this lane's first k, and how much of k lies from there on
  Chunk<u32> codes_[kChunks][2];
  float scales_[kChunks][2];
};

// Adds up the warps' sums, in their order. Returns true in the one warp that gets the totals.
GPURT_INLINE bool add_across_warps(LaneAccumulator& sums) {
  __shared__ LaneAccumulator parts[kWarps][kWarpSize];
  parts[warp_index()][lane_index()] = sums;
  __syncthreads();
  if (warp_index() > 0) return false;
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) {
    for (int i = 0; i < 4; ++i) sums.items[i] += parts[warp][lane_index()].items[i];
  }
  return true;
}
