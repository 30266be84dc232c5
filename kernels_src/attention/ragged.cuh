// The sequences of a call, as cuDNN's ragged graphs take them. gpurt/ops/attention/cudnn_ragged.py packs it.
#pragma once

#include "attention/problem.cuh"

// `own` counts the rows of one side, queries or keys, and `other` those of the other side. If the sequences are packed,
// both hold running totals, which never fall.
struct RaggedSequences {
  Lengths own, other;
  int count, is_packed;

  GPURT_INLINE RaggedSequences swapped() const { return {other, own, count, is_packed}; }

  // A sequence whose other side is empty counts as empty too, since cuDNN would give it NaN.
  GPURT_INLINE Range rows(int sequence) const {
    Range mine = clipped(own, sequence), others = clipped(other, sequence);
    return {mine.begin, others.end > others.begin ? mine.end : mine.begin};
  }

  // Whether the row lies in a sequence.
  GPURT_INLINE bool holds(int batch, int position) const {
    int sequence = batch;
    for (int end = is_packed ? count : 0; end - sequence > 1;) {
      int middle = (sequence + end) / 2;
      (own.of(middle) <= position ? sequence : end) = middle;
    }
    Range found = rows(sequence);
    return position >= found.begin && position < found.end;
  }

  GPURT_INLINE Range clipped(const Lengths& side, int sequence) const {
    return is_packed ? Range{side.of(sequence), side.of(sequence + 1)} : Range{0, side.of(sequence)};
  }
};
