// What each instruction set implements. A kernel does one task on one thread; ops.cpp cuts the
// work.
#pragma once

#include "layout.h"

namespace fl {

// A thread's working memory, handed out from the front and forgotten when the task ends.
struct Scratch {
  char* next;
  char* end;
};

// Throws if the plan left too little room.
void* take_bytes(Scratch& scratch, size_t bytes);

template <class T>
static inline T* take(Scratch& scratch, size_t count) {
  return static_cast<T*>(take_bytes(scratch, count * sizeof(T)));
}

struct Range {
  int begin, end;
};

enum class Finish {
  store,  // out = y
  add,    // out += y
  gate,   // out = silu(gate) * up, which alternate in the matrix a vector at a time
  gelu,
  gelu_tanh,
};

// y = (x · weightᵀ + bias + addend) * scale
struct Matmul {
  Rows x, out;
  Matrix weight;
  const float* bias;
  float scale;
  Finish finish;
  const int* gather = nullptr;  // if not null, row r of `out` comes from row gather[r] of `x`
  // If not null, each row's addend or null, with the weight's order of columns.
  const float* const* addends = nullptr;
};

struct Attention {
  Rows qkv, angles, out;
  Cache cache;
  const float *query_norm, *key_norm;
  float eps, scale;
  int heads, window;
  int head_stride, out_dim;  // in `qkv` and `out` alike; a latent's output is only part of it
  bool causal = true;        // if not, each token sees all of its chunk
};

// One sequence's consecutive tokens within a step.
struct Chunk {
  int first_row, start, count;
  const int* blocks;
};

// Lets several tasks share some rows of attention, a segment of keys each. They merge into `totals`
// in turn and in order, which gives the bits that one task would.
struct Relay {
  int segment;
  float* totals;  // zeros at first; each row has its padded dimensions and two floats more
  int* turn;      // the segment to merge next
};

void await_turn(const Relay& relay);

struct Kernels {
  int lanes, panel, tile_rows;
  bool integer_dot_4, integer_dot_8;  // whether it can use integer inputs with such weights

  void (*matmul)(const Matmul&, Range rows, Range columns, Scratch);
  void (*norm)(const float* x, const float* weight, float eps, int width, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, int width,
                     float* out);
  // Norms and rotates a KV head and its queries, then caches it. `tokens` stay within one page.
  void (*write_cache)(const Attention&, const Chunk&, int kv_head, Range tokens);
  // `rows` counts (token, query head) pairs of that KV head. With no relay it takes every key.
  void (*attend)(const Attention&, const Chunk&, int kv_head, Range rows, const Relay*, Scratch);

  // Passes over a row of logits, for the sampler.
  bool (*all_finite)(const float* x, int n);
  float (*maximum)(const float* x, int n);
  // out = exp((x - shift) * scale); returns the sum.
  float (*exponentiate)(const float* x, int n, float shift, float scale, float* out);
  int (*count_from)(const float* x, int n, float floor);
  float (*sum_from)(const float* x, int n, float floor);
  // Returns how many values it copied. Both bounds are included, and are not negative.
  int (*copy_between)(const float* x, int n, float low, float high, float* out);
  // The index of the first value that is at least `floor`, or n.
  int (*find_from)(const float* x, int n, float floor);

  // Chooses a scale, a zero and one byte of code for each of n weights.
  void (*fit_group)(const float* x, int n, int bits, uint8_t* codes, float* scale, float* zero);

  // Yardsticks for benchmarks. The first returns the operations that it did, on floats or on the
  // integers that go with weights of `bits` bits.
  double (*exercise_arithmetic)(int bits, int rounds);
  float (*exercise_memory)(const float* x, size_t n);
};

}  // namespace fl
