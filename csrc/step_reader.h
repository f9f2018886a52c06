// Runs a step that is given as firstlight.graph.batch.Chunk objects.
#pragma once

#include <nanobind/nanobind.h>

#include "program.h"

namespace fl {

nanobind::list run_step(Program& program, nanobind::list chunks);

}  // namespace fl
