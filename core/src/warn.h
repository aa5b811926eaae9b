#pragma once

#include <exception>

#include "anynpu/registry.h"

namespace anynpu {

// Destructors can't throw, and a failed clean-up should not pass unseen.
template <typename Body>
void warn_on_failure(const Body& body) noexcept {
  try {
    body();
  } catch (const std::exception& error) {
    log(ANYNPU_LOG_WARNING, error.what());
  }
}

}  // namespace anynpu
