#include "step_reader.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

namespace nb = nanobind;

namespace fl {
namespace {

using Embeddings = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

template <class T>
void read(nb::handle object, const char* name, T& into) {
  const nb::object value = object.attr(name);
  if (!value.is_none()) into = nb::cast<T>(value);
}

Sample read_sample(nb::handle from, int first_row) {
  Sample sample{};
  read(from, "offset", sample.row);
  sample.row += first_row;
  read(from, "given", sample.given);
  read(from, "top_logprobs", sample.top_logprobs);
  if (sample.given >= 0) return sample;
  read(from, "uniform", sample.uniform);
  read(from, "banned", sample.banned);
  if (const nb::object mask = from.attr("mask"); !mask.is_none()) {
    const auto bytes = nb::cast<nb::bytes>(mask);  // the sample keeps it alive
    sample.mask = {bytes.c_str(), bytes.size()};
  }
  read(from, "prompt_ids", sample.prompt_ids);
  read(from, "output_ids", sample.output_ids);
  const nb::object sampling = from.attr("sampling");
  Sampling& s = sample.sampling;
  read(sampling, "temperature", s.temperature);
  read(sampling, "top_k", s.top_k);
  read(sampling, "top_p", s.top_p);
  read(sampling, "min_p", s.min_p);
  read(sampling, "repetition_penalty", s.repetition_penalty);
  read(sampling, "frequency_penalty", s.frequency_penalty);
  read(sampling, "presence_penalty", s.presence_penalty);
  read(sampling, "scores_processed", s.scores_processed);
  read(sampling, "scores_logits", s.scores_logits);
  read(sampling, "allowed", s.allowed);
  read(sampling, "bias_ids", s.bias_ids);
  read(sampling, "bias_values", s.bias_values);
  return sample;
}

void read_chunk(nb::handle from, int width, Step& step) {
  const auto tokens = nb::cast<std::vector<int>>(from.attr("token_ids"));
  const int start = nb::cast<int>(from.attr("start")), count = int(tokens.size());
  Chunk& chunk = step.chunks.emplace_back();
  chunk.first_row = step.rows, chunk.start = start, chunk.count = count;
  read(from, "tables", chunk.tables);
  read(from, "state", chunk.state);
  for (nb::handle save : from.attr("saves")) {
    chunk.saves.push_back({nb::cast<int>(save[0]), nb::cast<int>(save[1])});
  }
  int previous = 0;
  for (nb::handle span : from.attr("spans")) {
    const Range own{nb::cast<int>(span[0]), nb::cast<int>(span[1])};
    require(previous <= own.begin && own.begin < own.end && own.end - start <= count,
            "spans must be in order, and end within their chunk");
    previous = own.end;
    for (int t = int(chunk.spans.size()); t < count; ++t) {
      chunk.spans.push_back({start + t, start + t + 1});
    }
    for (int at = std::max(start, own.begin); at < own.end; ++at) chunk.spans[at - start] = own;
  }
  step.tokens.insert(step.tokens.end(), tokens.begin(), tokens.end());
  int adapter = -1;
  read(from, "adapter", adapter);
  step.adapters.resize(step.rows + count, adapter);

  std::vector<std::vector<int>> positions;
  read(from, "positions", positions);
  for (int t = 0; t < count; ++t) {
    for (int axis = 0; axis < kPositionAxes; ++axis) {
      step.positions.push_back(positions.empty() ? start + t : positions.at(axis).at(t));
    }
  }
  step.embeddings.resize(step.rows + count);
  for (nb::handle span : from.attr("embeddings")) {
    const int offset = nb::cast<int>(span[0]);
    const auto rows = nb::cast<Embeddings>(span[1], /*convert=*/false);
    require(offset >= 0 && offset + int(rows.shape(0)) <= count && int(rows.shape(1)) == width,
            "embeddings do not fit their chunk");
    for (size_t t = 0; t < rows.shape(0); ++t) {
      step.embeddings[step.rows + offset + t] = rows.data() + t * width;
    }
  }
  for (nb::handle sample : from.attr("samples"))
    step.samples.push_back(read_sample(sample, step.rows));
  step.rows += count;
}

}  // namespace

nb::list run_step(Program& program, nb::list chunks) {
  Step step;
  for (nb::handle chunk : chunks) read_chunk(chunk, program.limits.given_width, step);
  {
    nb::gil_scoped_release release;
    program.run(step);
  }
  nb::list results;
  for (const Sampled& d : step.sampled) {
    results.append(nb::make_tuple(d.token, d.logprob, d.rank, d.top_ids, d.top_logprobs));
  }
  return results;
}

}  // namespace fl
