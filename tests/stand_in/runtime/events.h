// Events.
//
// AMD's runtime judges an event by what its stream is doing now. So while a stream is being captured, even the
// events recorded on it beforehand can be neither queried nor waited for.
#pragma once

#include "streams.h"

struct Event {
  int device;
  bool timed;
  StreamPtr stream;  // of the latest record
  WorkPtr work;
  std::shared_ptr<Capture> capture;  // if that record was captured
  NodeSet frontier;

  bool is_captured() const { return capture && capture == stream->capture; }
};

// Stricter: apart from hipEventDestroy, AMD's calls use a destroyed event without looking it up.
inline auto& events = immortal<Handles<Event>>();

inline void join_capture(const StreamPtr& stream, const Event& event) {
  require(stream->kind != Stream::null, invalid_handle);
  require(!stream->capture || stream->capture == event.capture, capture_merge);  // stricter
  if (!stream->capture) {
    stream->capture = event.capture;
    stream->status = CaptureStatus::active;
    event.capture->streams.push_back(stream);
  }
  stream->frontier.insert(event.frontier.begin(), event.frontier.end());
}

EXPORTED Status hipEventCreateWithFlags(Handle* out, unsigned flags) {
  return call([&] {
    require(out && !(flags & ~(kEventBlockingSync | kEventDisableTiming)), invalid_value);
    *out = events.add(std::make_shared<Event>(Event{current_device, !(flags & kEventDisableTiming)}));
  });
}

EXPORTED Status hipEventDestroy(Handle handle) {
  return call([&] { events.remove(handle, handle ? context_is_destroyed : invalid_handle); });
}

EXPORTED Status hipEventRecord(Handle handle, Handle stream_handle) {
  return call([&] {
    auto event = events.get(handle, invalid_handle);
    StreamPtr stream = find_stream(stream_handle);
    bool captured = stream->status == CaptureStatus::active;
    require(captured || event->device == stream->device, invalid_handle);
    event->stream = stream;
    event->capture = captured ? stream->capture : nullptr;
    event->frontier = stream->frontier;
    if (captured) return;
    event->work = enqueue(stream);
    if (event->work->after.empty()) force(event->work);  // an idle stream has nothing to put off
  });
}

EXPORTED Status hipStreamWaitEvent(Handle stream_handle, Handle handle, unsigned flags) {
  return call([&] {
    auto event = events.get(handle, invalid_handle);
    StreamPtr stream = find_stream(stream_handle, invalid_handle);
    if (event->is_captured()) return join_capture(stream, *event);
    require(!flags, invalid_value);
    require(!event->stream || event->stream->status != CaptureStatus::active, capture_isolation);
    if (is_pending(event->work)) enqueue(stream, {}, {event->work});  // during a capture, the graph gets no such edge
  });
}

EXPORTED Status hipEventSynchronize(Handle handle) {
  return call([&] {
    auto event = events.get(handle, invalid_handle);
    if (Stream* stream = event->stream.get(); stream && stream->kind != Stream::null) {
      refuse_host_access(*stream, stream->status == CaptureStatus::active ? captured_event : capture_unsupported);
      refuse_in_strict_captures();
    }
    wait_for(event->work, event->device);
  });
}

EXPORTED Status hipEventQuery(Handle handle) {
  return call([&] {
    auto event = events.get(handle, invalid_handle);
    if (Stream* stream = event->stream.get(); stream && stream->status == CaptureStatus::active) {
      refuse_host_access(*stream, captured_event);
    }
    require(!is_pending(event->work), not_ready);
  });
}

EXPORTED Status hipEventElapsedTime(float* ms, Handle start_handle, Handle end_handle) {
  return call([&] {
    require(ms, invalid_value);
    auto start = events.get(start_handle, invalid_handle), end = events.get(end_handle, invalid_handle);
    require(start->device == end->device && start->work && end->work && start->timed && end->timed, invalid_handle);
    require(start->work->done && end->work->done, not_ready);
    *ms = std::chrono::duration<float, std::milli>(end->work->finished - start->work->finished).count();
  });
}
