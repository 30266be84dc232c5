// Hands tiles of uneven cost to a persistent grid, each to whichever cluster is free first.
#pragma once

#include "gpurt/hopper/ring.cuh"

namespace gpurt::hopper {

// In global memory. Zero before a launch, and zero again after it.
struct Tickets {
  u32 taken, clusters_done;

  GPURT_INLINE u32 take() { return atomicAdd(&taken, 1); }

  GPURT_INLINE void leave(u32 clusters) {
    if (atomicInc(&clusters_done, clusters - 1) == clusters - 1) taken = 0;
  }
};

// Carries each tile from the cluster's leader to all its warps. A slot needs no "empty" barrier:
// every tile takes a stage, so the leader is never more than kLead tiles ahead of a reader.
template <class Tile, int kLead, int kCluster>
struct Mailbox {
  static_assert(sizeof(Tile) == kChunkBytes && alignof(Tile) == kChunkBytes);
  static constexpr int kSlots = kLead + 1;
  using Position = Turn<kSlots>;

  Tile tiles[kSlots];
  Barrier posted[kSlots];

  GPURT_INLINE void init() {
    for (Barrier& barrier : posted) barrier.init(1);
  }

  // Called by one thread of the leader, at the position from which it receives next.
  GPURT_INLINE void post(Position at, Tile tile) {
    if constexpr (kCluster == 1) {
      tiles[at.slot] = tile;
      posted[at.slot].arrive();
    } else {
      Chunk<u32> words = bit_cast<Chunk<u32>>(tile);
      for (int rank = 0; rank < kCluster; ++rank) {
        posted[at.slot].arrive_in_block_expecting(rank, sizeof(Tile));
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
                     :: "r"(address_in_block(&tiles[at.slot], rank)), "r"(words.items[0]), "r"(words.items[1]),
                        "r"(words.items[2]), "r"(words.items[3]), "r"(address_in_block(&posted[at.slot], rank))
                     : "memory");
      }
    }
  }

  // Called by a whole warp.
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
