// The second pass of group_norm, which writes the result.
#include "norm/epilogue.cuh"
#include "norm/groups.cuh"

using namespace gpurt;

GPURT_TILED group_forward(Tiling tiling, Tensor<Y> y, Tensor<const X> x, Groups groups, Epilogue epilogue) {
  for_each_tile<Order::reverse>(tiling, [&](const Thread& thread) GPURT_INLINED {
    Finisher finisher(epilogue, thread);
    float means[kChannels];  // Folding these into the biases would lose the digits that they share with x.
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      Statistics statistics = groups.statistics[groups.index(thread.sample, thread.clamped_channel(c))];
      means[c] = statistics.mean;
      finisher.weights[0][c] *= statistics.rstd;
    }
    Reader<X> xs(x, thread);
    Writer<Y> ys(y, thread);
    for_each_step<Order::reverse>(thread, [&](const Step& step) GPURT_INLINED {
      Fragment<X> values = xs.read(step);
      auto modulations = finisher.read(step);
      ys.write(step, [&](int i, int, int e) {
        return finisher.finish(values(i, 0, e) - means[e % kChannels], modulations, i, 0, e);
      });
    });
  });
}
