// From one row of logits to a token and its logprobs.
#pragma once

#include "step.h"

namespace fl {

// Where the draw asks for processed scores, `logits` are overwritten by those.
Drawn sample(const Kernels& kernels, const Draw& draw, float* logits, int vocab, Scratch scratch);

}  // namespace fl
