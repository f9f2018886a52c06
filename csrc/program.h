// A graph's ops, handed over once and run for every step.
#pragma once

#include "ops.h"

namespace fl {

// What a step must stay within, for its reads and writes to stay within the planned memory.
struct Limits {
  int rows, vocab, blocks, given_width;
};

class Program {
 public:
  Program(Device& device, Limits limits) : limits(limits), device_(device) {}

  void add(Op op);
  void run(Step& step);
  // Seconds spent in each op so far, and last in sampling, which is not counted in its op.
  const std::vector<double>& seconds() const { return seconds_; }

  const Limits limits;

 private:
  void check(const Step& step) const;

  Device& device_;
  std::vector<Op> ops_;
  std::vector<double> seconds_{0.0};
};

}  // namespace fl
