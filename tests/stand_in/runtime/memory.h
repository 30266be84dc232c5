// Pools, pinned memory, copies and fills.
#pragma once

#include <sys/mman.h>

#include <cstring>

#include "streams.h"

constexpr size_t kPoisonedBytes = 4 << 20;  // larger blocks stay untouched, and so cost nothing
constexpr size_t kStagingBytes = 1 << 20;

struct Block {
  char* start;
  size_t size;
  int device;
  struct Pool* pool;  // null for pinned host memory
  StreamPtr freed_on;
  WorkPtr freeing;

  bool is_live() const { return !freeing; }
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

inline Block& map_block(size_t size, int device, Pool* pool) {
  require(size <= kMemoryBytes - (pool ? devices[device].reserved_bytes : 0), out_of_memory);
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(pages != MAP_FAILED, out_of_memory);
  char* start = static_cast<char*>(pages);
  poison(start, size);
  if (pool) devices[device].reserved_bytes += size;
  return blocks[start] = {start, size, device, pool};
}

inline void unmap_block(Block block) {
  if (block.pool) devices[block.device].reserved_bytes -= block.size;
  munmap(block.start, block.size);
  blocks.erase(block.start);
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

// The latest block of this size that `stream` may have: one that it freed itself, or whose free has run.
inline Block* reuse(Pool& pool, size_t size, const StreamPtr& stream) {
  for (auto [first, at] = pool.spare.equal_range(size); at != first;) {
    Block* block = (--at)->second;
    if (block->freed_on != stream && !block->freeing->done) continue;
    pool.spare.erase(at);
    block->freed_on = nullptr;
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
      block = &map_block(size, pool->device, pool.get());
    }
    *out = block->start;
  });
}

EXPORTED Status hipFreeAsync(void* address, Handle stream_handle) {
  return call([&] {
    require(address, invalid_value);
    StreamPtr stream = find_stream(stream_handle, invalid_handle);
    require(!is_capturing(stream), not_supported);
    Block* block = find_block(address);
    require(block && block->start == address && block->pool && block->is_live(), invalid_value);
    block->freed_on = stream;
    block->freeing = enqueue(stream, [block] { poison(block->start, block->size); });
    block->pool->spare.emplace(block->size, block);
  });
}

EXPORTED Status hipHostMalloc(void** out, size_t size, unsigned /* flags */) {
  return call([&] {
    refuse_in_strict_captures();
    require(out, invalid_value);
    *out = size ? map_block(size, current_device, nullptr).start : nullptr;
  });
}

EXPORTED Status hipHostFree(void* address) {
  return call([&] {
    refuse_in_strict_captures();
    if (!address) return;
    Block* block = find_block(address);
    require(block && block->start == address && !block->pool, invalid_value);
    wait_for_device(block->device);
    unmap_block(*block);
  });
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
