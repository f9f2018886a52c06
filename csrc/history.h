// The inputs of a chunk's tokens and of the few before them, which a state without matrices keeps.
#pragma once

#include <algorithm>

#include "step.h"

namespace fl {

// `own(t)` is where token t of the chunk has its `width` inputs, from the state's `channel` on.
template <class Own>
struct History {
  const State& state;
  const Chunk& chunk;
  int channel, width;
  Own own;

  // A negative token is before the chunk. It is null if the chunk begins from no state.
  const float* at(int t) const {
    if (t >= 0) return own(t);
    if (chunk.state < 0) return nullptr;
    return filter_inputs(state, chunk.state, state.taps - 1 + t) + channel;
  }

  // It comes after all reading. The slot that the chunk began from is written last, and only once.
  void save() const {
    const Save* in_place = nullptr;
    for (const Save& save : chunk.saves) {
      if (save.slot == chunk.state) {
        in_place = &save;
      } else {
        write(save);
      }
    }
    if (in_place && in_place->count) write(*in_place);
  }

  void write(Save save) const {
    for (int age = 0; age < state.taps - 1; ++age) {
      float* const to = filter_inputs(state, save.slot, age) + channel;
      const float* from = at(save.count + age + 1 - state.taps);
      from ? std::copy_n(from, width, to) : std::fill_n(to, width, 0.f);
    }
  }
};

template <class Own>
History<Own> history_of(const State& state, const Chunk& chunk, int channel, int width, Own own) {
  return {state, chunk, channel, width, own};
}

}  // namespace fl
