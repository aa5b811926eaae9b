#include "group/islands/island_engine.h"

#include <utility>

#include "group/islands/island_collective.h"

namespace anynpu::group {
namespace {

enum class MatchSite : uint8_t { kNone, kInside, kOutside };

// A receive that waits both inside and outside the island. Whoever claims it ends it.
struct AnySourceReceive {
  bool claim(MatchSite site) {
    MatchSite winner = MatchSite::kNone;
    return claimed.compare_exchange_strong(winner, site) || winner == site;
  }

  MessageDone done;
  std::atomic<MatchSite> claimed = MatchSite::kNone;
};

}  // namespace

IslandEngine::IslandEngine(Place place, IslandLayout layout, std::shared_ptr<HostEngine> local,
                           std::shared_ptr<Transport> transport)
    : Engine(std::move(place)),
      layout_(std::move(layout)),
      monitor_(this->place(), std::move(transport)),
      headers_(layout_, monitor_),
      remote_messages_(this->place(), layout_, monitor_),
      local_(std::move(local)) {
  monitor_.start_watching({.tick = [this] { remote_messages_.check_deadlines(); },
                           .ended =
                               [this](const Error& failure, bool is_leaving) {
                                 if (!is_leaving) local_->abort(failure.what());
                                 remote_messages_.fail_all(failure);
                               }});
}

IslandEngine::~IslandEngine() { monitor_.leave(); }

template <typename Body>
void IslandEngine::call(const Context& context, const Body& body) {
  try {
    monitor_.begin_call(context.timeout);
    body(IslandCall{layout_, *local_, monitor_, context});
    monitor_.end_call();
  } catch (...) {
    throw monitor_.fail(to_error(std::current_exception()));
  }
}

Route IslandEngine::run(const Collective& collective, const Context& context) {
  call(context, [&](const IslandCall& island_call) {
    run_between_islands(collective, *this, headers_, island_call);
  });
  return Route::kComposed;
}

Route IslandEngine::run(const Op& op, const Context& context) {
  return fused_.run(op, agree_on_fused(op, *this, context), context);
}

bool IslandEngine::offer(uint64_t key, const Context& context) {
  const Signature mine = signature_of_offer(key);
  std::vector<Signature> all;
  call(context,
       [&](const IslandCall& island_call) { all = headers_.exchange(mine, 0, island_call); });
  monitor_.uncount_call();
  return std::ranges::all_of(all,
                             [&](const Signature& theirs) { return theirs.common == mine.common; });
}

std::vector<Signature> IslandEngine::agree(const Signature& mine, const Context& context) {
  std::vector<Signature> all;
  call(context, [&](const IslandCall& island_call) {
    all = headers_.exchange(mine, 0, island_call);
    check_same_call(all, place());
  });
  return all;
}

Route IslandEngine::post(const Message& message, const Context& context, MessageDone done) {
  monitor_.check();
  if (message.peer == ANYNPU_ANY_SOURCE) {
    receive_from_any(message, context, std::move(done));
    return Route::kComposed;
  }
  if (!layout_.is_local(message.peer)) {
    remote_messages_.post(message, context.timeout, std::move(done));
    return Route::kComposed;
  }
  ++local_messages_;
  post_locally(
      message, context,
      [this, done = std::move(done)](int peer, const std::exception_ptr& error) {
        done(peer, error ? std::make_exception_ptr(monitor_.fail(to_error(error))) : nullptr);
        --local_messages_;
      },
      nullptr);
  return Route::kNative;
}

void IslandEngine::post_locally(Message message, const Context& context, MessageDone done,
                                Claim claim) {
  if (message.peer != ANYNPU_ANY_SOURCE) message.peer = layout_.local_rank_of(message.peer);
  local_->post(
      message, context,
      [this, done = std::move(done)](int local_rank, const std::exception_ptr& error) {
        done(local_rank >= 0 ? layout_.local_members()[local_rank] : local_rank, error);
        remote_messages_.notify();
      },
      std::move(claim));
}

void IslandEngine::receive_from_any(const Message& message, const Context& context,
                                    MessageDone done) {
  const auto shared = std::make_shared<AnySourceReceive>(std::move(done));
  const uint64_t id = remote_messages_.post(
      message, context.timeout,
      [shared](int peer, const std::exception_ptr& error) {
        if (shared->claim(MatchSite::kOutside)) std::exchange(shared->done, nullptr)(peer, error);
      },
      [shared] { return shared->claim(MatchSite::kOutside); });
  if (shared->claimed == MatchSite::kOutside) return;
  const auto end_inside = [this, shared, id](int peer, const std::exception_ptr& error) {
    if (!shared->claim(MatchSite::kInside)) return;
    shared->done(peer, error ? std::make_exception_ptr(monitor_.fail(to_error(error))) : nullptr);
    remote_messages_.withdraw(id);
  };
  try {
    post_locally(message, context, end_inside,
                 [shared] { return shared->claim(MatchSite::kInside); });
  } catch (...) {
    end_inside(ANYNPU_ANY_SOURCE, std::current_exception());
  }
}

void IslandEngine::progress(const std::function<bool()>& finished, Milliseconds at_most) {
  if (remote_messages_.is_idle()) return local_->progress(finished, at_most);
  // Both kinds are pending: the local ones then advance on the plugin's own thread.
  const bool has_local = local_messages_ > 0;
  if (has_local) local_->progress(finished, Milliseconds(0));
  remote_messages_.progress(finished, at_most, !has_local);
}

void IslandEngine::abort(const std::string& reason) noexcept {
  monitor_.fail({ANYNPU_ABORTED, reason});
}

void IslandEngine::check_health() {
  monitor_.check();
  try {
    local_->check_health();
  } catch (const Error& error) {
    throw monitor_.fail(error);
  }
}

// Shared memory still tells of this host's ranks once the connections have ended.
std::vector<anynpu_peer_state> IslandEngine::peer_states() {
  const auto local = local_->peer_states();
  std::vector<anynpu_peer_state> states(size());
  for (int peer = 0; peer < size(); ++peer) {
    states[peer] =
        layout_.is_local(peer) ? local[layout_.local_rank_of(peer)] : monitor_.state_of(peer);
  }
  return states;
}

}  // namespace anynpu::group
