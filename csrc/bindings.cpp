// The Python module. Arrays are borrowed: firstlight.backends.cpu keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <climits>
#include <optional>
#include <stdexcept>

#include "isa.h"
#include "pack.h"
#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace fl {
namespace {

using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ByteRows = nb::ndarray<uint8_t, nb::ndim<2>, nb::device::cpu>;
using Vector = nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Buffer = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using Stored = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;
using Embeddings = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

const Kernels& kernels_named(const std::string& name) {
  for (const auto& [known, kernels] : supported_kernels()) {
    if (known == name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the " + name + " kernels");
}

Rows rows_of(const Buffer& b) {
  return {b.data(), int(b.shape(0)), int(b.shape(1)), size_t(b.stride(0))};
}

const float* data_of(const std::optional<Vector>& v) { return v ? v->data() : nullptr; }

template <class T>
void read(nb::handle object, const char* name, T& into) {
  const nb::object value = object.attr(name);
  if (!value.is_none()) into = nb::cast<T>(value);
}

Draw read_draw(nb::handle from, int first_row) {
  Draw draw{};
  read(from, "offset", draw.row);
  draw.row += first_row;
  read(from, "given", draw.given);
  read(from, "top_logprobs", draw.top_logprobs);
  if (draw.given >= 0) return draw;
  read(from, "uniform", draw.uniform);
  read(from, "banned", draw.banned);
  read(from, "prompt_ids", draw.prompt_ids);
  read(from, "output_ids", draw.output_ids);
  const nb::object sampling = from.attr("sampling");
  Sampling& s = draw.sampling;
  read(sampling, "temperature", s.temperature);
  read(sampling, "top_k", s.top_k);
  read(sampling, "top_p", s.top_p);
  read(sampling, "min_p", s.min_p);
  read(sampling, "repetition_penalty", s.repetition_penalty);
  read(sampling, "frequency_penalty", s.frequency_penalty);
  read(sampling, "presence_penalty", s.presence_penalty);
  read(sampling, "allowed", s.allowed);
  read(sampling, "bias_ids", s.bias_ids);
  read(sampling, "bias_values", s.bias_values);
  return draw;
}

void read_chunk(nb::handle from, int hidden, Step& step) {
  const auto tokens = nb::cast<std::vector<int>>(from.attr("token_ids"));
  const int start = nb::cast<int>(from.attr("start")), count = int(tokens.size());
  step.block_tables.push_back(nb::cast<std::vector<int>>(from.attr("blocks")));
  step.chunks.push_back({step.rows, start, count, step.block_tables.back().data()});
  step.tokens.insert(step.tokens.end(), tokens.begin(), tokens.end());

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
    if (offset < 0 || offset + int(rows.shape(0)) > count || int(rows.shape(1)) != hidden) {
      throw std::invalid_argument("embeddings do not fit their chunk");
    }
    for (size_t t = 0; t < rows.shape(0); ++t) {
      step.embeddings[step.rows + offset + t] = rows.data() + t * hidden;
    }
  }
  for (nb::handle draw : from.attr("draws")) step.draws.push_back(read_draw(draw, step.rows));
  step.rows += count;
}

nb::list run_step(Program& program, nb::list chunks) {
  Step step;
  step.block_tables.reserve(chunks.size());
  for (nb::handle chunk : chunks) read_chunk(chunk, program.limits.hidden, step);
  {
    nb::gil_scoped_release release;
    program.run(step);
  }
  nb::list results;
  for (const Drawn& d : step.drawn) {
    results.append(nb::make_tuple(d.token, d.logprob, d.rank, d.top_ids, d.top_logprobs));
  }
  return results;
}

void bind_device(nb::module_& m) {
  nb::class_<Device>(m, "Device")
      .def(
          "__init__",
          [](Device* self, const std::string& isa, ByteRows scratch) {
            new (self) Device(kernels_named(isa), int(scratch.shape(0)),
                              reinterpret_cast<char*>(scratch.data()), scratch.shape(1));
          },
          "isa"_a, "scratch"_a.noconvert(), nb::keep_alive<1, 3>())
      .def_prop_ro("lanes", [](const Device& self) { return self.kernels.lanes; })
      .def_prop_ro("panel", [](const Device& self) { return self.kernels.panel; })
      .def("pack",
           [](Device& self, Stored rows, DType dtype, const Matrix& matrix, int first,
              int interleaved, int turn) {
             const auto size = ptrdiff_t(rows.itemsize());
             if (int(rows.shape(1)) != matrix.depth || size != (dtype == DType::float32 ? 4 : 2)) {
               throw std::invalid_argument("rows to pack have the wrong width or type");
             }
             nb::gil_scoped_release release;
             const Source source{static_cast<const char*>(rows.data()), dtype, int(rows.shape(0)),
                                 rows.stride(0) * size, rows.stride(1) * size};
             return pack(self, source, matrix, {first, interleaved, turn});
           })
      .def("exercise_arithmetic",
           [](Device& self, int tasks, int rounds) {
             std::vector<double> done(tasks);
             self.run(tasks, [&](int t, Scratch) {
               done[t] = self.kernels.exercise_arithmetic(rounds);
             });
             return done[0] * tasks;
           })
      .def("exercise_memory", [](Device& self, Buffer rows) {
        self.run(int(rows.shape(0)), [&](int t, Scratch) {
          self.kernels.exercise_memory(rows.data() + t * rows.stride(0), rows.shape(1));
        });
      });

  nb::class_<Matrix>(m, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, const Device& device, Bytes memory, DType dtype, int columns,
             int depth) {
            const Matrix matrix{memory.data(), dtype, columns, depth, device.kernels.panel};
            const size_t needed = ceil_div(columns, matrix.panel) * with_type(dtype, [&](auto t) {
                                    return panel_size<decltype(t)>(matrix) * sizeof t;
                                  });
            if (needed != memory.size()) {
              throw std::invalid_argument("the plan and the kernels disagree on a matrix's size");
            }
            new (self) Matrix(matrix);
          },
          "device"_a, "memory"_a.noconvert(), "dtype"_a, "columns"_a, "depth"_a,
          nb::keep_alive<1, 3>());
}

void bind_program(nb::module_& m) {
  nb::class_<Program>(m, "Program")
      .def(
          "__init__",
          [](Program* self, Device& device, int rows, int vocab, int blocks, int hidden) {
            new (self) Program(device, {rows, vocab, blocks, hidden});
          },
          nb::keep_alive<1, 2>())
      .def("embed", [](Program& self, const Matrix& table,
                       Buffer out) { self.add(embed_op(table, rows_of(out))); })
      .def("angles",
           [](Program& self, std::vector<float> frequencies, std::vector<int> axes, float scale,
              Buffer out) { self.add(angles_op(frequencies, axes, scale, rows_of(out))); })
      .def("norm",
           [](Program& self, Buffer x, Vector weight, float eps, Buffer out) {
             self.add(norm_op(rows_of(x), weight.data(), eps, rows_of(out)));
           })
      .def(
          "matmul",
          [](Program& self, Buffer x, const Matrix& weight, std::optional<Vector> bias,
             Finish finish, Buffer out) {
            self.add(matmul_op({rows_of(x), rows_of(out), weight, data_of(bias), 1.f, finish}));
          },
          "x"_a, "weight"_a, "bias"_a.none(), "finish"_a, "out"_a)
      .def(
          "attention",
          [](Program& self, Buffer qkv, Buffer angles, Buffer out, ByteRows pages, DType dtype,
             int heads, int kv_heads, int head_dim, std::optional<int> window, float scale,
             std::optional<Vector> query_norm, std::optional<Vector> key_norm, float eps) {
            const Cache cache{reinterpret_cast<char*>(pages.data()), size_t(pages.stride(0)), dtype,
                              kv_heads, head_dim};
            const size_t needed = kv_heads * with_type(dtype, [&](auto t) {
                                    return head_size(cache) * sizeof t;
                                  });
            if (needed != pages.shape(1)) {
              throw std::invalid_argument("the plan and the kernels disagree on a block's size");
            }
            self.add(attention_op({rows_of(qkv), rows_of(angles), rows_of(out), cache,
                                   data_of(query_norm), data_of(key_norm), eps, scale, heads,
                                   window.value_or(INT_MAX)}));
          },
          "qkv"_a, "angles"_a, "out"_a, "pages"_a, "dtype"_a, "heads"_a, "kv_heads"_a,
          "head_dim"_a, "window"_a.none(), "scale"_a, "query_norm"_a.none(), "key_norm"_a.none(),
          "eps"_a)
      .def("keep_drawn",
           [](Program& self, std::vector<Buffer> buffers) {
             std::vector<Rows> rows;
             for (const Buffer& buffer : buffers) rows.push_back(rows_of(buffer));
             self.add(keep_drawn_op(rows));
           })
      .def("logits",
           [](Program& self, Buffer x, const Matrix& weight, Buffer out) {
             self.add(logits_op({rows_of(x), rows_of(out), weight, nullptr, 1.f, Finish::store}));
           })
      .def("step", &run_step)
      .def("seconds", &Program::seconds);
}

}  // namespace
}  // namespace fl

NB_MODULE(_native, m) {
  using namespace fl;
  // An engine that is still alive when Python exits is not a leak.
  nb::set_leak_warnings(false);
  nb::enum_<DType>(m, "DType")
      .value("bfloat16", DType::bfloat16)
      .value("float16", DType::float16)
      .value("float32", DType::float32);
  nb::enum_<Finish>(m, "Finish")
      .value("store", Finish::store)
      .value("add", Finish::add)
      .value("gate", Finish::gate);
  m.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const auto& entry : supported_kernels()) names.push_back(entry.first);
    return names;
  });
  bind_device(m);
  bind_program(m);
}
