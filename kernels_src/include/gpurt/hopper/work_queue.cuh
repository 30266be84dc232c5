// Dynamic tile scheduling for a persistent grid. Tiles differ in cost, so each goes to the first cluster that is free.
#pragma once

#include "gpurt/hopper/pipeline.cuh"

namespace gpurt::hopper {

// An atomic counter in global memory. It must be zero before a launch, and the last cluster to finish resets it.
struct TileCounter {
  u32 taken, clusters_done;

  GPURT_INLINE u32 fetch_next() { return atomicAdd(&taken, 1); }

  GPURT_INLINE void finish(u32 clusters) {
    if (atomicInc(&clusters_done, clusters - 1) == clusters - 1) taken = 0;
  }
};

// Broadcasts each tile from the cluster's leader to all the cluster's warps. A slot needs no "empty" barrier: every
// tile uses at least one pipeline stage, so the leader is never more than kLead tiles ahead of a reader.
template <class Tile, int kLead, int kCluster>
struct Mailbox {
  static_assert(sizeof(Tile) == kChunkBytes && alignof(Tile) == kChunkBytes);
  static constexpr int kSlots = kLead + 1;
  using Position = PipelineState<kSlots>;

  Tile tiles[kSlots];
  Barrier posted[kSlots];

  GPURT_INLINE void init() {
    for (Barrier& barrier : posted) barrier.init(1);
  }

  // One thread of the leader calls this, with the position at which it will next receive.
  GPURT_INLINE void post(Position at, Tile tile) {
    if constexpr (kCluster == 1) {
      tiles[at.slot] = tile;
      posted[at.slot].arrive();
    } else {
      Chunk<u32> words = bit_cast<Chunk<u32>>(tile);
      for (int rank = 0; rank < kCluster; ++rank) {
        posted[at.slot].arrive_remote_expect_tx(rank, sizeof(Tile));
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
                     :: "r"(remote_address(&tiles[at.slot], rank)), "r"(words.items[0]), "r"(words.items[1]),
                        "r"(words.items[2]), "r"(words.items[3]), "r"(remote_address(&posted[at.slot], rank))
                     : "memory");
      }
    }
  }

  // A whole warp calls this together.
  GPURT_INLINE Tile receive(Position& at) {
    posted[at.slot].wait(at.parity);
    Chunk<u32> words = bit_cast<Chunk<u32>>(tiles[at.slot]);
    at.advance();
#pragma unroll
    for (u32& word : words.items) word = shuffle(word, 0);  // so that branches on it are known to be uniform
    return bit_cast<Tile>(words);
  }
};

}  // namespace gpurt::hopper
