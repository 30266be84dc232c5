// The gradient of an expert's weights on Hopper. It gathers one operand's rows, which are its k, from the tokens' own.
#include "moe/tokens.cuh"
#include "ragged_dot/hopper_gradient.cuh"

constexpr bool kGathersLhs = GPURT_GATHERS_LHS;
static_assert(!kGathersLhs || kCluster == 1, "threads cannot multicast");

class TokenCopier {
  static constexpr int kEach = ceil_div(kDepth, kRowStep), kBoxes = (kGathersLhs ? kRows : kColumns) / kBoxWidth;

 public:
  GPURT_INLINE TokenCopier(const Problem& problem, const Tokens& tokens, GradientTile tile)
      : tokens_(tokens), next_slot_(tile.first_k - padding_of(tile) + copied_row(0)), end_(tile.first_k + tile.depth) {
    OutputTile out_tile = problem.out_tile(tile);
    int first = (kGathersLhs ? out_tile.row : out_tile.column) + copied_chunk() * kPerChunk<In>;
    x_ = opaque(u64(tokens.x + first / kPerChunk<In>)), left_ = opaque((kGathersLhs ? problem.m : problem.n) - first);
    read_tokens(tile.first_k);
  }

  GPURT_INLINE void copy(Stage& stage, int) {
    u32 boxes = kGathersLhs ? shared_address(&stage.b) : shared_address(&stage.a);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (i + 1 == kEach && copied_row(i) >= kDepth) break;
      u32 start = of_row_[i] < 0 ? kNoRow : of_row_[i] * u32(tokens_.row_chunks);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        u32 to = places_.at(boxes + box * sizeof(Box<kDepth>), i);
        gather_chunk(to, x_ + box * kSwizzleBytes, start, left_ > box * kBoxWidth);
      }
    }
    read_tokens(0);
  }

 private:
  // Reads those of the next stage, a stage early to hide the latency. The padding's are -1.
  GPURT_INLINE void read_tokens(int begin) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      int slot = next_slot_ + i * kRowStep;
      of_row_[i] = slot >= begin && slot < end_ ? tokens_.of_slot[slot] : -1;
    }
    next_slot_ += kDepth;
  }

  const Tokens& tokens_;
  CopiedPlaces places_;
  u64 x_;
  int left_, next_slot_, end_, of_row_[kEach];
};

GPURT_PERSISTENT(kCluster)
ragged_dot(const __grid_constant__ Tokens tokens, const __grid_constant__ TensorMap other,
           const __grid_constant__ TensorMap out, const __grid_constant__ Problem problem) {
  auto& block = shared_memory<SharedWith<kHelperThreads>>();
  if (threadIdx.x == 0) prefetch(other);

  auto produce = [&] {
    block.produce(problem.schedule(), *problem.tile_counter, [&](GradientTile tile) {
      return Loader<!kGathersLhs, kGathersLhs>{other, other, tile, problem.out_tile(tile)};
    });
  };
  auto help = [&] {
    block.help_unevenly([](GradientTile tile) { return steps_of(tile); },
                        [&](GradientTile tile) { return TokenCopier(problem, tokens, tile); });
  };
  block.run<232>(produce, help, [&](auto consumer) GPURT_INLINED { multiply_tiles(block, consumer, problem, out); });
}
