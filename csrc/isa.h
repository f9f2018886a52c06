// Which kernels this processor can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kernels.h"

namespace fl {

// By name, fastest first.
std::vector<std::pair<std::string, const Kernels*>> supported_kernels();

}  // namespace fl
