// The ops of firstlight/graph/ops.py, each cutting its work into tasks for the kernels.
#pragma once

#include <functional>
#include <vector>

#include "device.h"
#include "step.h"

namespace fl {

using Op = std::function<void(Device&, Step&)>;

Op embed_op(Matrix table, Rows out);
Op angles_op(std::vector<float> frequencies, std::vector<int> axes, float scale, Rows out);
Op norm_op(Rows x, const float* weight, float eps, Rows out);
Op matmul_op(Matmul matmul);
Op attention_op(Attention attention);
Op keep_drawn_op(std::vector<Rows> buffers);
Op logits_op(Matmul head);

}  // namespace fl
