// An expert's activation, which gpurt/ops/moe/reference.py repeats in NumPy.
#pragma once

#include "gpurt/matrix.cuh"
#include "gpurt/prelude.cuh"
#include "gpurt/vendor/fast_math.cuh"

namespace gpurt {

// Those with a gate come first. `none` serves the products of the backward pass.
enum class Expert { swiglu, clamped_swiglu, geglu, gpt_oss, gelu, relu, relu2, none };

#ifdef GPURT_LIMIT
constexpr float kGateLimit = GPURT_LIMIT;  // clamped_swiglu's
#else
constexpr float kGateLimit = 7;  // gpt_oss's
#endif

struct Activated {
  float value, by_gate, by_up;  // the activation, and its derivatives by the gate and by the up projection
};

GPURT_INLINE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-1.4426950408889634f * x)); }

template <Expert kKind>
struct ExpertActivation {
  static constexpr bool kGated = kKind <= Expert::gpt_oss;
  static constexpr bool kInterleaved = kKind == Expert::gpt_oss;  // or else the gates are the first half of a row

  // NaN propagates. A value that is exactly at a clamp keeps its gradient, as in torch.clamp.
  static GPURT_INLINE Activated of(float gate, float up) {
    if constexpr (kKind == Expert::none) {
      return {gate, 1, 0};
    } else if constexpr (kKind == Expert::relu) {
      return {gate < 0 ? 0 : gate, float(gate > 0), 0};
    } else if constexpr (kKind == Expert::relu2) {
      float positive = gate < 0 ? 0 : gate;
      return {positive * positive, 2 * positive, 0};
    } else if constexpr (kKind == Expert::gpt_oss || kKind == Expert::clamped_swiglu) {
      constexpr float kLimit = kGateLimit, kSlope = kKind == Expert::gpt_oss ? 1.702f : 1;
      float low = gate > kLimit ? kLimit : gate, clipped = up > kLimit ? kLimit : up < -kLimit ? -kLimit : up;
      Activated inner = times_sigmoid(low, kSlope * low, kSlope, kKind == Expert::gpt_oss ? clipped + 1 : clipped);
      return {inner.value, gate > kLimit ? 0 : inner.by_gate, fabsf(up) > kLimit ? 0 : inner.by_up};
    } else if constexpr (kKind == Expert::swiglu) {
      return times_sigmoid(gate, gate, 1, up);
    } else {
      constexpr float kLinear = 1.5957691216057308f, kCubic = 0.044715f * kLinear;  // gelu's tanh form
      float square = gate * gate;
      return times_sigmoid(gate, gate * (kLinear + kCubic * square), kLinear + 3 * kCubic * square, kGated ? up : 1);
    }
  }

  // The pre-activations of one chunk of results.
  template <class T>
  struct Inputs {
    T values[2 * kPerChunk<T>];

    static GPURT_CONSTEXPR int gate(int i) { return kInterleaved ? 2 * i : i; }
    static GPURT_CONSTEXPR int up(int i) { return kInterleaved ? 2 * i + 1 : kPerChunk<T> + i; }

    GPURT_INLINE Inputs(Chunk<T> first, Chunk<T> second) {
#pragma unroll
      for (int i = 0; i < kPerChunk<T>; ++i) values[i] = first.items[i], values[kPerChunk<T> + i] = second.items[i];
    }

    GPURT_INLINE Activated at(int i) const {
      return of(convert<float>(values[gate(i)]), convert<float>(values[up(i)]));
    }
    GPURT_INLINE Chunk<T> results() const { return make_chunk<T>([&](int i) { return at(i).value; }); }
  };

  // Locates the two chunks of pre-activations for the results from `column` on, in a row of `width` results.
  template <class T>
  struct Columns {
    int first, second, first_count, second_count;

    GPURT_INLINE Columns(int column, int width) {
      first = kInterleaved ? 2 * column : column;
      second = kInterleaved ? first + kPerChunk<T> : width + column;
      first_count = (kInterleaved ? 2 * width : width) - first, second_count = kGated ? 2 * width - second : 0;
    }

    GPURT_INLINE Inputs<T> load(Matrix<const T> from, i64 row) const {
      return {load_chunk(from, row, first, first_count), load_chunk(from, row, second, second_count)};
    }
  };

 private:
  // x * sigmoid(inner) * factor, where `slope` is the derivative of `inner` by x.
  static GPURT_INLINE Activated times_sigmoid(float x, float inner, float slope, float factor) {
    float sig = sigmoid(inner);
    return {x * sig * factor, (sig + x * sig * (1 - sig) * slope) * factor, x * sig};
  }
};

}  // namespace gpurt
