// What follows the normalisation: activation((normalised * weight + bias) * scale + shift).
//
// A scale or shift that is the same for all of a sample's pixels is folded into the weight and the bias, and its type
// is then Folded. Any other is read beside x.
#pragma once

#include "gpurt/divisor.cuh"
#include "norm/activation.cuh"
#include "norm/parameters.cuh"
#include "norm/tensors.cuh"

namespace gpurt {

using Folded = u8;
using Y = GPURT_Y;
using Scale = GPURT_SCALE;
using Shift = GPURT_SHIFT;

constexpr bool kReadsScale = !is_same<Scale, Folded>, kReadsShift = !is_same<Shift, Folded>;
constexpr bool kAreAlike = GPURT_ALIKE;  // Both are read, and have the same extents and strides for the pixels.
constexpr bool kBiased = GPURT_BIASED;
constexpr int kPixelAxes = 3;

struct Coordinates {
  u32 on[kPixelAxes];
};

// A scale or a shift. Each of its entries stands for `repeats` adjacent places on each of x's axes.
struct Modulation {
  Parameter values;
  i64 sample_stride, pixel_strides[kPixelAxes];  // the first in elements, and the others in bytes
  int sample_repeats;
  Divisor repeats[kPixelAxes];

  GPURT_INLINE i64 start(const Thread& thread) const {
    return u64(thread.sample) / u32(sample_repeats) * sample_stride;
  }

  // The entry for a thread's first channel, at a sample's first pixel.
  template <class T>
  GPURT_INLINE const T* first(const Thread& thread) const {
    return static_cast<const T*>(values.data) + start(thread) + thread.channel() * values.stride;
  }

  // The bytes from there to a pixel's entry.
  GPURT_INLINE i64 offset(Coordinates pixel) const {
    i64 bytes = 0;
#pragma unroll
    for (int axis = 0; axis < kPixelAxes; ++axis) {
      repeats[axis].divide(pixel.on[axis]);
      bytes += pixel.on[axis] * pixel_strides[axis];
    }
    return bytes;
  }
};

struct Epilogue {
  Parameter weight, bias;
  Modulation scale, shift;
  Divisor height, width;
};

// One thread's part of the epilogue, for one tile.
class Finisher {
 public:
  float weights[kHeld][kChannels], biases[kHeld][kChannels];

  GPURT_INLINE Finisher(const Epilogue& epilogue, const Thread& thread)
      : epilogue_(epilogue),
        scale_(epilogue.scale.first<Scale>(thread)),
        shift_(epilogue.shift.first<Shift>(thread)) {
    for_each_channel(thread, [&](int held, int c, int channel) {
      weights[held][c] = epilogue.weight.read(channel, 1);
      biases[held][c] = epilogue.bias.read(channel, 0);
    });
    if (!kReadsScale && epilogue.scale.values.data) {
      for_each_channel(thread, [&, start = epilogue.scale.start(thread)](int held, int c, int channel) {
        float scale = epilogue.scale.values.read(channel, 1, start);
        weights[held][c] *= scale, biases[held][c] *= scale;
      });
    }
    if (!kReadsShift && epilogue.shift.values.data) {
      for_each_channel(thread, [&, start = epilogue.shift.start(thread)](int held, int c, int channel) {
        biases[held][c] += epilogue.shift.values.read(channel, 0, start);
      });
    }
  }

  struct Modulations {
    Fragment<Scale> scale;
    Fragment<Shift> shift;
  };

  GPURT_INLINE Modulations read(const Step& step) const {
    Modulations found;
    for_each_access(step, [&](int i, int held) GPURT_INLINED {
      Coordinates pixel = {{step.pixel<u32>(i)}};
      pixel.on[2] = epilogue_.width.divide(pixel.on[0]);
      pixel.on[1] = epilogue_.height.divide(pixel.on[0]);
      const Modulation &scale = epilogue_.scale, &shift = epilogue_.shift;
      i64 further = held * step.thread.tiling.across * kChannels;
      i64 to_scale = scale.offset(pixel), to_shift = kAreAlike ? to_scale : shift.offset(pixel);
      if (kReadsScale) found.scale.accesses[i][held] = load(moved(scale_ + further * scale.values.stride, to_scale));
      if (kReadsShift) found.shift.accesses[i][held] = load(moved(shift_ + further * shift.values.stride, to_shift));
    });
    return found;
  }

  GPURT_INLINE float finish(float normalised, const Modulations& modulations, int i, int held, int element) const {
    int c = element % kChannels;
    float z = fmaf(normalised, weights[held][c], kBiased ? biases[held][c] : 0);
    if (kReadsScale) z *= modulations.scale(i, held, element);
    if (kReadsShift) z += modulations.shift(i, held, element);
    return activated(z);
  }

 private:
  const Epilogue& epilogue_;
  const Scale* scale_;
  const Shift* shift_;
};

}  // namespace gpurt
