// Lends a store to a plugin while it finds islands or makes a communicator.
#pragma once

#include <string>
#include <vector>

#include "anynpu/group.h"
#include "group/parts.h"

namespace anynpu::group {

// Called on all ranks, with their device current. Keys start with `prefix`.
struct CommSetup {
  // For each rank, the lowest one that it can share a communicator with.
  [[nodiscard]] std::vector<int> partition() const;
  // The caller owns it.
  [[nodiscard]] anynpu_comm* create() const;

  const Plugin& plugin;
  const Place& place;
  Store& store;
  std::string prefix;
  Milliseconds timeout;
};

}  // namespace anynpu::group
