// The runtime's side of library_work.h.
#pragma once

#include "library_work.h"
#include "memory.h"

inline auto& latest_work_of = immortal<std::map<Handle, WorkPtr>>();  // by owner

inline bool follows(const WorkPtr& later, const WorkPtr& earlier) {
  std::set<Work*> seen;
  for (std::vector<Work*> open = {later.get()}; !open.empty();) {
    Work* work = open.back();
    open.pop_back();
    if (work == earlier.get()) return true;
    if (work->serial < earlier->serial || !seen.insert(work).second) continue;
    for (const WorkPtr& each : work->after) open.push_back(each.get());
  }
  return false;
}

// Stricter: a GPU faults only beyond the last mapped page.
inline void check_extents(const std::vector<Extent>& extents, int device) {
  for (auto [start, size] : extents) {
    if (!size) continue;
    Block* block = find_block(start);
    require(block && block->is_reachable_from(device), illegal_address);
    require(size <= size_t(block->start + block->size - static_cast<const char*>(start)), illegal_address);
  }
}

EXPORTED Status standInSubmit(const LibraryWork& work) {
  return call([&] {
    StreamPtr stream = find_stream(work.stream);
    int device = current_device;
    require(stream->device == device, invalid_device);
    Operation operation = {[extents = work.extents, device] { check_extents(extents, device); }, work.run};
    if (is_capturing(stream)) return submit(stream, operation);  // where a graph will run is not known
    WorkPtr& latest = latest_work_of[work.owner];
    require(!is_pending(latest) || follows(enqueue(stream), latest), illegal_state);
    submit(stream, operation);
    latest = stream->tail;
  });
}

EXPORTED Status standInAllocate(bool cleared) {
  return call([&] {
    refuse_in_strict_captures();
    if (cleared) refuse_in_captures([](const Capture&) { return true; });  // in any mode, and on any device
  });
}
