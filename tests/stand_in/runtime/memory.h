// Device memory, pools, pinned memory, copies and fills.
#pragma once

#include <sys/mman.h>

#include <cstring>

#include "streams.h"

constexpr size_t kPoisonedBytes = 4 << 20;  // larger blocks stay untouched, and so cost nothing
constexpr size_t kStagingBytes = 1 << 20;

struct Block {
  char* start;
  size_t size, mapped_size;  // they differ once an allocator on top of hipMalloc has said how much is in use
  int device;
  enum Kind { pinned, plain, pooled, variable } kind;
  struct Pool* pool;
  std::set<StreamPtr> safe_streams;  // those to which its pool would give it before its free has run
  WorkPtr freeing;

  bool is_live() const { return !freeing; }
  bool is_reachable_from(int user) const { return is_live() && (kind == pinned || device == user); }
};

struct Pool {
  int device;
  uint64_t release_threshold = 0;
  std::multimap<size_t, Block*> spare;  // by size
};

inline auto& blocks = immortal<std::map<const char*, Block>>();
inline auto& pools = immortal<Handles<Pool>>();

// The block that holds this address, freed or not. Null means pageable host memory.
inline Block* find_block(const void* address) {
  auto byte = static_cast<const char*>(address);
  auto above = blocks.upper_bound(byte);
  if (above == blocks.begin()) return nullptr;
  Block& block = std::prev(above)->second;
  return byte < block.start + block.size ? &block : nullptr;
}

// Stricter: AMD's accepts memory that has gone back to its pool.
inline void check_range(const void* address, size_t size) {
  Block* block = find_block(address);
  require(block && block->is_live(), invalid_value);
  require(size <= size_t(block->start + block->size - static_cast<const char*>(address)), invalid_value);
}

inline void poison(char* start, size_t size) {
  if (size <= kPoisonedBytes) {
    memset(start, 0xff, size);
  } else {
    madvise(start, size, MADV_DONTNEED);
  }
}

inline Block& map_block(size_t size, int device, Block::Kind kind, Pool* pool = nullptr) {
  require(size <= kMemoryBytes - (kind == Block::pinned ? 0 : devices[device].reserved_bytes), out_of_memory);
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(pages != MAP_FAILED, out_of_memory);
  char* start = static_cast<char*>(pages);
  poison(start, size);
  if (kind != Block::pinned) devices[device].reserved_bytes += size;
  return blocks[start] = {start, size, size, device, kind, pool};
}

inline void unmap_block(Block block) {
  if (block.kind != Block::pinned) devices[block.device].reserved_bytes -= block.mapped_size;
  munmap(block.start, block.mapped_size);
  blocks.erase(block.start);
}

// Stricter: AMD's frees take any kind of block.
inline Block& block_at(const void* address, Block::Kind kind) {
  Block* block = find_block(address);
  require(block && block->start == address && block->kind == kind, invalid_value);
  return *block;
}

// The block is dead at once for new work, and is poisoned after the stream's earlier work.
inline void free_in_order(Block& block, const StreamPtr& stream) {
  require(!is_capturing(stream), not_supported);
  require(block.is_live(), invalid_value);
  block.freeing = enqueue(stream, [start = block.start, size = block.size] { poison(start, size); });
}

// These are for hipMalloc and hipHostMalloc. A relaxed thread may call them beside any capture.
inline void allocate_now(void** out, size_t size, Block::Kind kind) {
  refuse_in_strict_captures();
  require(out, invalid_value);
  *out = size ? map_block(size, current_device, kind).start : nullptr;
}

inline void free_now(void* address, Block::Kind kind) {
  refuse_in_strict_captures();
  if (!address) return;
  Block& block = block_at(address, kind);
  wait_for_device(block.device);
  unmap_block(block);
}

// Gives back spare blocks whose frees have run, until at most `kept` bytes of them are left.
inline void trim(Pool& pool, size_t kept) {
  size_t held = 0;
  for (auto at = pool.spare.begin(); at != pool.spare.end();) {
    Block& block = *at->second;
    if (block.freeing->done && (held += block.size) > kept) {
      unmap_block(block);
      at = pool.spare.erase(at);
    } else {
      ++at;
    }
  }
}

// The latest block of this size that `stream` may have: one that it allocated or freed, or whose free has run.
// CUDA trusts only the stream that freed it. HIP trusts the one that allocated it too, and makes it wait for nothing.
inline Block* reuse(Pool& pool, size_t size, const StreamPtr& stream) {
  for (auto [first, at] = pool.spare.equal_range(size); at != first;) {
    Block* block = (--at)->second;
    if (!block->safe_streams.count(stream) && !block->freeing->done) continue;
    pool.spare.erase(at);
    block->freeing = nullptr;
    return block;
  }
  return nullptr;
}

EXPORTED Status hipMemPoolCreate(Handle* out, const PoolProperties* properties) {
  return call([&] {
    require(out && properties && properties->allocation_type == kAllocationPinned, invalid_value);
    require(properties->location_type == kLocationDevice && is_device(properties->location_id), invalid_value);
    *out = pools.add(std::make_shared<Pool>(Pool{properties->location_id}));
  });
}

EXPORTED Status hipMemPoolSetAttribute(Handle handle, int attribute, const uint64_t* value) {
  return call([&] {
    auto pool = pools.get(handle, invalid_value);
    require(value, invalid_value);
    require(attribute == kPoolReleaseThreshold, not_supported);
    pool->release_threshold = *value;
  });
}

EXPORTED Status hipMemPoolGetAttribute(Handle handle, int attribute, uint64_t* value) {
  return call([&] {
    auto pool = pools.get(handle, invalid_value);
    require(value, invalid_value);
    require(attribute == kPoolReservedNow || attribute == kPoolUsedNow, not_supported);
    *value = 0;
    for (auto& [start, block] : blocks) {
      if (block.pool == pool.get() && (attribute == kPoolReservedNow || block.is_live())) *value += block.size;
    }
  });
}

EXPORTED Status hipMemGetInfo(size_t* free, size_t* total) {
  return call([&] {
    require(free && total, invalid_value);
    *total = kMemoryBytes;
    *free = kMemoryBytes - devices[current_device].reserved_bytes;
  });
}

EXPORTED Status hipMemPoolTrimTo(Handle handle, size_t kept) {
  return call([&] { trim(*pools.get(handle, invalid_value), kept); });
}

EXPORTED Status hipMallocFromPoolAsync(void** out, size_t size, Handle handle, Handle stream_handle) {
  return call([&] {
    require(out, invalid_value);
    *out = nullptr;
    auto pool = pools.get(handle, invalid_value);
    StreamPtr stream = find_stream(stream_handle, invalid_handle);
    if (!size) return;
    require(!is_capturing(stream), not_supported);           // AMD's makes the memory the graph's
    require(pool->device == stream->device, invalid_device);  // stricter
    Block* block = reuse(*pool, size, stream);
    if (!block) {
      trim(*pool, pool->release_threshold);
      block = &map_block(size, pool->device, Block::pooled, pool.get());
    }
    block->safe_streams = {stream};
    *out = block->start;
  });
}

EXPORTED Status hipFreeAsync(void* address, Handle stream_handle) {
  return call([&] {
    StreamPtr stream = find_stream(stream_handle, invalid_handle);
    Block& block = block_at(address, Block::pooled);
    free_in_order(block, stream);
    block.safe_streams.insert(stream);
    block.pool->spare.emplace(block.size, &block);
  });
}

EXPORTED Status hipMalloc(void** out, size_t size) {
  return call([&] { allocate_now(out, size, Block::plain); });
}

EXPORTED Status hipFree(void* address) {
  return call([&] { free_now(address, Block::plain); });
}

EXPORTED Status hipHostMalloc(void** out, size_t size, unsigned /* flags */) {
  return call([&] { allocate_now(out, size, Block::pinned); });
}

EXPORTED Status hipHostFree(void* address) {
  return call([&] { free_now(address, Block::pinned); });
}

// These two are not HIP's; see annotations.py.
EXPORTED Status standInMarkUsed(void* address, size_t size) {
  return call([&] {
    Block& block = block_at(address, Block::plain);
    require(size <= block.mapped_size, invalid_value);
    block.size = size;
    block.freeing = nullptr;
  });
}

EXPORTED Status standInMarkIdle(void* address, Handle stream) {
  return call([&] { free_in_order(block_at(address, Block::plain), find_stream(stream)); });
}

EXPORTED Status hipPointerGetAttribute(int* out, int attribute, const void* address) {
  return call([&] {
    require(out && address, invalid_value);
    require(attribute == kPointerDeviceOrdinal, not_supported);
    check_range(address, 0);
    *out = find_block(address)->device;
  });
}

EXPORTED Status hipMemsetAsync(void* to, int value, size_t size, Handle stream_handle) {
  return call([&] {
    StreamPtr stream = find_stream(stream_handle);
    if (size) submit(stream, {[=] { check_range(to, size); }, [=] { memset(to, value, size); }});
  });
}

EXPORTED Status hipMemcpyAsync(char* to, const char* from, size_t size, unsigned kind, Handle stream_handle) {
  return call([&] {
    require(kind <= kMemcpyDefault, invalid_memcpy_direction);
    StreamPtr stream = find_stream(stream_handle);
    if (!size) return;
    require(to && from, invalid_value);
    bool to_pageable = !find_block(to), from_pageable = !find_block(from);
    Action check = [=] {
      if (!to_pageable) check_range(to, size);
      if (!from_pageable) check_range(from, size);
    };
    // Outside a capture, pageable memory is finished with on return: a small upload is staged, and the rest wait.
    bool must_finish = (to_pageable || from_pageable) && !is_capturing(stream);
    if (must_finish && !to_pageable && size <= kStagingBytes) {
      submit(stream, {check, [to, staged = std::string(from, size)] { staged.copy(to, staged.size()); }});
    } else {
      submit(stream, {check, [=] { memmove(to, from, size); }});
      if (must_finish) wait_for_stream(stream);
    }
  });
}

// Stricter: without peer access, AMD's copies through the host.
EXPORTED Status hipMemcpyPeerAsync(char* to, int to_device, const char* from, int from_device, size_t size,
                                   Handle stream_handle) {
  return call([&] {
    StreamPtr stream = find_stream(stream_handle);
    require(stream->device == to_device && devices[to_device].enabled_peers.count(from_device), invalid_device);
    Action check = [=] {
      check_range(to, size), check_range(from, size);
      require(find_block(to)->device == to_device && find_block(from)->device == from_device, invalid_device);
    };
    submit(stream, {check, [=] { memmove(to, from, size); }});
  });
}
