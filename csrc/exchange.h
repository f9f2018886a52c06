// Collectives among the ranks that share a layer.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "device.h"

namespace fl {

// In each round a rank fills its own slot, meets the others, and reads all the slots. Rounds
// alternate between two sets of slots, so one meeting a round is enough.
//
// The memory is a cache line for each rank and then the slots. Either the ranks share it, or each
// has its own and `swap(set, floats)` fills in the others' slots.
class Exchange {
 public:
  using Swap = std::function<void(int, size_t)>;

  Exchange(char* memory, size_t bytes, int ranks, int rank, Swap swap);

  // out (+)= the sum of every rank's x, in order of rank so that all get the same bits. Zeroes x.
  void sum(Device& device, Rows x, int rows, Rows out, bool add);
  // Rank r has the columns up to ends[r], from the last rank's end. Rank 0 gets them all.
  void gather(Device& device, Rows x, int rows, const std::vector<int>& ends);

  int rank() const { return rank_; }
  bool is_waiting() const { return waiting_.load(); }

 private:
  struct alignas(64) Arrival {
    std::atomic<uint32_t> rounds, sleepers;
  };

  float* slot(uint32_t round, int rank) const;
  int rows_in_a_round(int width) const;
  void meet(size_t floats);

  Arrival* arrivals_;
  float* slots_;
  size_t slot_floats_;
  int ranks_, rank_;
  Swap swap_;
  uint32_t round_ = 0;
  std::atomic<bool> waiting_{false};
};

}  // namespace fl
