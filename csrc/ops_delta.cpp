#include <algorithm>
#include <cmath>

#include "ops.h"
#include "tasks.h"

namespace fl {
namespace {

// Where a value head's inputs are. The filter's channels are those of a net that is not
// interleaved.
DeltaHead locate(const State& s, bool interleaved, int head) {
  const int share = s.value_heads / s.key_heads, key_head = head / share, own = head % share;
  // A row is made of sections, each with all the parts of this many key heads.
  const int together = interleaved ? 1 : s.key_heads;
  const int section = key_head / together, within = key_head % together;
  const int keys = together * s.key_dim, values = together * share * s.value_dim;
  const int first = section * 2 * (keys + values);
  DeltaHead at{};
  at.query = first + within * s.key_dim;
  at.key = at.query + keys;
  at.value = first + 2 * keys + (within * share + own) * s.value_dim;
  at.gate = at.value + values;
  at.rate = (section * 2 + within) * share + own;
  at.decay = at.rate + together * share;
  return at;
}

// Turns a value head's b and a into its rate of learning and its decay.
void open_gates(const DeltaNet& op, const Chunk& chunk, int head, DeltaHead at) {
  const float speed = std::exp(op.decay_log[head]);
  for (int t = 0; t < chunk.count; ++t) {
    float* const ba = row_of(op.ba, chunk.first_row + t);
    const float a = ba[at.decay] + op.step_bias[head];
    const float fall = speed * (std::max(a, 0.f) + std::log1p(std::exp(-std::abs(a))));
    ba[at.decay] = fall > 64.f ? 0.f : std::exp(-fall);  // subnormals would be slow
    ba[at.rate] = 1 / (1 + std::exp(-ba[at.rate]));
  }
}

// Readies the inputs of one key head and of the value heads that use it.
void prepare(const Kernels& kernels, const DeltaNet& op, const Chunk& chunk, int key_head,
             Scratch scratch) {
  const State& s = op.state;
  const int share = s.value_heads / s.key_heads;
  const auto filter = [&](FilteredHead own) {
    kernels.filter(op, chunk.recurrent(), own, scratch);
  };
  for (int head = key_head * share; head < (key_head + 1) * share; ++head) {
    const DeltaHead at = locate(s, op.interleaved, head), channel = locate(s, false, head);
    if (head % share == 0) {
      filter({at.query, channel.query, s.key_dim, 1 / std::sqrt(float(s.key_dim))});
      filter({at.key, channel.key, s.key_dim, 1.f});
    }
    filter({at.value, channel.value, s.value_dim, 0.f});
    open_gates(op, chunk, head, at);
  }
}

}  // namespace

Op delta_net_op(DeltaNet op) {
  const State s = op.state;
  std::vector<DeltaHead> heads;
  for (int head = 0; head < s.value_heads; ++head) heads.push_back(locate(s, op.interleaved, head));
  return [=](Device& device, Step& step) {
    const int chunks = int(step.chunks.size());
    device.run(chunks * s.key_heads, [&](int task, Scratch scratch) {
      prepare(device.kernels, op, step.chunks[task / s.key_heads], task % s.key_heads, scratch);
    });

    // A chunk's heads are cut by columns until no task is more than a quarter of a thread's work.
    struct Task {
      const Chunk* chunk;
      int head;
      Range columns;
    };
    std::vector<Task> tasks;
    const int units = ceil_div(s.value_dim, kStateColumns);
    for (const Chunk& chunk : step.chunks) {
      const int wanted = ceil_div(4 * device.threads() * chunk.count, step.rows * s.value_heads);
      const int pieces = std::clamp(wanted, 1, units);
      for (int i = 0; i < s.value_heads * pieces; ++i) {
        const Range own = even_piece(units, pieces, i % pieces);
        const int end = std::min(s.value_dim, own.end * kStateColumns);
        tasks.push_back({&chunk, i / pieces, {own.begin * kStateColumns, end}});
      }
    }
    device.run(int(tasks.size()), [&](int task, Scratch scratch) {
      const auto& [chunk, head, columns] = tasks[task];
      device.kernels.recur(op, chunk->recurrent(), head, heads[head], columns, scratch);
    });

    each_row(device, step.rows * s.value_heads, 4 * s.value_dim, [&](int pair) {
      const int row = pair / s.value_heads, head = pair % s.value_heads;
      float* const out = row_of(op.out, row) + head * s.value_dim;
      device.kernels.norm(op.norm, out, s.value_dim, out);
      device.kernels.times_silu(out, row_of(op.qkvz, row) + heads[head].gate, s.value_dim);
    });
  };
}

}  // namespace fl
