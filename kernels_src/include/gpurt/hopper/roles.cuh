// The skeleton of a persistent, warp-specialised kernel. One producer warp schedules tiles and fills the pipeline by
// TMA, three helper warps copy what TMA cannot, and two consumer warpgroups multiply and store.
#pragma once

#include "gpurt/hopper/work_queue.cuh"

namespace gpurt::hopper {

constexpr int kHelperWarps = 3, kHelperThreads = kHelperWarps * kWarpSize;
constexpr int kBlockThreads = (1 + kConsumers) * kWarpgroupThreads;
#ifdef GPURT_RESIDENT
constexpr int kResident = GPURT_RESIDENT;  // blocks on a multiprocessor
#else
constexpr int kResident = 1;
#endif

GPURT_INLINE int helper_thread() { return threadIdx.x - kWarpSize; }

// Hides a value's origin from the compiler, which would otherwise recompute it at each use. That matters in a producer
// or helper warp, which runs alone and so pays the full latency of every instruction.
template <class T>
GPURT_INLINE T opaque(T value) { return shuffle(value, lane_index()); }

// Runs each role on its own warps. The consumers get kRegisters each, and the others what is left. Two blocks
// that share a multiprocessor have only one useful way to divide theirs.
template <int kRegisters, class Produce, class Help, class Consume>
GPURT_INLINE void dispatch_roles(Produce produce, Help help, Consume consume) {
  if (int warpgroup = warpgroup_index(); warpgroup > 0) {
    grow_registers<kResident == 1 ? kRegisters : 96>();
    consume(warpgroup - 1);
  } else {
    shrink_registers<kResident == 1 ? 504 - kConsumers * kRegisters : 48>();
    if (shuffle(warp_index(), 0) == 0) {
      produce();
    } else {
      help();
    }
  }
}

// Keeps a shared-memory address in a register. Without the shuffle, the compiler would derive it again from a slow
// special register at every stage.
template <class T>
GPURT_INLINE T& held_in_register(T& in_shared) {
  return *static_cast<T*>(__cvta_shared_to_generic(shuffle(shared_address(&in_shared), 0)));
}

// A block's shared memory.
template <class Pipeline, class Tile, class Results>
struct Block {
  static constexpr int kCluster = Pipeline::kCluster;
  using Tiles = Mailbox<Tile, Pipeline::kStages, kCluster>;

  Pipeline pipeline;
  Results results;
  Tiles tiles;

  static GPURT_INLINE int rank() { return blockIdx.x % kCluster; }

  template <int kRegisters, class Produce, class Help, class Consume>
  GPURT_INLINE void run(Produce produce, Help help, Consume consume) {
    if (threadIdx.x == 0) pipeline.init(), tiles.init();
    publish_barriers<kCluster>();
    dispatch_roles<kRegisters>(produce, help, [&](int warpgroup) GPURT_INLINED {
      consume(typename Pipeline::Consumer{held_in_register(pipeline), warpgroup});
    });
    if constexpr (kCluster > 1) sync_cluster();  // a block must not exit while its neighbour may still signal it
  }

  // The producer warp's loop. loader_of(tile) returns an object with steps(), bytes() per step, and load(stage, step,
  // full).
  template <class Schedule, class LoaderOf>
  GPURT_INLINE void produce(Schedule schedule, TileCounter& tile_counter, LoaderOf loader_of) {
    typename Pipeline::Producer producer{pipeline};
    typename Tiles::Position position;
    bool leads = rank() == 0;
    u32 clusters = gridDim.x / kCluster, index = blockIdx.x / kCluster;

    for (;;) {
      if (leads) {
        Tile found = schedule.find(index);
        if (elect_one()) tiles.post(position, found);
      }
      Tile tile = tiles.receive(position);
      if (!tile.exists()) break;
      u32 taken = 0;
      auto loader = loader_of(tile);
      if (elect_one()) {
        // Fetch the next tile's index late enough to balance the load, but early enough to hide the atomic's latency.
        int steps = loader.steps(), early_steps = larger(steps - Pipeline::kStages, 0);
        load_steps(producer, loader, 0, early_steps);
        if (leads) taken = tile_counter.fetch_next();
        load_steps(producer, loader, early_steps, steps);
      }
      index = clusters + __reduce_max_sync(~0u, taken);  // each cluster began with the tile of its own index
    }
    if (leads && elect_one()) tile_counter.finish(clusters);
  }

  // The tile loop of the consumers and helpers. A helper that uses it must arrive on every stage. Otherwise the
  // producer could run ahead and overwrite a tile that the helper has not yet read.
  template <class Visit>
  GPURT_INLINE void for_each_tile(Visit visit) {
    typename Tiles::Position position;
    for (Tile tile; (tile = tiles.receive(position)).exists();) visit(tile);
  }

  // The helper warps' loop. copier_of(tile) returns an object whose copy(stage, step) starts this thread's copies. It
  // must neither divide nor wait for a load, or it would be the kernel's bottleneck.
  template <class CopierOf>
  GPURT_INLINE void help(int steps, CopierOf copier_of) {
    help_unevenly([&](Tile) { return steps; }, copier_of);
  }

  // The same, for tiles that differ in their steps.
  template <class StepsOf, class CopierOf>
  GPURT_INLINE void help_unevenly(StepsOf steps_of, CopierOf copier_of) {
    typename Pipeline::Producer producer{pipeline};
    for_each_tile([&](Tile tile) GPURT_INLINED {
      auto copier = copier_of(tile);
#pragma unroll 1
      for (int step = 0, steps = steps_of(tile); step < steps; ++step) {
        producer.fill([&](auto& stage, Barrier& full) GPURT_INLINED {
          copier.copy(stage, step);
          full.arrive_after_copies();
        });
      }
    });
  }

 private:
  template <class Loader>
  static GPURT_INLINE void load_steps(typename Pipeline::Producer& producer, const Loader& loader, int step, int end) {
#pragma unroll 1
    for (; step < end; ++step) {
      producer.fill([&](auto& stage, Barrier& full) {
        full.arrive_expect_tx(loader.bytes());
        loader.load(stage, step, full);
      });
    }
  }
};

}  // namespace gpurt::hopper

#define GPURT_PERSISTENT(cluster) \
  extern "C" __global__ void __cluster_dims__(cluster) \
      __launch_bounds__(gpurt::hopper::kBlockThreads, gpurt::hopper::kResident)
