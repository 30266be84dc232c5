// The backward pass through the activation, for one chunk of a slot's activations.
#pragma once

#include "moe/activation.cuh"

namespace gpurt {

// Each of these matrices has a row for each slot.
template <class T>
struct SlotRows {
  Matrix<const T> inputs;       // the pre-activations
  Matrix<const float> weights;  // the routing weight
  Matrix<T> d_inputs;           // receives the gradient of `inputs`, and may be the same memory
  Matrix<T> hidden;             // receives the weighted activations
  Matrix<float> sums;           // receives the parts of the routing weight's gradient
};

template <class T>
struct ChunkGradients {
  Chunk<T> hidden, d_first, d_second;
  float d_weight = 0;  // this chunk's part of the routing weight's gradient

  // d_hidden(i) is the gradient of the i-th activation, before its weight.
  template <class Inputs, class Gradient>
  GPURT_INLINE ChunkGradients(const Inputs& inputs, float weight, Gradient d_hidden) {
    float weighted[kPerChunk<T>], slopes[2 * kPerChunk<T>];
#pragma unroll
    for (int i = 0; i < kPerChunk<T>; ++i) {
      Activated at = inputs.at(i);
      float gradient = d_hidden(i);
      d_weight += gradient * at.value;
      weighted[i] = weight * at.value;
      slopes[inputs.gate(i)] = weight * gradient * at.by_gate, slopes[inputs.up(i)] = weight * gradient * at.by_up;
    }
    hidden = make_chunk<T>([&](int i) { return weighted[i]; });
    d_first = make_chunk<T>([&](int i) { return slopes[i]; });
    d_second = make_chunk<T>([&](int i) { return slopes[kPerChunk<T> + i]; });
  }
};

}  // namespace gpurt
