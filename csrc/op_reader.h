// Reads the ops of firstlight/graph/ops.py, field by field and by name.
#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "program.h"

namespace fl {

// Throws if the kind is unknown, or if a field is missing or was not read.
void add_op(Program& program, const std::string& kind, nanobind::dict fields);

}  // namespace fl
