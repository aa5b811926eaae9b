// The Group that users hold: checks, counts, dumps and remembers each call, around an engine.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <vector>

#include "anynpu/group.h"
#include "group/engine.h"
#include "group/history.h"

namespace anynpu::group {

class CheckedGroup final : public Group {
 public:
  // `id` is equal on all ranks, and tells groups apart in dumps.
  CheckedGroup(const Plugin& plugin, int device, Milliseconds timeout, uint64_t id,
               std::vector<int> islands, std::shared_ptr<Engine> engine);

  [[nodiscard]] int rank() const override { return engine_->rank(); }
  [[nodiscard]] int size() const override { return engine_->size(); }
  [[nodiscard]] const std::vector<int>& islands() const override { return islands_; }

  Route run(const Collective& collective, const Context& context) override;
  Route run(const Op& op, const Context& context) override;
  bool offer(uint64_t key, const Context& context) override;

  [[nodiscard]] QueueMark mark() const override { return engine_->mark(); }
  [[nodiscard]] bool has_reached(QueueMark mark) override { return engine_->has_reached(mark); }
  [[nodiscard]] bool has_buffered_sends() const override { return engine_->has_buffered_sends(); }

  void post(const Message& message, const Context& context, MessageDone done) override;
  void progress(const std::function<bool()>& finished, Milliseconds at_most) override;

  void abort(const std::string& reason) noexcept override;
  void time_out(const Message& message, Milliseconds waited) noexcept override;
  void check_health() override;
  [[nodiscard]] std::vector<anynpu_peer_state> peer_states() override {
    return engine_->peer_states();
  }

 private:
  // Shared with posted messages, which may end after the group.
  struct Log {
    // Adds the last operations to a timeout.
    [[nodiscard]] std::exception_ptr explain(const std::exception_ptr& error) const;

    Place place;
    History history;
  };

  [[nodiscard]] Context checked_context(const Context& context) const;
  void throw_if_broken() const;
  // Only the first failure counts, and its reason goes to the peers.
  void break_group(const std::exception_ptr& error, const std::string& reason) noexcept;
  [[noreturn]] void break_and_rethrow();
  template <typename Body>
  auto breaking_on_failure(const Context& context, const Body& body);
  template <typename Call, typename Body>
  Route run_checked(const Call& call, const Signature& signature, const Context& context,
                    const Body& body);
  Route run_with_copied_inputs(const Collective& collective, const Context& context);

  const Plugin& plugin_;
  int device_;
  Milliseconds timeout_;
  uint64_t id_;
  uint64_t sequence_ = 0;
  std::vector<int> islands_;
  std::shared_ptr<Log> log_;
  std::shared_ptr<Engine> engine_;

  std::mutex failure_mutex_;
  std::exception_ptr failure_;  // set once, before `broken_`
  std::atomic<bool> broken_ = false;
};

}  // namespace anynpu::group
