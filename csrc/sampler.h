// From one row of logits to a token and its logprobs.
#pragma once

#include "step.h"

namespace fl {

// Where the sample asks for processed scores, `logits` are overwritten by those.
Sampled sample_token(const Kernels& kernels, const Sample& sample, float* logits, int vocab,
                     Scratch scratch);

}  // namespace fl
