// A rank's connections to the rest of its group, and the thread that keeps any wait on them from
// lasting for ever.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "anynpu/transport.h"
#include "group/engine.h"

namespace anynpu::group {

// A send or receive that has started on the transport.
struct Transfer {
  std::unique_ptr<Transport::Operation> operation;
  int peer = 0;
  int ticks_since_departure = 0;
};

// Thread-safe. The first failure breaks the group, and goes to all peers.
class PeerMonitor {
 public:
  // The watching thread looks at the peers and the deadline once a tick, which is kPollInterval.
  // A rank that has gone may have done its share of a call. So it counts as missing only once the
  // call has stood still this long; in ticks, which a stalled machine does not use up.
  static constexpr int kGraceTicks = 7;

  struct Departure {
    Error error;
    bool is_orderly;
    uint64_t calls;  // that the peer had entered, if it left in good order
  };

  // Both run on the watching thread.
  struct Callbacks {
    std::function<void()> tick;
    std::function<void(const Error& failure, bool is_leaving)> ended;
  };

  PeerMonitor(const Place& place, std::shared_ptr<Transport> transport);
  void start_watching(Callbacks callbacks);
  // Tells the peers, and ends the watching thread.
  void leave();
  // The same for a process that ends well with the group open; no callback runs.
  void leave_at_exit();

  // These throw if the peer has gone, but that alone does not break the group.
  Transfer send(int peer, int channel, std::span<const std::byte> data);
  Transfer receive(int peer, int channel, std::span<std::byte> data);
  // Returns false when woken, as it is at every tick.
  bool try_wait(Transfer& transfer);

  // One collective call at a time. Its waits, also those inside the island, share a deadline that
  // each step renews.
  void begin_call(Milliseconds timeout);
  void note_all_arrived();
  void note_step() { steps_.fetch_add(1, std::memory_order_relaxed); }
  void wait(Transfer& transfer, const Context& context);
  void end_call();
  // Follows an offer to fuse. Peers need not have made one, and all ranks must number calls alike.
  void uncount_call();
  [[nodiscard]] uint64_t calls() const { return calls_; }

  // Breaks the group, and returns its first failure.
  Error fail(const Error& error);
  void check() const;
  [[nodiscard]] bool is_broken() const { return broken_; }
  // Empty while the peer is there. If it has failed, this rank fails likewise.
  std::optional<Departure> departure_of(int peer);
  // As of the latest tick, or of the failure that ended the ticks.
  [[nodiscard]] anynpu_peer_state state_of(int peer) const { return states_[peer]; }
  // Why the peer can't be reached.
  Error loss_of(int peer, std::string_view symptom);

 private:
  void break_with(const Error& error, bool is_leaving);
  Error note_departure(int peer, anynpu_peer_state state);
  void adopt_failures();
  void follow_own_notice();
  void watch();
  void tick();
  [[nodiscard]] Error name_late_ranks(uint64_t call, Milliseconds timeout);

  const Place& place_;
  std::shared_ptr<Transport> transport_;
  Callbacks callbacks_;

  std::mutex mutex_;
  std::condition_variable wake_watcher_;
  std::optional<Error> failure_;  // set once, before `broken_`
  std::atomic<bool> broken_ = false;
  bool is_leaving_ = false;
  bool is_exiting_ = false;
  std::atomic<bool> closed_ = false;
  std::vector<std::atomic<anynpu_peer_state>> states_;
  std::vector<Transfer*> awaited_;

  enum class CallStage : uint8_t { kIdle, kArriving, kMoving };
  std::atomic<CallStage> stage_ = CallStage::kIdle;
  std::atomic<uint64_t> calls_ = 0;
  std::atomic<uint64_t> steps_ = 0;
  std::atomic<Milliseconds> timeout_{};

  // The watching thread's own.
  uint64_t seen_steps_ = 0;
  Clock::time_point stuck_since_;
  int ticks_with_dead_peer_ = 0;
  std::thread watcher_;
};

}  // namespace anynpu::group
