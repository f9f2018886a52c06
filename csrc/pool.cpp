#include "pool.h"

#include <utility>

#include "spin.h"

namespace fl {
namespace {

bool is_valid(uint64_t ticket) { return uint32_t(ticket) < ticket >> 32; }

}  // namespace

Pool::Pool(int threads) {
  try {
    for (int i = 1; i < threads; ++i) workers_.emplace_back([this, i] { work(i); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

bool Pool::has_tasks() const { return is_valid(ticket_.load()); }

void Pool::dispatch(int count, const void* body, Call call) {
  body_ = body;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  ticket_.store(uint64_t(count) << 32);
  if (sleepers_.load() > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  while (!spin_until([this] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Pool::drain(int thread) {
  while (has_tasks()) {
    const uint64_t ticket = ticket_.fetch_add(1);
    if (!is_valid(ticket)) return;
    // The loop cannot end while this task is open, so body_ is the one that the ticket is for.
    try {
      call_(body_, int(uint32_t(ticket)), thread);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      failure_ = std::current_exception();
    }
    unfinished_.fetch_sub(1, std::memory_order_release);
  }
}

void Pool::work(int thread) {
  const auto wanted = [this] { return has_tasks() || stopping_.load(); };
  while (!stopping_.load()) {
    if (!spin_until(wanted)) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      // Waking is enough: the loop that called may be over already, but another will follow.
      if (!wanted()) wake_.wait(lock);
      --sleepers_;
    }
    drain(thread);
  }
}

}  // namespace fl
