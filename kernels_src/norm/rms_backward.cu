// The gradient of rms_norm, and each tile's sums for dweight and dbias. With g = dz * weight, and the mean over a
// pixel's channels, dx = rstd * (g - normalised * mean(g * normalised)).
#include "norm/activation.cuh"
#include "norm/channel_sums.cuh"
#include "norm/parameters.cuh"
#include "norm/pixel_sums.cuh"

using namespace gpurt;
using Y = GPURT_Y;

constexpr bool kBiased = GPURT_BIASED;

GPURT_TILED rms_backward(Tiling tiling, Tensor<X> dx, GradientSums* by_channel, Tensor<const Y> dy, Tensor<const X> x,
                         Rstds<const float> kept, PixelSums pixel_sums, Parameter weight, Parameter bias) {
  float share = 1.0f / tiling.channels;
  for_each_tile<kOrder>(tiling, [&](const Thread& thread) GPURT_INLINED {
    float weights[kHeld][kChannels], biases[kHeld][kChannels];
#pragma unroll
    for (int i = 0; i < kHeld * kChannels; ++i) {
      int held = i / kChannels, c = i % kChannels;
      weights[held][c] = weight.read(thread.clamped_channel(c, held), 1);
      biases[held][c] = kBiased ? bias.read(thread.clamped_channel(c, held), 0) : 0;
    }

    GradientSums own[kHeld][kChannels] = {};
    for_each_step<kOrder>(thread, [&](const Step& step) GPURT_INLINED {
      Fragment<X> values(x, thread, step);
      Fragment<Y> gradients(dy, thread, step);
      PerPixel rstds = {}, products = {};
      for_each_pixel(rstds, step, [&](float& rstd, i64 pixel) { rstd = kept.at(thread, pixel); });

      float g[kDepth][kHeld][kRun];
      for_each_element([&](int i, int held, int e) GPURT_INLINED {
        int c = e % kChannels;
        float normalised = values(i, held, e) * rstds(i, e);
        float dz = before_activation(fmaf(normalised, weights[held][c], biases[held][c]), gradients(i, held, e));
        if (kBiased) own[held][c].plain += dz;
        own[held][c].weighted += dz * normalised;
        g[i][held][e] = dz * weights[held][c];
        products(i, e) += g[i][held][e] * normalised;
      });
      pixel_sums.complete(products, thread, step);
      if (kPass == Pass::first) return;

      for_each_access(thread, step, [&](int i, int held) GPURT_INLINED {
        store(dx.at(thread, step, i, held), [&](int e) {
          return rstds(i, e) * fmaf(values(i, held, e), -share * products(i, e) * rstds(i, e), g[i][held][e]);
        });
      });
    });

    if (kPass == Pass::first || !by_channel) return;
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      ChannelSums<GradientSums>(thread, held, [&](int c) { return own[held][c]; }).write_by_channel(by_channel);
    }
  });
}
