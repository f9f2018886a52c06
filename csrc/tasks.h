// Ways of cutting an op's work into tasks.
#pragma once

#include <vector>

#include "device.h"

namespace fl {

// Calls body(row) in parallel. `cost` is a row's work, in passes over one float.
template <class Body>
void each_row(Device& device, int rows, int cost, const Body& body) {
  constexpr int kTaskFloats = 8192;  // handing out a task costs about as much
  const int tasks = ceil_div(rows, ceil_div(kTaskFloats, cost));
  device.run(tasks, [&](int task, Scratch) {
    const Range range = even_piece(rows, tasks, task);
    for (int row = range.begin; row < range.end; ++row) body(row);
  });
}

struct MatmulJob {
  Matmul op;
  Range rows;
};

// All the jobs' blocks go into one queue.
void run_matmuls(Device& device, const std::vector<MatmulJob>& jobs);

}  // namespace fl
