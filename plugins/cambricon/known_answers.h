// Several of CNNL's enum values are known only from older releases or from other libraries. So no
// kernel is used before it has given the right answers on the card itself.
#pragma once

#include <set>

#include "plugins/cambricon/kernels.h"

namespace anynpu::cambricon {

// Runs tiny ops on the current device, on a queue and memory of their own. Throws unless float32
// copy, add, maximum and matmul are right; any other variant that is missing, wrong or fails is
// left out.
std::set<Ability> prove_abilities(int device, cnnlHandle_t handle);

}  // namespace anynpu::cambricon
