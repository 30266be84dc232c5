// Vectors with an entry for each channel. A thread reads them only once, so their types can wait until run time.
#pragma once

#include "gpurt/vendor/fast_math.cuh"

namespace gpurt {

enum class FloatType : int { bfloat16, float16, float32 };

struct Parameter {
  const void* data;  // It may be null.
  i64 stride;
  FloatType type;

  // There is no branch on the type, so that several calls' loads can overlap.
  GPURT_INLINE float read(int channel, float if_absent, i64 offset = 0) const {
    int wide = type == FloatType::float32;
    const u16* halves = static_cast<const u16*>(data) + (offset + channel * stride) * (1 + wide);
    u32 low = data ? halves[0] : 0, high = data ? halves[wide] : 0;
    float value = type == FloatType::float16 ? fast_widen(f16{u16(low)}) : bit_cast<float>(high << 16 | low * wide);
    return data ? value : if_absent;
  }
};

struct ParameterGradient {
  void* data;  // It may be null.
  FloatType type;

  GPURT_INLINE void write(int channel, float value) const {
    if (!data) return;
    if (type == FloatType::float32) {
      static_cast<float*>(data)[channel] = value;
    } else {
      static_cast<u16*>(data)[channel] = type == FloatType::float16 ? f16::round(value).bits : bf16::round(value).bits;
    }
  }
};

}  // namespace gpurt
