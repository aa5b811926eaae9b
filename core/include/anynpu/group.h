// One rank's end of a group of ranks: collectives, messages and the fused ops.
#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "anynpu/runtime.h"
#include "anynpu/stats.h"
#include "anynpu/types.h"

namespace anynpu {

class Group;
class Transport;

// Key-value rendezvous, private to one group.
class Store {
 public:
  virtual ~Store() = default;
  virtual void set(const std::string& key, std::string_view value) = 0;
  // Blocks until the key is set; throws after the timeout.
  virtual std::string get(const std::string& key, Milliseconds timeout) = 0;
};

struct GroupOptions {
  int rank = 0;
  int size = 1;
  int device = 0;
  std::vector<int> labels;  // the number by which messages name each rank; default 0, 1, ...
  Milliseconds timeout = std::chrono::minutes(30);
  std::shared_ptr<Store> store;
  // Called on all ranks during create(), and only if they form several islands.
  std::function<std::shared_ptr<Transport>()> connect;
  // For a group on devices: the same ranks on the host plugin, for this group's use alone. It
  // carries data between islands and whatever the devices can't. All ranks give one, or none does
  // and create() makes it.
  std::shared_ptr<Group> host_group;
};

// Gets the sender or receiver, or the failure. Runs once, on any thread, and must neither block
// nor destroy the group.
using MessageDone = std::function<void(int peer, std::exception_ptr error)>;

// All ranks call run() in the same order, one call at a time. The other methods are thread-safe.
// A failure that involves peers breaks the group, and every later call throws it again.
class Group {
 public:
  // Called on all ranks, which may have different plugins.
  static std::shared_ptr<Group> create(const Plugin& plugin, const GroupOptions& options);
  // One process drives all ranks, with a thread for each.
  static std::vector<std::shared_ptr<Group>> create_all(
      const Plugin& plugin, std::span<const int> devices,
      Milliseconds timeout = std::chrono::minutes(30));

  // Leaves the group: peers that still wait for this rank fail.
  virtual ~Group() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  // For each rank, the lowest rank of its island.
  [[nodiscard]] virtual const std::vector<int>& islands() const = 0;

  // Checks, runs, counts and dumps. Parts may lie anywhere, and the op's `comm` is filled in here.
  // On host memory the work is done on return; on a device it is ordered on the context's stream.
  virtual Route run(const Collective& collective, const Context& context) = 0;
  virtual Route run(const Op& op, const Context& context) = 0;

  // Whether the message is ordered on a stream by transfer(), rather than posted.
  [[nodiscard]] virtual bool is_stream_ordered(const Message& message) const = 0;
  // Queues messages that do not block each other. Refuses tags and any-source receives.
  virtual void transfer(std::span<const Message> messages, const Context& context) = 0;
  // Starts a message without waiting for the peer. The buffer stays valid until `done` has run,
  // and by then a received one holds the data. If post() throws, `done` does not run.
  virtual void post(const Message& message, const Context& context, MessageDone done) = 0;
  // Lends this thread to posted messages until `finished` holds or the time has passed.
  virtual void progress(const std::function<bool()>& finished, Milliseconds at_most) = 0;

  // Fails pending and later work, here and on the peers.
  virtual void abort(const std::string& reason) noexcept = 0;
  // Throws what broke the group, if anything did. Does not block.
  virtual void check_health() = 0;

  // Asks whether to run the fused op that `key` stands for, in place of the next collective: true
  // on all ranks if all offer an equal key here. A rank that runs the collective without offering
  // answers no, and its call matches the others' next one. Exactly one run() must follow.
  virtual bool offer(uint64_t key, const Context& context) = 0;
};

}  // namespace anynpu
