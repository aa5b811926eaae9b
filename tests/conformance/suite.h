// Which cases run on which ranks.
#pragma once

#include "report.h"

namespace anynpu::conformance {

// One of `settings.ranks` processes, each with a device of its own.
void run_as_rank(const Settings& settings, int rank);
// One process with a thread for each device.
void run_as_threads(const Settings& settings);

}  // namespace anynpu::conformance
