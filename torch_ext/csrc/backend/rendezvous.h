// How the ranks of a new process group find each other in a store that earlier groups may have
// written to.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "anynpu/group.h"

namespace anynpu::torch_ext {

// Polls where c10d's stores would block: Ctrl-C ends the wait, other threads keep the use of the
// store, and a FileStore answers sooner.
class PolledStore : public Store {
 public:
  std::string get(const std::string& key, Milliseconds timeout) final;
  virtual std::optional<std::string> find(const std::string& key) = 0;
  // Polls at most so long, and returns whether the condition came to hold.
  bool wait(Milliseconds timeout, const std::function<bool()>& reached);

 private:
  // Throws if a rank is known to be dead.
  virtual void check_peers() = 0;
};

struct Handshake {
  std::string prefix;  // for keys that no earlier group has used
  std::string flags;   // one byte of flags from each rank
};

// Called on all ranks. A timeout's message names the missing ones by their global ranks.
Handshake handshake(PolledStore& store, int rank, std::span<const int> global_ranks, char flags,
                    Milliseconds timeout);

}  // namespace anynpu::torch_ext
