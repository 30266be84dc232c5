// What follows the normalisation: activation((normalised * weight + bias) * scale + shift).
//
// A scale or shift that is the same for all of a sample's pixels is folded into the weight and the bias, and its type
// is then Folded. Any other is read beside x.
#pragma once

#include "gpurt/divisor.cuh"
#include "norm/activation.cuh"
#include "norm/parameters.cuh"
#include "norm/tiles.cuh"

namespace gpurt {

using Folded = u8;
using Y = GPURT_Y;
using Scale = GPURT_SCALE;
using Shift = GPURT_SHIFT;

constexpr bool kReadsScale = !is_same<Scale, Folded>, kReadsShift = !is_same<Shift, Folded>;
constexpr int kPixelAxes = 3;

struct Coordinates {
  u32 on[kPixelAxes];
};

// A scale or a shift. Each of its entries stands for `repeats` adjacent places on each of x's axes.
struct Modulation {
  Parameter values;
  i64 sample_stride, strides[kPixelAxes];
  int sample_repeats;
  Divisor repeats[kPixelAxes];

  GPURT_INLINE i64 start(const Thread& thread) const { return u64(thread.sample) / u32(sample_repeats) * sample_stride; }

  template <class T>
  GPURT_INLINE const T* at(i64 start, Coordinates pixel, int channel) const {
    const T* element = static_cast<const T*>(values.data) + start + channel * values.stride;
#pragma unroll
    for (int axis = 0; axis < kPixelAxes; ++axis) {
      repeats[axis].divide(pixel.on[axis]);
      element += pixel.on[axis] * strides[axis];
    }
    return element;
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
      : epilogue_(epilogue), scale_start_(epilogue.scale.start(thread)), shift_start_(epilogue.shift.start(thread)) {
#pragma unroll
    for (int i = 0; i < kHeld * kChannels; ++i) {
      int held = i / kChannels, c = i % kChannels, channel = thread.clamped_channel(c, held);
      float scale = kReadsScale ? 1 : epilogue.scale.values.read(channel, 1, scale_start_);
      float shift = kReadsShift ? 0 : epilogue.shift.values.read(channel, 0, shift_start_);
      weights[held][c] = epilogue.weight.read(channel, 1) * scale;
      biases[held][c] = fmaf(epilogue.bias.read(channel, 0), scale, shift);
    }
  }

  struct Modulations {
    Fragment<Scale> scale;
    Fragment<Shift> shift;
  };

  GPURT_INLINE Modulations read(const Thread& thread, const Step& step) const {
    Modulations found;
    for_each_access(thread, step, [&](int i, int held) GPURT_INLINED {
      Coordinates pixel = {{u32(step.pixel(i))}};
      pixel.on[2] = epilogue_.width.divide(pixel.on[0]);
      pixel.on[1] = epilogue_.height.divide(pixel.on[0]);
      int channel = thread.channel(held);
      if (kReadsScale) found.scale.accesses[i][held] = load(epilogue_.scale.at<Scale>(scale_start_, pixel, channel));
      if (kReadsShift) found.shift.accesses[i][held] = load(epilogue_.shift.at<Shift>(shift_start_, pixel, channel));
    });
    return found;
  }

  GPURT_INLINE float finish(float normalised, const Modulations& modulations, int i, int held, int element) const {
    int c = element % kChannels;
    float z = fmaf(normalised, weights[held][c], GPURT_BIASED ? biases[held][c] : 0);
    if (kReadsScale) z *= modulations.scale(i, held, element);
    if (kReadsShift) z += modulations.shift(i, held, element);
    return activated(z);
  }

 private:
  const Epilogue& epilogue_;
  i64 scale_start_, shift_start_;
};

}  // namespace gpurt
