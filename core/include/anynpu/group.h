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
};

// Gets the sender or receiver, or the failure. Runs once, on any thread, and must neither block
// nor destroy the group.
using MessageDone = std::function<void(int peer, std::exception_ptr error)>;

// Lower tags belong to the group itself.
inline constexpr int32_t kLowestTag = -(1 << 30);

// A point in the calls that a group has queued on a device.
struct QueueMark {
  uint64_t launched = 0;
  uint64_t gated = 0;
};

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

  // Leaves the group, after what a device has queued: peers that still wait for this rank fail.
  virtual ~Group() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  // For each rank, the lowest rank of its island.
  [[nodiscard]] virtual const std::vector<int>& islands() const = 0;

  // Checks, runs, counts and dumps. Parts may lie anywhere, and the op's `comm` is filled in here.
  // On host memory the work is done on return; on a device it is ordered on the context's stream.
  virtual Route run(const Collective& collective, const Context& context) = 0;
  virtual Route run(const Op& op, const Context& context) = 0;
  // Asks whether to run the fused op that `key` stands for, in place of the next collective: true
  // on all ranks if all offer an equal key here. A rank that runs the collective without offering
  // answers no, and its call matches the others' next one. Exactly one run() must follow.
  virtual bool offer(uint64_t key, const Context& context) = 0;

  // For waiting until a device has done the calls so far. has_reached() throws if the group broke.
  [[nodiscard]] virtual QueueMark mark() const = 0;
  [[nodiscard]] virtual bool has_reached(QueueMark mark) = 0;
  // Whether sends that have ended for their caller have yet to leave this process.
  [[nodiscard]] virtual bool has_buffered_sends() const = 0;

  // Starts a message without waiting for the peer. The buffer stays valid until `done` has run,
  // and by then a received one holds the data. If post() throws, `done` does not run. On a device
  // the message comes after the work that the context's stream holds.
  virtual void post(const Message& message, const Context& context, MessageDone done) = 0;
  // Lends this thread to posted messages until `finished` holds or the time has passed.
  virtual void progress(const std::function<bool()>& finished, Milliseconds at_most) = 0;

  // Fails pending and later work, here and on the peers.
  virtual void abort(const std::string& reason) noexcept = 0;
  // The same, because the caller has waited that long for a message.
  virtual void time_out(const Message& message, Milliseconds waited) noexcept = 0;
  // Throws what broke the group, if anything did. Does not block.
  virtual void check_health() = 0;
  // By rank. Does not block, and works after a failure.
  [[nodiscard]] virtual std::vector<anynpu_peer_state> peer_states() = 0;
};

// Says why the rank with this label is not present.
Error departure_error(int label, anynpu_peer_state state);

}  // namespace anynpu
