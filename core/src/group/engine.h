// What does a group's work, once the arguments are checked. Engines are built on one another, so
// they neither count nor dump.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "anynpu/group.h"
#include "anynpu/process.h"
#include "group/parts.h"
#include "group/signature.h"

namespace anynpu::group {

using Clock = RunningClock;

// For a receive that also waits elsewhere; as anynpu_completion's `claim`.
using Claim = std::function<bool()>;

// Throws ANYNPU_INTERRUPTED after Ctrl-C.
void check_interrupt(const Context& context);

// Any exception as an Error.
Error to_error(const std::exception_ptr& error);

// Throws ANYNPU_MISMATCH unless what was sent fits the receive. The ranks are given by label.
void check_fits(anynpu_dtype dtype, size_t bytes, const Message& receive, int sender, int receiver);

Error message_timeout(const Message& message, Milliseconds waited, const Place& place);

// What a composition needs of its group.
class CollectiveRunner {
 public:
  explicit CollectiveRunner(Place place) : place_(std::move(place)) {}
  CollectiveRunner(const CollectiveRunner&) = delete;
  CollectiveRunner& operator=(const CollectiveRunner&) = delete;
  virtual ~CollectiveRunner() = default;

  [[nodiscard]] const Place& place() const { return place_; }
  [[nodiscard]] int rank() const { return place_.rank; }
  [[nodiscard]] int size() const { return place_.size(); }

  virtual Route run(const Collective& collective, const Context& context) = 0;
  virtual void abort(const std::string& reason) noexcept = 0;

 private:
  Place place_;
};

// The methods are Group's. Contexts come with their timeout filled in and their device current.
class Engine : public CollectiveRunner {
 public:
  using CollectiveRunner::CollectiveRunner;
  using CollectiveRunner::run;

  virtual Route run(const Op& op, const Context& context) = 0;
  virtual bool offer(uint64_t /*key*/, const Context& /*context*/) { return false; }

  [[nodiscard]] virtual QueueMark mark() const { return {}; }
  virtual bool has_reached(QueueMark /*mark*/) { return true; }
  [[nodiscard]] virtual bool has_buffered_sends() const { return false; }

  virtual Route post(const Message& message, const Context& context, MessageDone done) = 0;
  virtual void progress(const std::function<bool()>& finished, Milliseconds at_most) = 0;

  // Throws a failure that was found in the background. Unlike check_health(), it looks for none.
  virtual void throw_if_broken() const {}
  // The group's failure is being thrown to a caller.
  virtual void note_raised() {}
  virtual void check_health() = 0;
  virtual std::vector<anynpu_peer_state> peer_states() = 0;

  // For engines on host memory: returns all ranks' signatures, or throws if their calls differ.
  virtual std::vector<Signature> agree(const Signature& mine, const Context& context);
  // Throws unless the signatures show that the ranks agree on the parts' lengths too.
  void check_lengths(const Collective& collective, std::span<const Signature> all,
                     const Context& context);

  // For engines on host memory: every rank's items, of which each has as many.
  template <typename Item>
  std::vector<Item> all_gather(std::span<const Item> mine, const Context& context) {
    std::vector<Item> all(mine.size() * size());
    all_gather_bytes(std::as_bytes(mine), all.data(), context);
    return all;
  }

 private:
  void all_gather_bytes(std::span<const std::byte> mine, void* all, const Context& context);
};

}  // namespace anynpu::group
