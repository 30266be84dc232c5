// rms_norm. A step's part of x waits in registers while its squares are added up, so x is read once.
#include "norm/epilogue.cuh"
#include "norm/pixel_sums.cuh"
#include "norm/read_ahead.cuh"

using namespace gpurt;

GPURT_TILED rms_forward(Tiling tiling, Tensor<Y> y, Tensor<float> kept, Tensor<const X> x, PixelSums pixel_sums,
                        Epilogue epilogue, float eps) {
  float share = 1.0f / tiling.channels;
  for_each_tile<kOrder>(tiling, [&](const Thread& thread) GPURT_INLINED {
    Finisher finisher(epilogue, thread);
    StepReader<X> xs(x, thread);
    Writer<Y> ys(y, thread);
    Writer<float> all_rstds(kept, thread);
    for_each_step<kOrder>(thread, [&](const Step& step) GPURT_INLINED {
      Fragment<X> values = xs.read(step);
      auto modulations = finisher.read(step);
      if (kChannelsLast) xs.prefetch_after(step);  // With the channels first it costs more than it gains.
      PerPixel squares = {}, rstds;
      for_each_element(step, [&](int i, int held, int e) {
        squares(i, e) += values(i, held, e) * values(i, held, e);
      });
      pixel_sums.complete(squares, step);
      if (kPass == Pass::first) return;

#pragma unroll
      for (int i = 0; i < kStepPixels; ++i) rstds.items[i] = fast_rsqrt(fmaf(squares.items[i], share, eps));
      ys.write(step, [&](int i, int held, int e) {
        return finisher.finish(values(i, held, e) * rstds(i, e), modulations, i, held, e);
      });
      if (kept.data && thread.channel() == 0) {
        auto at = all_rstds.addresses(step);
        for_each_pixel(rstds, step, [&](float rstd, int i, int e) { at.of[i][0][e] = rstd; });
      }
    });
  });
}
