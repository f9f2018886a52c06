// A pool of threads for short parallel loops.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace fl {

// The caller is thread 0. A loop ends when its tasks are done, not when every thread has shown up,
// so a thread that lost its core to another program delays nothing that it had not begun.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int size() const { return int(workers_.size()) + 1; }
  // It changes with every loop, and with every task that is begun.
  uint64_t progress() const { return loops_.load() << 32 | uint32_t(ticket_.load()); }

  // Calls body(task, thread) for each task below `count`, and rethrows what any of them threw.
  // One loop at a time.
  template <class Body>
  void run(int count, const Body& body) {
    loops_.store(loops_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    if (count == 1) return body(0, 0);
    dispatch(count, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int);

  void dispatch(int count, const void* body, Call call);
  bool has_tasks() const;
  void drain(int thread);
  void work(int thread);
  void stop();

  // The count of tasks above the next task, so that one addition both claims and checks a task.
  alignas(64) std::atomic<uint64_t> ticket_{0};
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint64_t> loops_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
};

}  // namespace fl
