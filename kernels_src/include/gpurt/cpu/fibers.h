// Runs a grid on one host thread: block after block, with a fiber for each of a block's threads.
//
// A warp runs as far as it can before the next one starts, which is the order most likely to show a
// missing barrier. Some show in one direction only, so 64-lane builds run the threads backwards.
#pragma once

#include <setjmp.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

struct dim3 {
  unsigned x = 1, y = 1, z = 1;
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = GPURT_CPU;

namespace gpurt_cpu {

using Lanes = unsigned long long;

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 << 10;
constexpr bool kBackwards = warpSize == 64;

alignas(1024) inline unsigned char dynamic_shared[GPURT_CPU_SHARED_BYTES];

// The value that a lane contributes to a warp-wide operation.
struct alignas(16) Offer {
  unsigned char bytes[64];
};

struct Fiber {
  enum State { ready, at_barrier, in_exchange, finished } state;
  dim3 index;
  Lanes partners;  // the lanes of its latest exchange
  Offer offered, published;
  jmp_buf resume;
};

inline Fiber fibers[kMaxThreads];
inline Fiber* current;
inline int thread_count;
inline jmp_buf scheduler;
inline const char* failure;
inline void (*body)(void**);
inline void** arguments;

inline int thread_rank() { return current - fibers; }

// Unlike swapcontext, _setjmp and _longjmp make no system call.
__attribute__((noinline)) inline void suspend(Fiber::State state) {
  current->state = state;
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) inline void resume(Fiber& fiber) {
  current = &fiber;
  threadIdx = fiber.index;
  if (!_setjmp(scheduler)) _longjmp(fiber.resume, 1);
}

// Ends the launch with an error.
[[noreturn]] inline void fail(const char* reason) {
  failure = reason;
  for (;;) suspend(Fiber::finished);
}

// Waits for the given lanes of this warp, after which each can read the others' `offer_of`.
template <class T>
Lanes exchange(Lanes lanes, const T& offer) {
  static_assert(sizeof(T) <= sizeof(Offer));
  memcpy(&current->offered, &offer, sizeof(T));
  current->partners = lanes;
  suspend(Fiber::in_exchange);
  return current->partners;
}

template <class T>
T offer_of(int lane) {
  T offer;
  memcpy(&offer, &(current - thread_rank() % warpSize)[lane].published, sizeof(T));
  return offer;
}

// Completes every exchange that all its unfinished partners have reached.
inline bool complete_exchanges(Fiber* warp, int lanes) {
  auto lanes_where = [&](auto holds) {
    Lanes found = 0;
    for (int lane = 0; lane < lanes; ++lane) found |= Lanes(holds(warp[lane])) << lane;
    return found;
  };
  Lanes living = lanes_where([](Fiber& fiber) { return fiber.state != Fiber::finished; });
  bool released = false;
  for (int first = 0; first < lanes; ++first) {
    if (warp[first].state != Fiber::in_exchange) continue;
    Lanes asked = warp[first].partners;
    Lanes arrived =
        lanes_where([&](Fiber& fiber) { return fiber.state == Fiber::in_exchange && fiber.partners == asked; });
    if (asked & living & ~arrived) continue;
    for (int lane = first; lane < lanes; ++lane) {
      if (!(arrived >> lane & 1)) continue;
      warp[lane].partners = arrived;
      warp[lane].published = warp[lane].offered;
      warp[lane].state = Fiber::ready;
    }
    released = true;
  }
  return released;
}

inline int in_order(int i, int count) { return kBackwards ? count - 1 - i : i; }

inline void run_warp(int index) {
  Fiber* warp = fibers + index * warpSize;
  int lanes = thread_count - index * warpSize < warpSize ? thread_count - index * warpSize : warpSize;
  do {
    for (int i = 0; i < lanes && !failure; ++i) {
      if (Fiber& fiber = warp[in_order(i, lanes)]; fiber.state == Fiber::ready) resume(fiber);
    }
  } while (!failure && complete_exchanges(warp, lanes));
}

inline void run_block(unsigned shared_bytes) {
  memset(dynamic_shared, 0xff, shared_bytes);  // NaN in every float type but fnuz
  for (int i = 0; i < thread_count; ++i) fibers[i].state = Fiber::ready;
  int warps = (thread_count + warpSize - 1) / warpSize;
  for (bool running = true; running && !failure;) {
    for (int i = 0; i < warps; ++i) run_warp(in_order(i, warps));
    running = false;
    for (int i = 0; i < thread_count && !failure; ++i) {
      if (fibers[i].state == Fiber::in_exchange) {
        failure = "a warp-wide operation waits for a lane that is at a barrier";
      }
      if (fibers[i].state != Fiber::at_barrier) continue;
      fibers[i].state = Fiber::ready;
      running = true;
    }
  }
}

inline void fiber_main() {
  for (;;) {
    suspend(Fiber::finished);
    body(arguments);
  }
}

__attribute__((noinline)) inline void start(Fiber& fiber, ucontext_t& context, char* stack) {
  context.uc_stack = {stack, 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  current = &fiber;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// `shape` is the grid, the block and the bytes of shared memory. Returns what went wrong, or null.
inline const char* launch(void (*kernel)(void**), const unsigned* shape, void** values) {
  gridDim = {shape[0], shape[1], shape[2]};
  blockDim = {shape[3], shape[4], shape[5]};
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  body = kernel, arguments = values, failure = nullptr;

  size_t bytes = thread_count * kStackBytes;
  void* stacks = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stacks == MAP_FAILED) return "no memory is left for the threads' stacks";
  ucontext_t context;
  getcontext(&context);
  for (unsigned i = 0; i < unsigned(thread_count); ++i) {
    fibers[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
    start(fibers[i], context, static_cast<char*>(stacks) + i * kStackBytes);
  }
  for (unsigned z = 0; z < gridDim.z; ++z) {
    for (unsigned y = 0; y < gridDim.y; ++y) {
      for (unsigned x = 0; x < gridDim.x && !failure; ++x) {
        blockIdx = {x, y, z};
        run_block(shape[6]);
      }
    }
  }
  munmap(stacks, bytes);
  return failure;
}

// Calls a kernel with one argument from each of `values`.
template <class Kernel, class... Done>
void apply(void (*)(), Kernel kernel, void**, Done&... done) { kernel(done...); }

template <class Next, class... Rest, class Kernel, class... Done>
void apply(void (*)(Next, Rest...), Kernel kernel, void** values, Done&... done) {
  alignas(Next) unsigned char next[sizeof(Next)];
  memcpy(next, *values, sizeof(Next));
  apply(static_cast<void (*)(Rest...)>(nullptr), kernel, values + 1, done..., *reinterpret_cast<Next*>(next));
}

}  // namespace gpurt_cpu

#define GPURT_ENTRY_POINT(symbol, ...)                                                                 \
  extern "C" __attribute__((visibility("default"))) const char* gpurt_launch_##symbol(                 \
      const unsigned* gpurt_shape, void** gpurt_values) {                                              \
    return gpurt_cpu::launch([](void** gpurt_all) { gpurt_cpu::apply(__VA_ARGS__, __VA_ARGS__, gpurt_all); }, \
                             gpurt_shape, gpurt_values);                                               \
  }
