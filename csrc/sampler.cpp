#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace fl {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();
constexpr float kForbidden = -std::numeric_limits<float>::infinity();

// A value that at least `count` of x reach, and seldom many more: the least of that many maxima.
float floor_of_top(const Kernels& kernels, const float* x, int n, int count) {
  const int size = n / count;
  float floor = kLargest;
  for (int i = 0; i < count; ++i) floor = std::min(floor, kernels.maximum(x + i * size, size));
  return floor;
}

// The tokens still in the running, in order of id. Filters find a threshold; none sorts.
class Candidates {
 public:
  Candidates(const Kernels& kernels, float* weights, int* ids, int count)
      : kernels_(kernels), weights_(weights), ids_(ids), count_(count) {}

  void keep_from(float floor) {
    floor_ = std::max(floor_, floor);
    // Moving a token costs more than many passes over it, so that waits until few are left.
    if (kernels_.count_from(weights_, count_, floor_) > count_ / 16) return;
    int kept = 0;
    for (int i = 0; i < count_; ++i) {
      if (weights_[i] < floor_) i += kernels_.find_from(weights_ + i, count_ - i, floor_);
      if (i == count_) break;
      ids_[kept] = id(i);
      weights_[kept++] = weights_[i];
    }
    count_ = kept;
    filtered_ = true;
  }

  void keep_top_k(int k) {
    if (k >= count_) return;
    keep_from(floor_of_top(kernels_, weights_, count_, k));
    keep_fewest(kernels_.count_from, k);
    keep_from(floor_);
  }

  void keep_top_p(double p) {
    const double total = kernels_.sum_from(weights_, count_, floor_);
    // All the tokens below this, together, weigh less than what is to be dropped.
    keep_from(float(std::min(1.0, (1 - p) * total / count_)));
    keep_fewest(kernels_.sum_from, p * total);
  }

  int pick(double uniform) const {
    constexpr int kBlock = 256;
    const auto block = [&](int i) {
      return double(kernels_.sum_from(weights_ + i, std::min(kBlock, count_ - i), floor_));
    };
    double left = 0;
    for (int i = 0; i < count_; i += kBlock) left += block(i);
    left *= uniform;
    // Rounding can leave a little over, so both loops remember the last place that had any weight.
    int first = 0;
    double within = 0;
    for (int i = 0; i < count_ && left >= 0; i += kBlock) {
      const double weight = block(i);
      if (weight > 0) first = i, within = left;
      left -= weight;
    }
    int chosen = first;
    for (int i = first; i < std::min(count_, first + kBlock) && within >= 0; ++i) {
      if (weights_[i] < floor_) continue;
      if (weights_[i] > 0) chosen = i;
      within -= weights_[i];
    }
    return id(chosen);
  }

  void forbid_the_others(float* logits, int vocab) const {
    int next = 0;
    for (int i = 0; i < count_; ++i) {
      if (weights_[i] < floor_) continue;
      std::fill(logits + next, logits + id(i), kForbidden);
      next = id(i) + 1;
    }
    std::fill(logits + next, logits + vocab, kForbidden);
  }

 private:
  int id(int i) const { return filtered_ ? ids_[i] : i; }

  // Raises the floor as far as leaves `wanted` of `measure` above it. Weights lie in [0, 1], where
  // floats are ordered as their bits are, so bisection is exact.
  template <class Measure>
  void keep_fewest(Measure measure, double wanted) {
    constexpr uint32_t kNarrow = 1 << 19;  // a sixteenth of a factor of two
    uint32_t low = bit_cast<uint32_t>(floor_), high = bit_cast<uint32_t>(1.f);
    double above = 0;  // the measure of what lies beyond `high`
    const auto bisect = [&](const float* x, int n, double rest, uint32_t until) {
      while (high - low > until) {
        const uint32_t middle = (low + high + 1) / 2;
        if (const double own = rest + measure(x, n, bit_cast<float>(middle)); own >= wanted) {
          low = middle;
        } else {
          high = middle - 1, above = own;
        }
      }
    };
    bisect(weights_, count_, 0, kNarrow);
    // The other passes read only what is still in doubt. It is put where no id is.
    float* const doubtful = reinterpret_cast<float*>(ids_ + (filtered_ ? count_ : 0));
    const int count = kernels_.copy_between(weights_, count_, bit_cast<float>(low),
                                            bit_cast<float>(high), doubtful);
    bisect(doubtful, count, above, 0);
    floor_ = bit_cast<float>(low);
  }

  const Kernels& kernels_;
  float* weights_;
  int* ids_;
  int count_;
  float floor_ = 0;
  bool filtered_ = false;
};

bool needs_adjusting(const Sample& sample) {
  return !(sample.sampling.allowed.empty() && sample.sampling.bias_ids.empty() &&
           sample.banned.empty() && sample.prompt_ids.empty() && sample.output_ids.empty() &&
           sample.mask.empty());
}

// Applies masks, biases and penalties, in vLLM's order. `counts` is working memory.
void adjust(const Sample& sample, const float* logits, int vocab, float* out, int* counts) {
  const Sampling& s = sample.sampling;
  const auto set = [&](int id, double value) {
    if (out[id] != kForbidden) out[id] = float(std::clamp<double>(value, -kLargest, kLargest));
  };
  if (s.allowed.empty()) {
    std::copy_n(logits, vocab, out);
  } else {
    std::fill_n(out, vocab, kForbidden);
    for (int id : s.allowed) out[id] = logits[id];
  }
  for (int first = 0; first < vocab && !sample.mask.empty(); first += 8) {
    const auto bits = uint8_t(sample.mask[first / 8]);
    const int count = bits == 0xFF ? 0 : std::min(8, vocab - first);
    for (int i = 0; i < count; ++i) out[first + i] = bits >> i & 1 ? out[first + i] : kForbidden;
  }
  for (int id : sample.banned) out[id] = kForbidden;
  for (size_t i = 0; i < s.bias_ids.size(); ++i) {
    set(s.bias_ids[i], out[s.bias_ids[i]] + s.bias_values[i]);
  }

  const auto each_seen = [&](auto body) {
    for (int id : sample.prompt_ids) body(id);
    for (int id : sample.output_ids) body(id);
  };
  each_seen([&](int id) { counts[id] = 0; });
  for (int id : sample.output_ids) ++counts[id];
  each_seen([&](int id) {
    if (counts[id] < 0) return;
    const double x = out[id] > 0 ? out[id] / s.repetition_penalty : out[id] * s.repetition_penalty;
    set(id, x - s.frequency_penalty * counts[id] - s.presence_penalty * (counts[id] > 0));
    counts[id] = -1;
  });
}

int choose(const Kernels& kernels, const Sample& sample, float* logits, int vocab, float* work,
           int* ids) {
  const Sampling& s = sample.sampling;
  const bool keeps = s.scores_processed && sample.top_logprobs >= 0;
  if (needs_adjusting(sample)) {
    adjust(sample, logits, vocab, work, ids);
    if (keeps) {
      std::copy_n(work, vocab, logits);
    } else {
      logits = work;
    }
  }
  const float peak = kernels.maximum(logits, vocab);
  if (peak == kForbidden) return -1;
  if (s.temperature == 0) return kernels.find_from(logits, vocab, peak);

  // A scale of zero would turn forbidden tokens into NaN.
  kernels.exponentiate(logits, vocab, peak, float(std::max(1 / s.temperature, 1e-30)), work);
  Candidates candidates(kernels, work, ids, vocab);
  if (s.min_p > 0) candidates.keep_from(float(s.min_p));
  if (s.top_k > 0) candidates.keep_top_k(s.top_k);
  if (s.top_p < 1) candidates.keep_top_p(s.top_p);
  if (keeps) {
    const float scale = float(std::max(1 / s.temperature, 1e-30));
    for (int i = 0; i < vocab && scale != 1; ++i) logits[i] = std::min(logits[i] * scale, kLargest);
    candidates.forbid_the_others(logits, vocab);
  }
  return candidates.pick(sample.uniform);
}

void score(const Kernels& kernels, const float* logits, int vocab, int top, bool as_logits,
           float* work, int* ids, Sampled& sampled) {
  const float peak = as_logits ? 0 : kernels.maximum(logits, vocab);
  const float log_sum =
      as_logits ? 0 : std::log(kernels.exponentiate(logits, vocab, peak, 1.f, work));
  const auto logprob = [&](int id) { return logits[id] - peak - log_sum; };
  sampled.logprob = logprob(sampled.token);
  sampled.rank =
      1 + kernels.count_from(logits, vocab, std::nextafter(logits[sampled.token], kLargest));
  if (top == 0) return;

  const float floor = floor_of_top(kernels, logits, vocab, top);
  int found = 0;
  for (int id = 0; id < vocab; ++id) {
    if (logits[id] < floor) id += kernels.find_from(logits + id, vocab - id, floor);
    if (id < vocab) ids[found++] = id;
  }
  std::partial_sort(ids, ids + top, ids + found, [&](int a, int b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  });
  sampled.top_ids.assign(ids, ids + top);
  for (int id : sampled.top_ids) sampled.top_logprobs.push_back(logprob(id));
}

}  // namespace

Sampled sample_token(const Kernels& kernels, const Sample& sample, float* logits, int vocab,
                     Scratch scratch) {
  Sampled sampled;
  if (!kernels.all_finite(logits, vocab)) return sampled;
  float* const work = take<float>(scratch, vocab);
  int* const ids = take<int>(scratch, vocab);
  sampled.token =
      sample.given >= 0 ? sample.given : choose(kernels, sample, logits, vocab, work, ids);
  if (sampled.token >= 0 && sample.top_logprobs >= 0) {
    score(kernels, logits, vocab, std::min(sample.top_logprobs, vocab),
          sample.sampling.scores_logits, work, ids, sampled);
  }
  return sampled;
}

}  // namespace fl
