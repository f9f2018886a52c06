// Paged causal attention, the same arithmetic for a prompt and for a single new token.
#pragma once

#include "product.h"
#include "rowwise.h"

namespace fl {
namespace {

// Turns dimension i with dimension i + pairs. The sines come `sines` after their cosines.
FL_INLINE void rotate(float* __restrict head, const float* __restrict rotary, int pairs, int sines) {
  for (int i = 0; i < pairs; ++i) {
    const float a = head[i], b = head[pairs + i], cos = rotary[i], sin = rotary[sines + i];
    head[i] = a * cos - b * sin;
    head[pairs + i] = b * cos + a * sin;
  }
}

// The commonest cache, a vector at a time. It stores what the general way would.
FL_INLINE void write_pairs(const float* key, const float* value, int dim, int slot,
                           BFloat16* key_column, BFloat16* values) {
  BFloat16* const row = values + lane_index<BFloat16>(slot - slot % 2, 0, dim);
  for (int d = 0; d < dim; d += kLanes) {
    const Words k = narrow_lanes(load(key + d)), v = narrow_lanes(load(value + d));
  FL_UNROLL for (int i = 0; i < kLanes; i += 2) {
      store(key_column + (d + i) * kPageTokens, uint32_t(k[i] | k[i + 1] << 16));
    }
    store(row + 2 * d, slot % 2 ? (load<Words>(row + 2 * d) & 0xffff) | v << 16 : v);
  }
}

template <class T>
void write_page(const Attention& op, const PagedChunk& chunk, int kv_head, Range tokens) {
  const int dim = op.cache.head_dim, group = op.heads / op.cache.heads;
  const int block = chunk.blocks[(chunk.start + tokens.begin) / kPageTokens];
  T* const keys = key_page<T>(op.cache, block, kv_head);
  T* const values = value_page<T>(op.cache, block, kv_head);

  for (int t = tokens.begin; t < tokens.end; ++t) {
    float* const qkv = row_of(op.qkv, chunk.first_row + t);
    const float* rotary = row_of(op.rotary, chunk.first_row + t);
    const auto prepare = [&](float* head, int number, const Norm& own, int which) {
      if (op.mean_squares.width) {
        const float mean = row_of(op.mean_squares, chunk.first_row + t)[which];
        const float factor = 1.f / __builtin_sqrtf(mean + own.eps);
        for (int d = 0; d < dim; ++d) head[d] *= factor * (own.offset + own.weight[number * dim + d]);
      } else if (own.weight) {
        norm(own, head, dim, head);
      }
      const int pairs = op.rotary.width / 2;
      if (!op.halves_turn_apart) return rotate(head, rotary, pairs, pairs);
      rotate(head, rotary, pairs / 2, pairs);
      rotate(head + pairs, rotary + pairs / 2, pairs / 2, pairs);
    };
    const int spans = op.growth == 0.f ? 0 : (chunk.start + t) / op.growth_span;
    const float growth = spans ? 1.f + op.growth * __builtin_log1pf(float(spans)) : 1.f;
    for (int h = kv_head * group; h < (kv_head + 1) * group; ++h) {
      float* const query = qkv + h * op.query_stride;
      prepare(query, h, op.query_norm, 0);
      for (int d = 0; spans && d < dim; ++d) query[d] *= growth;
    }
    if (op.borrowed) continue;
    float* const key = qkv + op.heads * op.query_stride + kv_head * dim;
    // The head's output is not written yet, and has room for a value.
    float* const value = op.keys_are_values
                             ? row_of(op.out, chunk.first_row + t) + kv_head * group * op.out_stride
                             : key + op.cache.heads * dim;
    if (op.keys_are_values) __builtin_memcpy(value, key, dim * sizeof(float));
    if (op.norms_values) {
      const float factor = 1.f / __builtin_sqrtf(squares(value, dim) / float(dim) + op.key_norm.eps);
      for (int d = 0; d < dim; ++d) value[d] *= factor;
    }
    prepare(key, kv_head, op.key_norm, 1);

    const int slot = (chunk.start + t) % kPageTokens;
    T* const key_column = keys + lane_index<T>(0, slot, kPageTokens);
    if constexpr (std::is_same_v<T, BFloat16>) {
      if (dim % kValueAlign == 0) {
        write_pairs(key, value, dim, slot, key_column, values);
        continue;
      }
    }
    for (int d = 0; d < dim; d += kRun<T>) {
      for (int i = 0; i < kRun<T>; ++i) narrow(key[d + i], key_column[d * kPageTokens + i]);
    }
    write_value(op.cache, values, slot, value);
  }
}

// A softmax over some of the keys, not yet divided by its sum.
struct Partial {
  float peak, sum;
};

// Turns the scores of `visible` into weights, and the rest of `computed` into zeros.
Partial weigh(float* scores, Range computed, Range visible, float scale) {
  float* const first = scores + computed.begin;
  const int n = computed.end - computed.begin;
  if (visible.begin >= visible.end) {
    __builtin_memset(first, 0, n * sizeof(float));
    return {-kInfinity, 0.f};
  }
  for (int i = computed.begin; i < visible.begin; ++i) scores[i] = -kInfinity;
  for (int i = visible.end; i < computed.end; ++i) scores[i] = -kInfinity;
  const float peak = maximum(first, n);
  return {peak, exponentiate(first, n, peak, scale, first)};
}

// Folds a later segment's weighted values into the total.
void merge(Partial& total, float* values, Partial next, const float* next_values, int width,
           float scale) {
  if (next.sum == 0.f) return;
  if (total.sum == 0.f) {
    total = next;
    __builtin_memcpy(values, next_values, width * sizeof(float));
    return;
  }
  const bool rises = next.peak > total.peak;
  const float fade = exponential(splat(-__builtin_fabsf(next.peak - total.peak) * scale))[0];
  const float keep = rises ? fade : 1.f, admit = rises ? 1.f : fade;
  for (int i = 0; i < width; ++i) values[i] = values[i] * keep + next_values[i] * admit;
  total = {rises ? next.peak : total.peak, total.sum * keep + next.sum * admit};
}

// Scores against a latent cache. Its pages have no layout with a token to a lane, so the sides are
// swapped: a lane owns a query, and the page is broadcast.
template <class T>
class LatentScorer {
 public:
  LatentScorer(int rows, int dim, Scratch& scratch)
      : rows_(rows),
        lanes_(round_up(rows, kLanes)),
        dim_(dim),
        width_(round_up(dim, kValueAlign)),
        queries_(take<float>(scratch, dim * lanes_)),
        page_(take<float>(scratch, kPageTokens * width_)),
        scores_(take<float>(scratch, kPageTokens * lanes_)) {
    __builtin_memset(queries_, 0, dim * lanes_ * sizeof(float));
  }

  void set_query(int row, const float* query) {
    for (int d = 0; d < dim_; ++d) queries_[d * lanes_ + row] = query[d];
  }

  void score(const T* page, int tokens, float* out) {
    for (int t = 0; t < tokens; ++t) {
      const T* from = page + lane_index<T>(t - t % kRun<T>, 0, width_);
      for (int d = 0; d < dim_; d += kLanes) {
        store(page_ + t * width_ + d, load_weights(from + d * kRun<T>, t % kRun<T>));
      }
    }
    Product<float> p{};
    p.x = page_, p.x_stride = width_, p.depth = dim_;
    p.w = queries_, p.w_step = lanes_, p.panel_stride = kPanel;
    p.out = scores_, p.out_stride = lanes_;
    p.ahead = reinterpret_cast<const char*>(page);
    multiply(p, tokens, lanes_ / kLanes, 0);
    for (int r = 0; r < rows_; ++r) {
      for (int t = 0; t < tokens; ++t) out[r * kSegmentKeys + t] = scores_[t * lanes_ + r];
    }
  }

 private:
  const int rows_, lanes_, dim_, width_;
  float *const queries_, *const page_, *const scores_;
};

template <class T>
void attend_rows(const Attention& op, const PagedChunk& chunk, int kv_head, Range rows,
                 const Relay* relay, Scratch scratch) {
  const int dim = op.cache.head_dim, width = round_up(dim, kValueAlign);
  const int group = op.heads / op.cache.heads, count = rows.end - rows.begin;
  const int page_bytes = kPageTokens * dim * int(sizeof(T));
  const auto token = [&](int r) { return (rows.begin + r) / group; };
  const auto head_in = [&](const Rows& buffer, int stride, int r) {
    const int head = kv_head * group + (rows.begin + r) % group;
    return row_of(buffer, chunk.first_row + token(r)) + head * stride;
  };
  const auto query = [&](int r) { return head_in(op.qkv, op.query_stride, r); };
  const Range* const spans = op.sees_spans ? chunk.spans : nullptr;
  const auto visible = [&](int r) {
    if (spans && !op.causal) return spans[token(r)];
    const int end = chunk.start + (op.causal ? token(r) + 1 : chunk.count);
    return Range{greater(0, end - op.window), spans ? spans[token(r)].end : end};
  };
  const auto keys = [&](int key) {
    return key_page<T>(op.cache, chunk.blocks[key / kPageTokens], kv_head);
  };
  const auto values = [&](int key) {
    return value_page<T>(op.cache, chunk.blocks[key / kPageTokens], kv_head);
  };

  // Rows that end before a page are left out of it.
  const auto multiply_page = [&](Product<T> p, int key, int vectors, const T* next) {
    int blind = op.causal && !spans ? greater(0, (key - chunk.start) * group - rows.begin) : 0;
    while (spans && visible(blind).end <= key) ++blind;
    p.x += blind * p.x_stride, p.out += blind * p.out_stride;
    p.ahead = reinterpret_cast<const char*>(next);
    // A single tile is over too soon to fetch a whole page as it goes. All at once is slower.
    const int early = count <= kTileRows ? page_bytes / 2 : 0;
    for (int i = 0; i < early; i += 64, p.ahead += 64) __builtin_prefetch(p.ahead);
    multiply(p, count - blind, vectors, page_bytes - early);
  };

  const bool latent = op.cache.latent;
  const float scale = op.scale * kUnit<T>;
  float* const scores = take<float>(scratch, count * kSegmentKeys);
  float* const segment_values = take<float>(scratch, count * width);
  float* const total_values = relay ? relay->totals : take<float>(scratch, count * width);
  Input<T>* weights;
  if constexpr (kUsesPairDot<T>) {
    weights = take<BFloat16>(scratch, count * kSegmentKeys);
  } else {
    weights = scores;
  }
  auto* const queries = take<Input<T>>(scratch, latent ? 0 : count * width);
  LatentScorer<T> scorer(latent ? count : 0, latent ? dim : 0, scratch);
  for (int r = 0; r < count; ++r) {
    if (latent) {
      scorer.set_query(r, query(r));
    } else {
      convert(query(r), dim, queries + r * width);
    }
  }
  Partial segment[kAttentionRows], own_total[kAttentionRows] = {};
  Partial* const total =
      relay ? reinterpret_cast<Partial*>(total_values + count * width) : own_total;

  const int first = visible(0).begin / kPageTokens * kPageTokens, end = visible(count - 1).end;
  const int first_base = (first / kSegmentKeys + (relay ? relay->segment : 0)) * kSegmentKeys;
  const int last = relay ? lesser(end, first_base + kSegmentKeys) : end;
  for (int base = first_base; base < last; base += kSegmentKeys) {
    const Range span{greater(first, base), lesser(end, base + kSegmentKeys)};

    Product<T> p{};
    p.panel_stride = kPanel * kRun<T>;
    p.x = queries, p.x_stride = width, p.depth = dim;
    p.w_step = kPageTokens * kRun<T>, p.out_stride = kSegmentKeys;
    for (int key = span.begin; key < span.end; key += kPageTokens) {
      if (latent) {
        scorer.score(values(key), lesser(kPageTokens, span.end - key), scores + key - base);
        continue;
      }
      p.w = keys(key), p.out = scores + key - base;
      const int next = key + kPageTokens;
      multiply_page(p, key, kPageTokens / kLanes, next < span.end ? keys(next) : values(span.begin));
    }

    for (int r = 0; r < count; ++r) {
      const Range seen = visible(r);
      float* const row = scores + r * kSegmentKeys;
      const Range within{greater(seen.begin, span.begin) - base, lesser(seen.end, span.end) - base};
      const int pages_end = round_up(greater(lesser(seen.end, span.end), span.begin), kPageTokens);
      const Range computed{span.begin - base, pages_end - base};
      segment[r] = weigh(row, computed, within, scale);
      if constexpr (kUsesPairDot<T>) {
        convert(row + computed.begin, computed.end - computed.begin,
                weights + r * kSegmentKeys + computed.begin);
      }
    }

    p.x_stride = kSegmentKeys, p.w_step = width * kRun<T>;
    p.out = segment_values, p.out_stride = width;
    for (int key = span.begin; key < span.end; key += kPageTokens) {
      p.x = weights + key - base, p.w = values(key);
      p.depth = lesser(kPageTokens, span.end - key), p.resume = key > span.begin;
      const int next = key + kPageTokens;
      multiply_page(p, key, ceil_div(op.out_dim, kLanes),
                    next < span.end ? values(next) : keys(next < last ? next : key));
    }

    if (relay) await_turn(*relay);
    for (int r = 0; r < count; ++r) {
      merge(total[r], total_values + r * width, segment[r], segment_values + r * width, op.out_dim,
            scale);
    }
  }

  if (first_base >= end) return;  // other rows of the step have more segments
  if (last < end) return __atomic_store_n(relay->turn, relay->segment + 1, __ATOMIC_RELEASE);
  for (int r = 0; r < count; ++r) {
    float* const out = head_in(op.out, op.out_stride, r);
    float sum = total[r].sum;
    if (op.sinks) {
      const float excess = op.sinks[kv_head * group + (rows.begin + r) % group] - total[r].peak * scale;
      sum += exponential(smaller(splat(80.f), splat(excess)))[0];
    }
    const float share = kUnit<T> / sum;
    for (int d = 0; d < op.out_dim; ++d) out[d] = total_values[r * width + d] * share;
    if (op.gated) {
      combine(out, query(r) + dim, dim, [](Floats x, Floats of) { return times_sigmoid(x, of); });
    }
  }
}

template <class T>
void score_index(const Index& op, const PagedChunk& row, Range keys, float* scores, Scratch scratch) {
  const int heads = op.weights.width, dim = op.cache.head_dim;
  const float* weights = row_of(op.weights, row.first_row);
  float* const dots = take<float>(scratch, heads * kSegmentKeys);
  LatentScorer<T> scorer(heads, dim, scratch);
  for (int h = 0; h < heads; ++h) scorer.set_query(h, row_of(op.queries, row.first_row) + h * dim);
  for (int key = keys.begin; key < keys.end; key += kPageTokens) {
    const int count = lesser(kPageTokens, keys.end - key);
    scorer.score(value_page<T>(op.cache, row.blocks[key / kPageTokens], 0), count, dots);
    for (int t = 0; t < count; t += kLanes) {
      Floats sum{};
      for (int h = 0; h < heads; ++h) {
        const Floats dot = load_first(dots + h * kSegmentKeys + t, count - t);
        sum = multiply_add(larger(dot, Floats{}), splat(weights[h]), sum);
      }
      store_first(scores + key + t, sum, count - t);
    }
  }
}

void index_scores(const Index& op, const PagedChunk& row, Range keys, float* scores, Scratch scratch) {
  with_type(op.cache.dtype, [&](auto t) { score_index<decltype(t)>(op, row, keys, scores, scratch); });
}

void write_cache(const Attention& op, const PagedChunk& chunk, int kv_head, Range tokens) {
  with_type(op.cache.dtype, [&](auto t) { write_page<decltype(t)>(op, chunk, kv_head, tokens); });
}

void attend(const Attention& op, const PagedChunk& chunk, int kv_head, Range rows,
            const Relay* relay, Scratch scratch) {
  with_type(op.cache.dtype,
            [&](auto t) { attend_rows<decltype(t)>(op, chunk, kv_head, rows, relay, scratch); });
}

}  // namespace
}  // namespace fl
