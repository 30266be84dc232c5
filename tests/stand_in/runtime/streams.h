// Streams, which queue their work or, during a capture, add it to a graph.
#pragma once

#include <set>
#include <thread>

#include "devices.h"
#include "work.h"

struct Stream;
using StreamPtr = std::shared_ptr<Stream>;

// A copy, a fill or a kernel. `check` runs at submission, and again whenever a graph with it is launched.
struct Operation {
  Action check, run;
};

using NodeSet = std::set<size_t>;

struct Node {
  Operation operation;
  NodeSet after;
};

struct Capture {
  CaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  std::vector<StreamPtr> streams;  // the origin first
  std::vector<Node> nodes;
};

struct Stream {
  int device;
  enum Kind { null, blocking, non_blocking } kind;
  WorkPtr tail;
  CaptureStatus status = CaptureStatus::none;
  std::shared_ptr<Capture> capture;
  NodeSet frontier;  // what its next captured operation follows
};

inline auto& streams = immortal<Handles<Stream>>();
inline auto& busy_streams = immortal<std::set<StreamPtr>>();  // destroyed ones too
inline auto& open_captures = immortal<std::set<std::shared_ptr<Capture>>>();
inline thread_local CaptureMode thread_capture_mode = CaptureMode::global;

inline StreamPtr make_stream(int device, Stream::Kind kind) { return std::make_shared<Stream>(Stream{device, kind}); }

inline StreamPtr find_stream(Handle handle, Status otherwise = context_is_destroyed) {
  static auto& null_streams = immortal<std::map<int, StreamPtr>>();
  static thread_local auto& own_streams = immortal<std::map<int, StreamPtr>>();
  if (handle > kPerThreadStream) return streams.get(handle, otherwise);
  bool is_own = handle == kPerThreadStream;
  StreamPtr& stream = (is_own ? own_streams : null_streams)[current_device];
  if (!stream) stream = make_stream(current_device, is_own ? Stream::blocking : Stream::null);
  return stream;
}

inline WorkPtr enqueue(const StreamPtr& stream, Action run = {}, std::vector<WorkPtr> after = {}) {
  after.push_back(stream->tail);
  if (stream->kind != Stream::non_blocking) {  // the null stream and blocking streams take turns
    Stream::Kind rival = stream->kind == Stream::null ? Stream::blocking : Stream::null;
    for (auto& other : busy_streams) {
      if (other->device == stream->device && other->kind == rival) after.push_back(other->tail);
    }
  }
  busy_streams.insert(stream);
  return stream->tail = make_work(after, std::move(run));
}

inline bool is_capturing(const StreamPtr& stream) {
  require(stream->status != CaptureStatus::invalidated, capture_invalidated);
  return stream->status == CaptureStatus::active;
}

inline void submit(const StreamPtr& stream, Operation operation) {
  operation.check();
  if (is_capturing(stream)) {
    stream->capture->nodes.push_back({std::move(operation), stream->frontier});
    stream->frontier = {stream->capture->nodes.size() - 1};
  } else {
    enqueue(stream, std::move(operation.run));
  }
}

inline void wait_for(const WorkPtr& work, int device) {
  force(work);
  for (auto at = busy_streams.begin(); at != busy_streams.end();) {
    at = is_pending((*at)->tail) ? std::next(at) : busy_streams.erase(at);
  }
  report_fault(device);
}

inline void wait_for_stream(const StreamPtr& stream) { wait_for(enqueue(stream), stream->device); }

inline void wait_for_device(int device) {
  std::vector<WorkPtr> tails;
  for (auto& stream : busy_streams) {
    if (stream->device == device) tails.push_back(stream->tail);
  }
  wait_for(make_work(tails), device);
}

// Fails the call, and with it every open capture that forbids it.
template <class Forbids>
void refuse_in_captures(Forbids forbids) {
  bool refused = false;
  for (auto& capture : open_captures) {
    if (!forbids(*capture)) continue;
    capture->streams[0]->status = CaptureStatus::invalidated;
    refused = true;
  }
  require(!refused, capture_unsupported);
}

// For calls that are allowed beside a capture only if it, or this thread, is relaxed.
inline void refuse_in_strict_captures() {
  refuse_in_captures([](const Capture& capture) {
    if (thread_capture_mode == CaptureMode::relaxed || capture.mode == CaptureMode::relaxed) return false;
    bool both_global = thread_capture_mode == CaptureMode::global && capture.mode == CaptureMode::global;
    return both_global || capture.thread == std::this_thread::get_id();
  });
}

inline void refuse_host_access(Stream& stream, Status status) {
  if (stream.status == CaptureStatus::none) return;
  stream.status = CaptureStatus::invalidated;
  throw status;
}

inline void close_capture(std::shared_ptr<Capture> capture) {
  for (auto& stream : capture->streams) {
    stream->status = CaptureStatus::none;
    stream->capture = nullptr;
    stream->frontier.clear();
  }
  capture->streams.clear();
  open_captures.erase(capture);
}

EXPORTED Status hipStreamCreateWithPriority(Handle* out, unsigned flags, int /* any priority is clamped */) {
  return call([&] {
    require(out && flags <= kStreamNonBlocking, invalid_value);
    *out = streams.add(make_stream(current_device, flags ? Stream::non_blocking : Stream::blocking));
  });
}

// Stricter: AMD's waits for the stream's work, which its documentation does not promise.
EXPORTED Status hipStreamDestroy(Handle handle) {
  return call([&] {
    require(handle > kPerThreadStream, invalid_handle);
    StreamPtr stream = find_stream(handle);
    if (stream->capture && stream->capture->streams[0] == stream) close_capture(stream->capture);
    stream->status = CaptureStatus::none;
    streams.remove(handle, context_is_destroyed);
  });
}

EXPORTED Status hipStreamGetDevice(Handle handle, int* device) {
  return call([&] {
    require(device, invalid_value);
    *device = find_stream(handle)->device;
  });
}

EXPORTED Status hipStreamSynchronize(Handle handle) {
  return call([&] {
    StreamPtr stream = find_stream(handle);
    refuse_host_access(*stream, capture_unsupported);
    if (stream->kind != Stream::null) refuse_in_strict_captures();
    wait_for_stream(stream);
  });
}

EXPORTED Status hipStreamQuery(Handle handle) {
  return call([&] {
    StreamPtr stream = find_stream(handle);
    refuse_host_access(*stream, capture_unsupported);
    report_fault(stream->device);
    require(!is_pending(stream->tail), not_ready);
  });
}

EXPORTED Status hipDeviceSynchronize() {
  return call([&] {
    refuse_in_captures([](const Capture&) { return true; });  // in any mode, and on any device
    wait_for_device(current_device);
  });
}
