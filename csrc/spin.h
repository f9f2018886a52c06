// Waiting briefly without giving up the core.
#pragma once

#include <chrono>
#include <thread>

namespace fl {

// Long enough to bridge the Python between two steps; after that an idle engine uses no CPU.
constexpr auto kSpinTime = std::chrono::milliseconds(1);

// Returns whether `ready` came true within kSpinTime.
template <class Ready>
bool spin_until(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 512; ++i) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
    std::this_thread::yield();  // whoever we wait for may need this core
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace fl
