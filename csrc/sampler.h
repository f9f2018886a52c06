// From one row of logits to a token and its logprobs.
#pragma once

#include "step.h"

namespace fl {

Drawn sample(const Kernels& kernels, const Draw& draw, const float* logits, int vocab,
             Scratch scratch);

}  // namespace fl
