// The frame of a persistent kernel. One warp finds tiles and feeds the ring by TMA, three helper warps
// do what TMA cannot, and two warpgroups multiply and store.
#pragma once

#include "gpurt/hopper/work_queue.cuh"

namespace gpurt::hopper {

constexpr int kHelperWarps = 3, kHelperThreads = kHelperWarps * kWarpSize;
constexpr int kBlockThreads = (1 + kConsumers) * kWarpgroupThreads;

GPURT_INLINE int helper_thread() { return threadIdx.x - kWarpSize; }

// Stops the compiler from working a value out again at each use. A lone warp pays the full latency of every
// instruction.
template <class T>
GPURT_INLINE T opaque(T value) { return shuffle(value, lane_index()); }

// Runs each role on its own warps. The consumers get kRegisters each, and the others what is left.
template <int kRegisters, class Produce, class Help, class Consume>
GPURT_INLINE void take_roles(Produce produce, Help help, Consume consume) {
  if (int warpgroup = warpgroup_index(); warpgroup > 0) {
    grow_registers<kRegisters>();
    consume(warpgroup - 1);
  } else {
    shrink_registers<504 - kConsumers * kRegisters>();
    if (shuffle(warp_index(), 0) == 0) {
      produce();
    } else {
      help();
    }
  }
}

// Through a shuffle, or the compiler would derive the address from a slow special register at every stage.
template <class T>
GPURT_INLINE T& held_in_register(T& in_shared) {
  return *static_cast<T*>(__cvta_shared_to_generic(shuffle(shared_address(&in_shared), 0)));
}

// A block's shared memory.
template <class Ring, class Tile, class Results>
struct Block {
  static constexpr int kCluster = Ring::kCluster;
  using Tiles = Mailbox<Tile, Ring::kStages, kCluster>;

  Ring ring;
  Results results;
  Tiles tiles;

  static GPURT_INLINE int rank() { return blockIdx.x % kCluster; }

  template <int kRegisters, class Produce, class Help, class Consume>
  GPURT_INLINE void run(Produce produce, Help help, Consume consume) {
    if (threadIdx.x == 0) ring.init(), tiles.init();
    publish_barriers<kCluster>();
    take_roles<kRegisters>(produce, help, [&](int warpgroup) GPURT_INLINED {
      consume(typename Ring::Reader{held_in_register(ring), warpgroup});
    });
    if constexpr (kCluster > 1) sync_cluster();  // a block must outlive its neighbour's signals to it
  }

  // The producer's role. loader_of(tile) has steps(), the bytes() of each, and load(stage, step, full).
  template <class Schedule, class LoaderOf>
  GPURT_INLINE void produce(Schedule schedule, Tickets& tickets, LoaderOf loader_of) {
    typename Ring::Writer writer{ring};
    typename Tiles::Position position;
    bool leads = rank() == 0;
    u32 clusters = gridDim.x / kCluster, index = blockIdx.x / kCluster;

    for (;;) {
      if (leads) {
        Tile found = schedule.find(index);
        if (elected()) tiles.post(position, found);
      }
      Tile tile = tiles.receive(position);
      if (!tile.exists()) break;
      u32 ticket = 0;
      auto loader = loader_of(tile);
      if (elected()) {
        // The next ticket is taken late enough to balance the load, and early enough to hide its latency.
        int steps = loader.steps(), early_steps = larger(steps - Ring::kStages, 0);
        load_steps(writer, loader, 0, early_steps);
        if (leads) ticket = tickets.take();
        load_steps(writer, loader, early_steps, steps);
      }
      index = clusters + __reduce_max_sync(~0u, ticket);  // each cluster began with the tile of its own index
    }
    if (leads && elected()) tickets.leave(clusters);
  }

  // For the other roles. A helper that uses it must help to fill every stage, or it would be overtaken.
  template <class Visit>
  GPURT_INLINE void for_each_tile(Visit visit) {
    typename Tiles::Position position;
    for (Tile tile; (tile = tiles.receive(position)).exists();) visit(tile);
  }

 private:
  template <class Loader>
  static GPURT_INLINE void load_steps(typename Ring::Writer& writer, const Loader& loader, int step, int end) {
#pragma unroll 1
    for (; step < end; ++step) {
      writer.fill([&](auto& stage, Barrier& full) {
        full.arrive_expecting(loader.bytes());
        loader.load(stage, step, full);
      });
    }
  }
};

}  // namespace gpurt::hopper

#define GPURT_PERSISTENT(cluster) \
  extern "C" __global__ void __cluster_dims__(cluster) __launch_bounds__(gpurt::hopper::kBlockThreads, 1)
