// What every call shares: the lock, the way it fails, and handles.
#pragma once

#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "abi.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

// State that is never destroyed, since other threads and finalisers may call in while the process exits.
template <class T>
T& immortal() { return *new T(); }

inline std::mutex big_lock;  // kernels run under it too, because the shim's state is global
inline thread_local Status last_error = success;

inline void require(bool holds, Status otherwise) {
  if (!holds) throw otherwise;
}

inline bool devices_are_hidden() {
  static const char* visible = getenv("HIP_VISIBLE_DEVICES");
  static const bool hidden = visible && (std::string(visible).empty() || std::string(visible) == "-1");
  return hidden;
}

template <class Body>
Status call(Body body) {
  std::lock_guard guard(big_lock);
  try {
    require(!devices_are_hidden(), no_device);
    body();
    return success;
  } catch (Status status) {
    return last_error = status;
  }
}

inline Handle latest_handle = 0x10000;

// Stricter: no handle is issued twice, so a stale one is always noticed.
template <class T>
struct Handles {
  std::map<Handle, std::shared_ptr<T>> objects;

  Handle add(std::shared_ptr<T> object) {
    objects[latest_handle += 64] = std::move(object);
    return latest_handle;
  }

  std::shared_ptr<T> get(Handle handle, Status otherwise) const {
    auto found = objects.find(handle);
    require(found != objects.end(), otherwise);
    return found->second;
  }

  void remove(Handle handle, Status otherwise) { require(objects.erase(handle), otherwise); }
};

EXPORTED Status hipGetLastError() {
  Status status = last_error;
  last_error = success;
  return status;
}

EXPORTED const char* hipGetErrorString(Status status) {
  switch (status) {
    case success: return "no error";
    case invalid_value: return "invalid argument";
    case out_of_memory: return "out of memory";
    case invalid_configuration: return "the launch's shape is invalid";
    case invalid_memcpy_direction: return "no such direction of copy";
    case no_device: return "no device is visible";
    case invalid_device: return "no such device, or the wrong one";
    case invalid_image: return "not a code object";
    case no_binary_for_gpu: return "the code object is for another architecture";
    case invalid_handle: return "invalid handle";
    case illegal_state: return "not possible in the present state";
    case not_found: return "not found";
    case not_ready: return "the work has not finished";
    case illegal_address: return "a pointer is outside this device's live allocations";
    case peer_already_enabled: return "peer access is already enabled";
    case grid_too_large: return "the cooperative grid does not fit";
    case context_is_destroyed: return "the handle is unknown or destroyed";
    case launch_failure: return "a kernel failed, or exceeded its launch bounds";
    case not_supported: return "the stand-in does not offer this";
    case capture_unsupported: return "not permitted during a capture";
    case capture_invalidated: return "an earlier error invalidated the capture";
    case capture_merge: return "this would merge two captures";
    case capture_unmatched: return "the capture began on another stream";
    case capture_unjoined: return "a forked stream has not rejoined the capture";
    case capture_isolation: return "a dependency crosses the capture's boundary";
    case captured_event: return "the event's stream is being captured";
    case capture_wrong_thread: return "the capture began in another thread";
  }
  return "unknown error";
}
