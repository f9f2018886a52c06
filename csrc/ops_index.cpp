// Choosing the tokens that each row attends to.
#include <algorithm>
#include <cmath>

#include "ops.h"
#include "tasks.h"

namespace fl {
namespace {

constexpr int kTaskKeys = 8 * kSegmentKeys;

void write_key(const Index& op, const PagedChunk& chunk, int t) {
  const int row = chunk.first_row + t, position = chunk.start + t, dim = op.cache.head_dim;
  const auto turn = [&](float* head) {
    rotate_pairs(head, row_of(op.rotary, row), op.rotary.width / 2, op.interleaved, head);
  };
  for (int h = 0; h < op.weights.width; ++h) turn(row_of(op.queries, row) + h * dim);
  turn(row_of(op.key, row));
  with_type(op.cache.dtype, [&](auto type) {
    auto* page = value_page<decltype(type)>(op.cache, chunk.blocks[position / kPageTokens], 0);
    write_value(op.cache, page, position % kPageTokens, row_of(op.key, row));
  });
}

// The places of the best `top_k`, in rising order. Of those that tie, the earliest.
void choose(float* scores, int count, int top_k, float* spare, float* out) {
  std::replace_if(scores, scores + count, [](float x) { return std::isnan(x); }, 0.f);
  std::copy_n(scores, count, spare);
  std::nth_element(spare, spare + top_k - 1, spare + count, std::greater());
  const float least = spare[top_k - 1];
  auto ties = std::count(spare, spare + top_k, least);
  for (int key = 0; key < count; ++key) {
    if (scores[key] > least || (scores[key] == least && ties-- > 0)) *out++ = float(key);
  }
}

}  // namespace

std::vector<PagedChunk> rows_from(const Step& step, const Cache& cache, int position) {
  std::vector<PagedChunk> rows;
  for (const Chunk& chunk : step.chunks) {
    for (int t = std::max(0, position - chunk.start); t < chunk.count; ++t) {
      rows.push_back({chunk.first_row + t, chunk.start + t, 1, chunk.paged(cache).blocks});
    }
  }
  return rows;
}

Op index_op(Index op) {
  return [=](Device& device, Step& step) {
    const int top_k = op.out.width, at_once = op.scores.capacity, length = op.scores.width / 2;
    each_page(device, step, op.cache, [&](const PagedChunk& chunk, int, Range tokens) {
      for (int t = tokens.begin; t < tokens.end; ++t) write_key(op, chunk, t);
    });
    // Earlier rows attend to all that they see, and nothing reads their choices.
    const std::vector<PagedChunk> rows = rows_from(step, op.cache, top_k);
    for (size_t first = 0; first < rows.size(); first += at_once) {
      const int count = int(std::min<size_t>(at_once, rows.size() - first));
      int longest = 0;
      for (int i = 0; i < count; ++i) longest = std::max(longest, rows[first + i].start + 1);
      require(longest <= length, "a context is longer than was planned");
      device.run(count * ceil_div(longest, kTaskKeys), [&](int task, Scratch scratch) {
        const PagedChunk& row = rows[first + task % count];
        const int begin = task / count * kTaskKeys, end = std::min(begin + kTaskKeys, row.start + 1);
        device.kernels.index_scores(op, row, {begin, end}, row_of(op.scores, task % count), scratch);
      });
      device.run(count, [&](int i, Scratch) {
        const PagedChunk& row = rows[first + i];
        float* const scores = row_of(op.scores, i);
        choose(scores, row.start + 1, top_k, scores + length, row_of(op.out, row.first_row));
      });
    }
  };
}

}  // namespace fl
