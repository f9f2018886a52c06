#include "ops.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "sampler.h"

namespace fl {
namespace {

// Handing out a task costs about as much as a pass over this many floats.
constexpr int kTaskFloats = 8192;

float* row_of(const Rows& rows, int row) { return rows.data + row * rows.stride; }

template <class Body>
void each_row(Device& device, int rows, int cost, const Body& body) {
  const int tasks = ceil_div(rows, ceil_div(kTaskFloats, cost));
  device.run(tasks, [&](int task, Scratch) {
    const Range range = even_piece(rows, tasks, task);
    for (int row = range.begin; row < range.end; ++row) body(row);
  });
}

void run_matmul(Device& device, const Matmul& op, int rows) {
  const int panel = op.weight.panel, panels = ceil_div(op.weight.columns, panel);
  const int tile = device.kernels.tile_rows, tiles = ceil_div(rows, tile);
  const int row_blocks = ceil_div(tiles, kBlockRows / tile);
  // A multiple of the threads, so that they finish together.
  const int fewest = ceil_div(panels, kBlockColumns / panel);
  const int column_blocks = std::min(panels, round_up(fewest, device.threads()));
  device.run(row_blocks * column_blocks, [&](int task, Scratch scratch) {
    const Range r = even_piece(tiles, row_blocks, task / column_blocks);
    const Range c = even_piece(panels, column_blocks, task % column_blocks);
    device.kernels.matmul(op, {r.begin * tile, std::min(rows, r.end * tile)},
                          {c.begin * panel, c.end * panel}, scratch);
  });
}

struct Piece {
  const Chunk* chunk;
  Range range;
};

}  // namespace

void* take_bytes(Scratch& scratch, size_t bytes) {
  const size_t lines = (bytes + 63) / 64 * 64;
  if (lines > size_t(scratch.end - scratch.next)) {
    throw std::length_error("a kernel needs more scratch than the plan gave it");
  }
  scratch.next += lines;
  return scratch.next - lines;
}

Op embed_op(Matrix table, Rows out) {
  return [=](Device& device, Step& step) {
    each_row(device, step.rows, 16 * out.width, [&](int row) {
      float* const to = row_of(out, row);
      if (const float* given = step.embeddings[row]) {
        std::copy_n(given, out.width, to);
        return;
      }
      with_type(table.dtype, [&](auto type) {
        using T = decltype(type);
        const T* column = column_start<T>(table, step.tokens[row]);
        for (int k = 0; k < out.width; ++k) to[k] = widen(column[lane_index<T>(k, 0, table.panel)]);
      });
    });
  };
}

Op angles_op(std::vector<float> frequencies, std::vector<int> axes, float scale, Rows out) {
  return [=](Device& device, Step& step) {
    const int pairs = int(frequencies.size());
    each_row(device, step.rows, 64 * pairs, [&](int row) {
      float* const to = row_of(out, row);
      for (int i = 0; i < pairs; ++i) {
        // In float32, because that is the rounding that models were trained with.
        const float angle = float(step.positions[row * kPositionAxes + axes[i]]) * frequencies[i];
        to[i] = std::cos(angle) * scale;
        to[pairs + i] = std::sin(angle) * scale;
      }
    });
  };
}

Op norm_op(Rows x, const float* weight, float eps, Rows out) {
  return [=](Device& device, Step& step) {
    each_row(device, step.rows, x.width, [&](int row) {
      device.kernels.norm(row_of(x, row), weight, eps, x.width, row_of(out, row));
    });
  };
}

Op matmul_op(Matmul matmul) {
  return [=](Device& device, Step& step) { run_matmul(device, matmul, step.rows); };
}

Op attention_op(Attention op) {
  return [=](Device& device, Step& step) {
    const int kv_heads = op.cache.heads, group = op.heads / kv_heads;
    std::vector<Piece> pages, blocks;
    for (const Chunk& chunk : step.chunks) {
      for (int t = 0; t < chunk.count; t = pages.back().range.end) {
        const int room = kPageTokens - (chunk.start + t) % kPageTokens;
        pages.push_back({&chunk, {t, std::min(chunk.count, t + room)}});
      }
      // Later rows see more keys. Starting with them leaves the short tasks to even out the end.
      for (int end = chunk.count * group; end > 0; end -= kAttentionRows) {
        blocks.push_back({&chunk, {std::max(0, end - kAttentionRows), end}});
      }
    }
    // Every chunk is cached before any attends, so one may read a prefix that another brings.
    device.run(int(pages.size()) * kv_heads, [&](int task, Scratch) {
      const Piece& page = pages[task / kv_heads];
      device.kernels.write_cache(op, *page.chunk, task % kv_heads, page.range);
    });
    const int count = int(blocks.size());
    device.run(count * kv_heads, [&](int task, Scratch scratch) {
      const Piece& block = blocks[task % count];
      device.kernels.attend(op, *block.chunk, task / count, block.range, scratch);
    });
  };
}

Op keep_drawn_op(std::vector<Rows> buffers) {
  return [=](Device&, Step& step) {
    step.rows = int(step.draws.size());
    for (const Rows& buffer : buffers) {
      for (int to = 0; to < step.rows; ++to) {
        const int from = step.draws[to].row;
        if (from != to) std::copy_n(row_of(buffer, from), buffer.width, row_of(buffer, to));
      }
    }
  };
}

Op logits_op(Matmul head) {
  return [=](Device& device, Step& step) {
    step.drawn.resize(step.rows);
    for (int first = 0; first < step.rows; first += head.out.capacity) {
      const int rows = std::min(head.out.capacity, step.rows - first);
      Matmul part = head;
      part.x.data = row_of(head.x, first);
      run_matmul(device, part, rows);
      device.run(rows, [&](int row, Scratch scratch) {
        step.drawn[first + row] = sample(device.kernels, step.draws[first + row],
                                         row_of(head.out, row), head.out.width, scratch);
      });
    }
  };
}

}  // namespace fl
