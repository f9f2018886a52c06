// The Python module. Arrays are borrowed: firstlight.backends.cpu keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <climits>
#include <optional>
#include <stdexcept>

#include "isa.h"
#include "pack.h"
#include "quantize.h"
#include "step_reader.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace fl {
namespace {

using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ByteRows = nb::ndarray<uint8_t, nb::ndim<2>, nb::device::cpu>;
using Vector = nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Buffer = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using Order = nb::ndarray<int, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Table = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Stored = nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>;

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

Source source_of(const Stored& rows, DType dtype) {
  const auto size = ptrdiff_t(rows.itemsize());
  require(size == with_type(dtype, [](auto t) { return ptrdiff_t(sizeof t); }),
          "an array does not hold the type that was named");
  return {static_cast<const char*>(rows.data()),
          dtype,
          int(rows.shape(0)),
          int(rows.shape(1)),
          rows.stride(0) * size,
          rows.stride(1) * size};
}

Groups groups_of(const Table& scales, const std::optional<Table>& zeros, int size, int rows,
                 int depth) {
  const auto fits = [&](const Table& t) {
    return size > 0 && int(t.shape(0)) == rows && int(t.shape(1)) == ceil_div(depth, size);
  };
  require(fits(scales) && (!zeros || fits(*zeros)), "scales or zeros do not fit their rows");
  return {scales.data(), zeros ? zeros->data() : nullptr, size};
}

Cache cache_of(const ByteRows& pages, DType dtype, int heads, int head_dim, bool latent) {
  const Cache cache{reinterpret_cast<char*>(pages.data()),
                    size_t(pages.stride(0)),
                    dtype,
                    heads,
                    head_dim,
                    latent};
  const size_t needed =
      heads * with_type(dtype, [&](auto t) { return head_size(cache) * sizeof t; });
  require(needed == pages.shape(1), "the plan and the kernels disagree on a block's size");
  return cache;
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
      .def("progress", &Device::progress)
      .def("exercise_arithmetic",
           [](Device& self, int bits, int tasks, int rounds) {
             std::vector<double> done(tasks);
             self.run(tasks, [&](int t, Scratch) {
               done[t] = self.kernels.exercise_arithmetic(bits, rounds);
             });
             return done[0] * tasks;
           })
      .def("exercise_memory", [](Device& self, Buffer rows) {
        self.run(int(rows.shape(0)), [&](int t, Scratch) {
          self.kernels.exercise_memory(rows.data() + t * rows.stride(0), rows.shape(1));
        });
      });
}

// Python calls the collectives itself for the reference backend, and to try the links.
void bind_exchange(nb::module_& m) {
  const auto alone = [] { return Device(*supported_kernels().back().second, 1, nullptr, 0); };
  nb::class_<Exchange>(m, "Exchange")
      .def(
          "__init__",
          [](Exchange* self, Bytes memory, int ranks, int rank,
             std::optional<Exchange::Swap> swap) {
            new (self) Exchange(reinterpret_cast<char*>(memory.data()), memory.size(), ranks, rank,
                                swap.value_or(nullptr));
          },
          "memory"_a.noconvert(), "ranks"_a, "rank"_a, "swap"_a.none(), nb::keep_alive<1, 2>())
      .def_prop_ro("rank", &Exchange::rank)
      .def("is_waiting", &Exchange::is_waiting)
      .def(
          "sum",
          [=](Exchange& self, Buffer x, Buffer out, bool add) {
            require(x.shape(0) == out.shape(0) && x.shape(1) == out.shape(1), "the rows differ");
            nb::gil_scoped_release release;
            Device device = alone();
            self.sum(device, rows_of(x), int(x.shape(0)), rows_of(out), add);
          },
          "x"_a.noconvert(), "out"_a.noconvert(), "add"_a)
      .def(
          "gather",
          [=](Exchange& self, Buffer x, std::vector<int> ends) {
            nb::gil_scoped_release release;
            Device device = alone();
            self.gather(device, rows_of(x), int(x.shape(0)), ends);
          },
          "x"_a.noconvert(), "ends"_a);
}

void bind_weights(nb::module_& m) {
  using Place = std::tuple<int, int, int>;
  const auto placement = [](Place p) {
    return Placement{std::get<0>(p), std::get<1>(p), std::get<2>(p)};
  };
  nb::class_<Matrix>(m, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, const Device& device, Bytes memory, int columns, int depth, DType dtype,
             int bits, int group, std::optional<Order> order, bool integer_inputs) {
            const Kernels& kernels = device.kernels;
            const Matrix matrix{reinterpret_cast<char*>(memory.data()),
                                dtype,
                                columns,
                                depth,
                                kernels.panel,
                                bits,
                                group,
                                order ? order->data() : nullptr,
                                integer_inputs};
            require(
                !bits || ((bits == 4 || bits == 8) && (group == 32 || group == 64 || group == 128)),
                "the kernels lack that kind of integer");
            require(!integer_inputs || (bits == 4 ? kernels.integer_dot_4 : kernels.integer_dot_8),
                    "the plan and the kernels disagree on integer inputs");
            const size_t needed = ceil_div(columns, matrix.panel) * panel_bytes(matrix);
            require((needed + 63) / 64 * 64 == memory.size(),
                    "the plan and the kernels disagree on a matrix's size");
            new (self) Matrix(matrix);
          },
          "device"_a, "memory"_a.noconvert(), "columns"_a, "depth"_a, "dtype"_a = DType::float32,
          "bits"_a = 0, "group"_a = 0, "order"_a.noconvert() = nb::none(),
          "integer_inputs"_a = false, nb::keep_alive<1, 3>());

  m.def("pack_floats",
        [=](Device& device, Stored rows, DType dtype, const Matrix& matrix, Place place) {
          require(int(rows.shape(1)) == matrix.depth && !matrix.bits, "rows do not fit the matrix");
          nb::gil_scoped_release release;
          return pack_floats(device, source_of(rows, dtype), matrix, placement(place));
        });
  m.def("pack_scales",
        [=](Device& device, Table scales, int group, const Matrix& matrix, Place place) {
          require(matrix.dtype == DType::float8, "only float8 has separate scales");
          const int rows = int(scales.shape(0));
          pack_scales(device, rows, groups_of(scales, {}, group, rows, matrix.depth), matrix,
                      placement(place));
        });
  m.def("pack_codes", [=](Device& device, Stored codes, Table scales, Table zeros, int group,
                          const Matrix& matrix, Place place) {
    const Source source = source_of(codes, DType::float8);
    require(matrix.bits && source.element_stride == 1 &&
                source.depth >= ceil_div(matrix.depth * matrix.bits, 8),
            "codes do not fit the matrix");
    const Groups groups = groups_of(scales, zeros, group, source.rows, matrix.depth);
    nb::gil_scoped_release release;
    pack_codes(device, source, groups, matrix, placement(place));
  });
  m.def("quantize", [](Stored rows, DType dtype, int bits, int group, int threads, ByteRows codes,
                       Buffer scales, Buffer zeros) {
    const Source source = source_of(rows, dtype);
    const auto is = [&](const auto& array, int width) {
      return int(array.shape(0)) == source.rows && int(array.shape(1)) == width &&
             array.stride(0) == width;
    };
    const int groups = ceil_div(source.depth, group);
    require(is(codes, ceil_div(source.depth * (bits ? bits : 8), 8)) && is(scales, groups) &&
                is(zeros, groups),
            "the arrays do not fit the rows");
    nb::gil_scoped_release release;
    quantize(source, bits, group, threads, {codes.data(), scales.data(), zeros.data()});
  });
}

void bind_program(nb::module_& m) {
  using MaybeVector = std::optional<Vector>;
  using Matrices = std::vector<Matrix>;
  nb::class_<Program>(m, "Program")
      .def(
          "__init__",
          [](Program* self, Device& device, int rows, int vocab, int blocks, int given_width) {
            new (self) Program(device, {rows, vocab, blocks, given_width});
          },
          nb::keep_alive<1, 2>())
      .def("embed", [](Program& self, const Matrix& table, int first, float scale,
                       Buffer out) { self.add(embed_op(table, first, scale, rows_of(out))); })
      .def("angles",
           [](Program& self, std::vector<float> frequencies, std::vector<int> axes, float scale,
              Buffer out) { self.add(angles_op(frequencies, axes, scale, rows_of(out))); })
      .def(
          "norm",
          [](Program& self, Buffer x, Vector weight, MaybeVector bias, float eps, Buffer out) {
            self.add(norm_op(rows_of(x), weight.data(), data_of(bias), eps, rows_of(out)));
          },
          "x"_a, "weight"_a, "bias"_a.none(), "eps"_a, "out"_a)
      .def("interpolate",
           [](Program& self, const Matrix& table, Buffer taps, Buffer out) {
             self.add(interpolate_op(table, rows_of(taps), rows_of(out)));
           })
      .def("fold",
           [](Program& self, Buffer x, Buffer out) { self.add(fold_op(rows_of(x), rows_of(out))); })
      .def("count_rows", [](Program& self, int folds) { self.add(count_rows_op(folds)); })
      .def("inject",
           [](Program& self, int first_column, Buffer x) {
             require(first_column + int(x.shape(1)) <= self.limits.given_width,
                     "the given rows are too short");
             self.add(inject_op(first_column, rows_of(x)));
           })
      .def(
          "matmul",
          [](Program& self, Buffer x, const Matrix& weight, MaybeVector bias, float scale,
             Finish finish, Buffer out) {
            self.add(matmul_op({rows_of(x), rows_of(out), weight, data_of(bias), scale, finish}));
          },
          "x"_a, "weight"_a, "bias"_a.none(), "scale"_a, "finish"_a, "out"_a)
      .def(
          "adapted_matmul",
          [](Program& self, Buffer x, const Matrix& weight, MaybeVector bias, float scale,
             Finish finish, Buffer out, Matrices shrink, Matrices expand, Bytes active,
             Buffer shrunk, Buffer expanded) {
            require(shrink.size() == active.size() && expand.size() == active.size() &&
                        expand.at(0).columns == weight.columns &&
                        weight.columns <= int(expanded.shape(1)),
                    "the adapters do not fit the weight");
            self.add(adapted_matmul_op(
                {rows_of(x), rows_of(out), weight, data_of(bias), scale, finish},
                {shrink, expand, active.data(), rows_of(shrunk), rows_of(expanded)}));
          },
          "x"_a, "weight"_a, "bias"_a.none(), "scale"_a, "finish"_a, "out"_a, "shrink"_a,
          "expand"_a, "active"_a.noconvert(), "shrunk"_a, "expanded"_a)
      .def(
          "attention",
          [](Program& self, Buffer qkv, Buffer angles, Buffer out, ByteRows pages, DType dtype,
             int heads, int kv_heads, int head_dim, std::optional<int> window, float scale,
             MaybeVector query_norm, MaybeVector key_norm, float eps, bool causal) {
            self.add(attention_op({rows_of(qkv), rows_of(angles), rows_of(out),
                                   cache_of(pages, dtype, kv_heads, head_dim, false),
                                   data_of(query_norm), data_of(key_norm), eps, scale, heads,
                                   window.value_or(INT_MAX), head_dim, head_dim, causal}));
          },
          "qkv"_a, "angles"_a, "out"_a, "pages"_a, "dtype"_a, "heads"_a, "kv_heads"_a, "head_dim"_a,
          "window"_a.none(), "scale"_a, "query_norm"_a.none(), "key_norm"_a.none(), "eps"_a,
          "causal"_a)
      .def(
          "latent_attention",
          [](Program& self, Buffer queries, Buffer latent, Buffer angles, Buffer absorbed,
             Buffer out, ByteRows pages, DType dtype, Matrices key_maps, Matrices value_maps,
             Vector norm, float eps, float scale, bool interleaved) {
            const int heads = int(key_maps.size()), dim = int(latent.shape(1));
            const Attention inner{rows_of(absorbed),
                                  rows_of(angles),
                                  rows_of(absorbed),
                                  cache_of(pages, dtype, 1, dim, true),
                                  nullptr,
                                  norm.data(),
                                  eps,
                                  scale,
                                  heads,
                                  INT_MAX,
                                  int(absorbed.shape(1)) / heads,
                                  key_maps.at(0).columns};
            self.add(latent_attention_op({inner, rows_of(queries), rows_of(latent), rows_of(out),
                                          key_maps, value_maps, interleaved}));
          },
          "queries"_a, "latent"_a, "angles"_a, "absorbed"_a, "out"_a, "pages"_a, "dtype"_a,
          "key_maps"_a, "value_maps"_a, "norm"_a, "eps"_a, "scale"_a, "interleaved"_a)
      .def(
          "route",
          [](Program& self, Buffer logits, Buffer out, MaybeVector bias, bool sigmoid,
             bool normalize, int groups, int kept_groups, int group_best, float scale) {
            self.add(route_op({rows_of(logits), rows_of(out), data_of(bias), sigmoid, normalize,
                               groups, kept_groups, group_best, scale}));
          },
          "logits"_a, "out"_a, "bias"_a.none(), "sigmoid"_a, "normalize"_a, "groups"_a,
          "kept_groups"_a, "group_best"_a, "scale"_a)
      .def(
          "experts",
          [](Program& self, Buffer x, Buffer routes, Buffer hidden, Buffer results, Buffer out,
             Matrices gate_up, Matrices down, int first, int among) {
            require(first + int(down.size()) <= among, "there are not so many experts");
            self.add(experts_op({rows_of(x), rows_of(routes), rows_of(hidden), rows_of(results),
                                 rows_of(out), gate_up, down, first, among}));
          },
          "x"_a, "routes"_a, "hidden"_a, "results"_a, "out"_a, "gate_up"_a, "down"_a, "first"_a,
          "among"_a)
      .def("keep_drawn",
           [](Program& self, std::vector<Buffer> buffers) {
             std::vector<Rows> rows;
             for (const Buffer& buffer : buffers) rows.push_back(rows_of(buffer));
             self.add(keep_drawn_op(rows));
           })
      .def("sum", [](Program& self, Exchange& exchange, Buffer x, Buffer out,
                     bool add) { self.add(sum_op(exchange, rows_of(x), rows_of(out), add)); })
      .def(
          "logits",
          [](Program& self, Buffer x, const Matrix& weight, float scale, Buffer out,
             Exchange* exchange, std::vector<int> ends) {
            self.add(logits_op({rows_of(x), rows_of(out), weight, nullptr, scale, Finish::store},
                               exchange, ends));
          },
          "x"_a, "weight"_a, "scale"_a, "out"_a, "exchange"_a.none(), "ends"_a)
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
      .value("float32", DType::float32)
      .value("float8_e4m3", DType::float8);
  nb::enum_<Finish>(m, "Finish")
      .value("store", Finish::store)
      .value("add", Finish::add)
      .value("gate", Finish::gate)
      .value("gelu", Finish::gelu)
      .value("gelu_tanh", Finish::gelu_tanh);
  m.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const auto& entry : supported_kernels()) names.push_back(entry.first);
    return names;
  });
  bind_device(m);
  bind_exchange(m);
  bind_weights(m);
  bind_program(m);
}
