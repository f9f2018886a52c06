// Choosing the tokens that each row attends to.
#include <algorithm>
#include <cmath>

#include "history.h"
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

// Scores each row's candidates, which are its whole pools of tokens, a few rows at a time. Earlier
// rows attend to all that they see, and nothing reads their choices.
template <class Score>
void choose_for_rows(Device& device, const Step& step, const Cache& cache, Rows scores, Rows out,
                     int pool, const Score& score) {
  const int top_k = out.width / pool, at_once = scores.capacity, length = scores.width / 2;
  const std::vector<PagedChunk> rows = rows_from(step, cache, out.width);
  const auto candidates = [&](const PagedChunk& row) { return (row.start + 1) / pool; };
  for (size_t first = 0; first < rows.size(); first += at_once) {
    const int count = int(std::min<size_t>(at_once, rows.size() - first));
    int longest = 0;
    for (int i = 0; i < count; ++i) longest = std::max(longest, candidates(rows[first + i]));
    require(longest <= length, "a context is longer than was planned");
    device.run(count * ceil_div(longest, kTaskKeys), [&](int task, Scratch scratch) {
      const PagedChunk& row = rows[first + task % count];
      const int begin = task / count * kTaskKeys;
      const Range keys{begin, std::min(begin + kTaskKeys, candidates(row))};
      score(row, keys, row_of(scores, task % count), scratch);
    });
    device.run(count, [&](int i, Scratch) {
      const PagedChunk& row = rows[first + i];
      float *const own = row_of(scores, i), *const to = row_of(out, row.first_row);
      choose(own, candidates(row), top_k, own + length, to);
      // From pools to their tokens, backwards, as it is done in place.
      for (int at = out.width - 1; pool > 1 && at >= 0; --at) {
        const int number = at / pool < top_k ? int(to[at / pool]) : candidates(row);
        const int token = number * pool + at % pool;
        to[at] = token <= row.start ? float(token) : -1.f;
      }
    });
  }
}

auto earlier_keys(const PooledIndex& op, const Chunk& chunk) {
  return history_of(op.state, chunk, 0, op.dim, [&](int t) {
    return row_of(op.qk, chunk.first_row + t) + op.heads * op.dim;
  });
}

auto earlier_angles(const PooledIndex& op, const Chunk& chunk) {
  return history_of(op.state, chunk, op.dim, op.rotary.width,
                    [&](int t) { return row_of(op.rotary, chunk.first_row + t); });
}

// Readies a token's queries, and caches the key of any pool that it completes.
void write_pool(const Kernels& kernels, const PooledIndex& op, const Chunk& chunk, int t,
                Scratch scratch) {
  const int row = chunk.first_row + t, seen = chunk.start + t + 1, dim = op.dim;
  const auto prepare = [&](float* head, const Norm& norm, const float* angles) {
    kernels.norm(norm, head, dim, head);
    if (angles) rotate_pairs(head, angles, op.rotary.width / 2, false, head);
  };
  for (int h = 0; h < op.heads; ++h) {
    prepare(row_of(op.qk, row) + h * dim, op.query_norm, row_of(op.rotary, row));
  }
  if (seen % op.pool) return;
  float* const mean = take<float>(scratch, dim);
  std::fill_n(mean, dim, 0.f);
  for (int member = t + 1 - op.pool; member <= t; ++member) {
    const float* key = earlier_keys(op, chunk).at(member);
    if (key) kernels.add_scaled(mean, key, 1.f / float(op.pool), dim);
  }
  prepare(mean, op.key_norm, earlier_angles(op, chunk).at(t + 1 - op.pool));
  with_type(op.cache.dtype, [&](auto type) {
    auto* to = pooled_key<decltype(type)>(op, chunk.paged(op.cache), seen / op.pool - 1);
    for (int d = 0; d < dim; ++d) narrow(mean[d], to[d]);
  });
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
    each_page(device, step, op.cache, [&](const PagedChunk& chunk, int, Range tokens) {
      for (int t = tokens.begin; t < tokens.end; ++t) write_key(op, chunk, t);
    });
    choose_for_rows(device, step, op.cache, op.scores, op.out, 1,
                    [&](auto... given) { device.kernels.index_scores(op, given...); });
  };
}

Op pooled_index_op(PooledIndex op) {
  return [=](Device& device, Step& step) {
    std::vector<std::pair<const Chunk*, int>> runs;
    for (const Chunk& chunk : step.chunks) {
      for (int t = 0; t < chunk.count; t += kPageTokens) runs.push_back({&chunk, t});
    }
    device.run(int(runs.size()), [&](int task, Scratch scratch) {
      const auto [chunk, first] = runs[task];
      for (int t = first; t < std::min(chunk->count, first + kPageTokens); ++t) {
        write_pool(device.kernels, op, *chunk, t, scratch);
      }
    });
    for (const Chunk& chunk : step.chunks) {
      earlier_keys(op, chunk).save();
      earlier_angles(op, chunk).save();
    }
    choose_for_rows(device, step, op.cache, op.scores, op.out, op.pool,
                    [&](auto... given) { device.kernels.pool_scores(op, given...); });
  };
}

}  // namespace fl
