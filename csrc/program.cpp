#include "program.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace fl {
namespace {

bool all_below(const std::vector<int>& ids, int limit) {
  return std::all_of(ids.begin(), ids.end(), [=](int id) { return 0 <= id && id < limit; });
}

}  // namespace

void Program::add(Op op) {
  ops_.push_back(std::move(op));
  seconds_.push_back(0);
}

void Program::check(const Step& step) const {
  require(step.rows <= limits.rows, "the step has more tokens than were planned");
  require(all_below(step.tokens, limits.vocab), "a token is outside the vocabulary");
  for (size_t i = 0; i < step.chunks.size(); ++i) {
    const Chunk& chunk = step.chunks[i];
    const std::vector<int>& table = step.block_tables[i];
    require(chunk.start >= 0 && size_t(chunk.start) + chunk.count <= table.size() * kPageTokens,
            "a chunk has too few blocks");
    require(all_below(table, limits.blocks), "a block is outside the cache");
  }
  int previous = -1;
  for (const Draw& draw : step.draws) {
    require(previous < draw.row && draw.row < step.rows, "draws must be on rising rows");
    previous = draw.row;
    require(draw.given < limits.vocab, "a token is outside the vocabulary");
    require(draw.mask.empty() || 8 * draw.mask.size() >= size_t(limits.vocab),
            "a mask is too short");
    require(draw.sampling.bias_ids.size() == draw.sampling.bias_values.size(),
            "each biased token needs one value");
    for (const auto* ids : {&draw.sampling.allowed, &draw.sampling.bias_ids, &draw.banned,
                            &draw.prompt_ids, &draw.output_ids}) {
      require(all_below(*ids, limits.vocab), "a token is outside the vocabulary");
    }
  }
}

void Program::run(Step& step) {
  check(step);
  auto before = std::chrono::steady_clock::now();
  for (size_t i = 0; i < ops_.size() && step.rows > 0; ++i) {
    ops_[i](device_, step);
    const auto after = std::chrono::steady_clock::now();
    seconds_[i] += std::chrono::duration<double>(after - before).count() - step.sampling_seconds;
    seconds_.back() += std::exchange(step.sampling_seconds, 0);
    before = after;
  }
}

}  // namespace fl
