// The gradient of rms_norm, and each tile's sums for dweight and dbias. With g = dz * weight, and the mean over a
// pixel's channels, dx = rstd * (g - normalised * mean(g * normalised)).
#include "norm/activation.cuh"
#include "norm/channel_sums.cuh"
#include "norm/parameters.cuh"
#include "norm/pixel_sums.cuh"
#include "norm/read_ahead.cuh"

using namespace gpurt;
using Y = GPURT_Y;

constexpr bool kBiased = GPURT_BIASED;

GPURT_TILED rms_backward(Tiling tiling, Tensor<X> dx, Tensor<const Y> dy, Tensor<const X> x, Tensor<const float> kept,
                         GradientSums* by_channel, PixelSums pixel_sums, Parameter weight, Parameter bias) {
  float share = 1.0f / tiling.channels;
  for_each_tile<kOrder>(tiling, [&](const Thread& thread) GPURT_INLINED {
    float weights[kHeld][kChannels], biases[kHeld][kChannels];
    for_each_channel(thread, [&](int held, int c, int channel) {
      weights[held][c] = weight.read(channel, 1);
      biases[held][c] = kBiased ? bias.read(channel, 0) : 0;
    });

    GradientSums own[kHeld][kChannels] = {};
    StepReader<X, 0, 2> xs(x, thread);
    StepReader<Y, 1, 2> dys(dy, thread);
    Writer<X> dxs(dx, thread);
    Reader<float> all_rstds(kept, thread);
    for_each_step<kOrder>(thread, [&](const Step& step) GPURT_INLINED {
      PerPixel rstds = {}, products = {};
      auto at = all_rstds.addresses(step);
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        using Run = Vector<float, kPixels>;
        if (step.has(i)) reinterpret_cast<Run&>(rstds(i, 0)) = *reinterpret_cast<const Run*>(at.of[i][0]);
      }
      Fragment<X> values = xs.read(step);
      Fragment<Y> gradients = dys.read(step);
      if (!kShortRows) xs.prefetch_after(step), dys.prefetch_after(step);

      float g[kDepth][kHeld][kRun];
      for_each_element(step, [&](int i, int held, int e) GPURT_INLINED {
        int c = e % kChannels;
        float normalised = values(i, held, e) * rstds(i, e);
        float dz = before_activation(fmaf(normalised, weights[held][c], biases[held][c]), gradients(i, held, e));
        if (kBiased) own[held][c].plain += dz;
        own[held][c].weighted += dz * normalised;
        g[i][held][e] = dz * weights[held][c];
        products(i, e) += g[i][held][e] * normalised;
      });
      pixel_sums.complete(products, step);
      if (kPass == Pass::first) return;

      dxs.write(step, [&](int i, int held, int e) {
        return rstds(i, e) * fmaf(values(i, held, e), -share * products(i, e) * rstds(i, e), g[i][held][e]);
      });
    });

    if (kPass == Pass::first || !by_channel) return;
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      ChannelSums<GradientSums>(thread, held, [&](int c) { return own[held][c]; }).write_by_channel(by_channel);
    }
  });
}
