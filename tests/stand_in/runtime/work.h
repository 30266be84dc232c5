// Queued work, which runs as late as it may so that a missing wait gives a wrong result.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <vector>

using Action = std::function<void()>;

struct Work;
using WorkPtr = std::shared_ptr<Work>;

struct Work {
  static inline unsigned long submitted = 0;

  unsigned long serial = ++submitted;
  std::vector<WorkPtr> after;  // oldest first
  Action run;
  bool done = false;
  std::chrono::steady_clock::time_point finished;
};

inline bool is_pending(const WorkPtr& work) { return work && !work->done; }

inline WorkPtr make_work(const std::vector<WorkPtr>& after, Action run = {}) {
  auto work = std::make_shared<Work>();
  std::copy_if(after.begin(), after.end(), std::back_inserter(work->after), is_pending);
  std::sort(work->after.begin(), work->after.end(), [](auto& a, auto& b) { return a->serial < b->serial; });
  work->run = std::move(run);
  return work;
}

// Runs `goal` and only what it depends on. Of unordered work, the newest goes first.
inline void force(const WorkPtr& goal) {
  std::vector<WorkPtr> path = {goal};  // chains can be too long for recursion
  while (!path.empty()) {
    WorkPtr work = path.back();
    if (!is_pending(work)) {
      path.pop_back();
    } else if (!work->after.empty()) {
      path.push_back(work->after.back());
      work->after.pop_back();
    } else {
      if (work->run) work->run();
      work->run = nullptr;
      work->done = true;
      work->finished = std::chrono::steady_clock::now();
    }
  }
}
