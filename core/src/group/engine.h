// What does a group's work, once the arguments are checked. Engines are built on one another, so
// they neither count nor dump.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "anynpu/group.h"
#include "anynpu/process.h"
#include "group/parts.h"
#include "group/signature.h"

namespace anynpu::group {

using Clock = std::chrono::steady_clock;

// For a receive that also waits elsewhere; as anynpu_completion's `claim`.
using Claim = std::function<bool()>;

// Throws ANYNPU_INTERRUPTED after Ctrl-C.
void check_interrupt(const Context& context);

// Any exception as an Error.
Error to_error(const std::exception_ptr& error);

// A set of ranks that one thread adds to while others read it.
class SharedRanks {
 public:
  void add(int rank) {
    const std::lock_guard lock(mutex_);
    ranks_.insert(rank);
  }
  [[nodiscard]] std::vector<int> list() const {
    const std::lock_guard lock(mutex_);
    return {ranks_.begin(), ranks_.end()};
  }

 private:
  mutable std::mutex mutex_;
  std::set<int> ranks_;
};

// The methods are Group's. Contexts come with their timeout filled in and their device current.
class Engine {
 public:
  explicit Engine(Place place) : place_(std::move(place)) {}
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  virtual ~Engine() = default;

  [[nodiscard]] const Place& place() const { return place_; }
  [[nodiscard]] int rank() const { return place_.rank; }
  [[nodiscard]] int size() const { return place_.size(); }

  virtual Route run(const Collective& collective, const Context& context) = 0;
  virtual Route run(const Op& op, const Context& context) = 0;
  virtual bool offer(uint64_t /*key*/, const Context& /*context*/) { return false; }

  [[nodiscard]] virtual bool is_stream_ordered(const Message& /*message*/) const { return false; }
  virtual void transfer(std::span<const Message> messages, const Context& context);
  virtual Route post(const Message& message, const Context& context, MessageDone done) = 0;
  virtual void progress(const std::function<bool()>& finished, Milliseconds at_most) = 0;

  virtual void abort(const std::string& reason) noexcept = 0;
  virtual void check_health() = 0;

  // For engines on host memory: the ranks that are known to have gone, in good order or not.
  virtual std::vector<int> departed_ranks() { return {}; }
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

  Place place_;
};

}  // namespace anynpu::group
