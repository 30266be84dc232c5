// The devices, and which is current.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <set>
#include <utility>

#include "calls.h"

constexpr size_t kMemoryBytes = size_t(16) << 30;
constexpr int kMaxThreads = 1024, kMaxGridX = INT32_MAX, kMaxGridYZ = 1 << 16, kMultiprocessors = 3;

struct Device {
  const char *arch, *features;
  int warp_size;
  size_t shared_bytes;
  bool is_accelerator = true;  // These are linked to each other, and have cooperative launches.
  std::set<int> enabled_peers = {};
  size_t reserved_bytes = 0;
  Status fault = success;  // once a kernel has failed, every wait on this device reports it
};

inline Device devices[] = {
    {"gfx942", ":sramecc+:xnack-", 64, 64 << 10},
    {"gfx1100", "", 32, 64 << 10, false},
    {"gfx950", ":sramecc+:xnack-", 64, 160 << 10},
    {"gfx90a", ":sramecc+:xnack-", 64, 64 << 10},
    {"gfx908", ":sramecc+:xnack-", 64, 64 << 10},
    {"gfx1201", "", 32, 64 << 10, false},
};
constexpr int kDeviceCount = std::size(devices);

// Most tests use only the first device. STAND_IN_FIRST names an architecture that changes places with it.
inline const bool is_reordered = [] {
  const char* wanted = getenv("STAND_IN_FIRST");
  if (!wanted) return false;
  for (Device& device : devices) {
    if (!strcmp(device.arch, wanted)) return std::swap(device, devices[0]), true;
  }
  fprintf(stderr, "STAND_IN_FIRST is %s, which the stand-in does not have\n", wanted);
  abort();
}();

inline thread_local int current_device = 0;

inline bool is_device(int index) { return 0 <= index && index < kDeviceCount; }

inline void report_fault(int device) { require(!devices[device].fault, devices[device].fault); }

EXPORTED Status hipInit(unsigned flags) {
  return call([&] { require(!flags, invalid_value); });
}

EXPORTED Status hipRuntimeGetVersion(int* version) {
  if (!version) return last_error = invalid_value;
  *version = 60'300'000;
  return success;
}

EXPORTED Status hipGetDeviceCount(int* count) {
  if (count) *count = 0;
  return call([&] {
    require(count, invalid_value);
    *count = kDeviceCount;
  });
}

EXPORTED Status hipGetDevice(int* device) {
  return call([&] {
    require(device, invalid_value);
    *device = current_device;
  });
}

EXPORTED Status hipSetDevice(int device) {
  return call([&] {
    require(is_device(device), invalid_device);
    current_device = device;
  });
}

EXPORTED Status hipGetDevicePropertiesR0600(DeviceProperties* out, int index) {
  return call([&] {
    require(out, invalid_value);
    require(is_device(index), invalid_device);
    const Device& device = devices[index];
    *out = {};
    snprintf(out->name, sizeof out->name, "AMD %s stand-in", device.arch);
    snprintf(out->arch, sizeof out->arch, "%s%s", device.arch, device.features);
    out->memory_bytes = kMemoryBytes;
    out->shared_bytes = device.shared_bytes;
    out->warp_size = device.warp_size;
    out->multiprocessors = kMultiprocessors;
    out->cooperative_launch = device.is_accelerator;
    out->pci_domain = 1, out->pci_bus = 0xa0 + index, out->pci_device = 2;
    memset(out->uuid, index, sizeof out->uuid);
    out->max_threads = out->max_block[0] = out->max_block[1] = out->max_block[2] = kMaxThreads;
    out->max_grid[0] = kMaxGridX;
    out->max_grid[1] = out->max_grid[2] = kMaxGridYZ;
  });
}

inline bool are_linked(int a, int b) { return a != b && devices[a].is_accelerator && devices[b].is_accelerator; }

EXPORTED Status hipDeviceCanAccessPeer(int* out, int device, int peer) {
  return call([&] {
    require(out, invalid_value);
    require(is_device(device) && is_device(peer), invalid_device);
    *out = are_linked(device, peer);
  });
}

EXPORTED Status hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  return call([&] {
    require(!flags, invalid_value);
    require(is_device(peer) && are_linked(current_device, peer), invalid_device);
    require(devices[current_device].enabled_peers.insert(peer).second, peer_already_enabled);
  });
}
