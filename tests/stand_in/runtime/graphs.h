// Stream capture and graphs.
//
// As in AMD's runtime, a hipStreamEndCapture that fails leaves the streams as they were: invalidated or capturing.
#pragma once

#include "streams.h"

struct Graph {
  int device;
  std::vector<Node> nodes;
};

inline auto& graphs = immortal<Handles<Graph>>();
inline auto& executables = immortal<Handles<Graph>>();

// Whether the origin's frontier follows every node.
inline bool is_joined(const Capture& capture) {
  NodeSet followed = capture.streams[0]->frontier;
  for (const Node& node : capture.nodes) followed.insert(node.after.begin(), node.after.end());
  return followed.size() == capture.nodes.size();
}

EXPORTED Status hipThreadExchangeStreamCaptureMode(CaptureMode* mode) {
  return call([&] {
    require(mode && *mode <= CaptureMode::relaxed, invalid_value);
    std::swap(*mode, thread_capture_mode);
  });
}

EXPORTED Status hipStreamIsCapturing(Handle handle, CaptureStatus* status) {
  return call([&] {
    require(status, invalid_value);
    *status = find_stream(handle)->status;
  });
}

EXPORTED Status hipStreamBeginCapture(Handle handle, CaptureMode mode) {
  return call([&] {
    StreamPtr stream = find_stream(handle);
    require(stream->kind != Stream::null, capture_unsupported);
    require(mode <= CaptureMode::relaxed, invalid_value);
    require(stream->status != CaptureStatus::active, illegal_state);
    if (stream->capture) close_capture(stream->capture);
    stream->capture = std::make_shared<Capture>(Capture{mode});
    stream->capture->streams = {stream};
    stream->status = CaptureStatus::active;
    open_captures.insert(stream->capture);
  });
}

EXPORTED Status hipStreamEndCapture(Handle handle, Handle* out) {
  return call([&] {
    require(out, invalid_value);
    *out = 0;
    StreamPtr stream = find_stream(handle);
    auto capture = stream->capture;
    require(bool(capture), illegal_state);
    require(capture->streams[0] == stream, capture_unmatched);
    bool may_end = capture->mode == CaptureMode::relaxed || capture->thread == std::this_thread::get_id();
    require(may_end, capture_wrong_thread);
    require(open_captures.erase(capture), illegal_state);  // stricter: a second attempt crashes AMD's
    require(stream->status == CaptureStatus::active, capture_invalidated);
    require(is_joined(*capture), capture_unjoined);
    *out = graphs.add(std::make_shared<Graph>(Graph{stream->device, std::move(capture->nodes)}));
    close_capture(capture);
  });
}

EXPORTED Status hipGraphInstantiateWithFlags(Handle* out, Handle graph, unsigned long long flags) {
  return call([&] {
    require(out && !flags, invalid_value);
    *out = executables.add(graphs.get(graph, invalid_value));
  });
}

EXPORTED Status hipGraphDestroy(Handle handle) {
  return call([&] { graphs.remove(handle, handle ? illegal_state : invalid_value); });
}

EXPORTED Status hipGraphExecDestroy(Handle handle) {
  return call([&] { executables.remove(handle, invalid_value); });
}

EXPORTED Status hipGraphLaunch(Handle handle, Handle stream_handle) {
  return call([&] {
    auto graph = executables.get(handle, invalid_value);
    StreamPtr stream = find_stream(stream_handle);
    require(graph->device == stream->device, invalid_device);  // stricter
    require(!is_capturing(stream), capture_unsupported);       // stricter: AMD's runs it outside the capture
    for (const Node& node : graph->nodes) node.operation.check();

    WorkPtr start = enqueue(stream);
    std::vector<WorkPtr> launched;
    for (const Node& node : graph->nodes) {
      std::vector<WorkPtr> after = {start};
      for (size_t earlier : node.after) after.push_back(launched[earlier]);
      launched.push_back(make_work(after, node.operation.run));
    }
    enqueue(stream, {}, launched);
  });
}
