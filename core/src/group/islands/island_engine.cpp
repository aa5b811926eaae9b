#include "group/islands/island_engine.h"

#include <utility>

#include "group/islands/crossing.h"

namespace anynpu::group {
namespace {

// A receive that waits both inside and outside the island. Whoever claims it ends it.
struct AnySource {
  enum class Side : uint8_t { kNone, kInside, kOutside };

  bool claim(Side side) {
    Side winner = Side::kNone;
    return claimed.compare_exchange_strong(winner, side) || winner == side;
  }

  MessageDone done;
  std::atomic<Side> claimed = Side::kNone;
};

}  // namespace

IslandEngine::IslandEngine(Place place, Layout layout, std::shared_ptr<PluginEngine> local,
                           std::shared_ptr<Transport> transport)
    : Engine(std::move(place)),
      layout_(std::move(layout)),
      link_(this->place(), std::move(transport)),
      meeting_(layout_, link_),
      mail_(this->place(), layout_, link_),
      local_(std::move(local)) {
  link_.start_watching({.tick = [this] { mail_.audit(); },
                        .ended =
                            [this](const Error& failure, bool is_leaving) {
                              if (!is_leaving) local_->abort(failure.what());
                              mail_.fail_all(failure);
                            }});
}

IslandEngine::~IslandEngine() { link_.leave(); }

template <typename Body>
void IslandEngine::call(const Context& context, const Body& body) {
  try {
    link_.begin_call(context.timeout);
    body(Voyage{layout_, *local_, link_, context});
    link_.end_call();
  } catch (...) {
    throw link_.fail(to_error(std::current_exception()));
  }
}

Route IslandEngine::run(const Collective& collective, const Context& context) {
  call(context, [&](const Voyage& voyage) { cross(collective, *this, meeting_, voyage); });
  return Route::kComposed;
}

Route IslandEngine::run(const Op& op, const Context& context) {
  return fused_.run(op, agree_on_fused(op, false, *this, context), context);
}

bool IslandEngine::offer(uint64_t key, const Context& context) {
  const Signature mine = signature_of_offer(key);
  std::vector<Signature> all;
  call(context, [&](const Voyage& voyage) { all = meeting_.hold(mine, 0, voyage); });
  link_.uncount_call();
  return std::ranges::all_of(all,
                             [&](const Signature& theirs) { return theirs.common == mine.common; });
}

std::vector<Signature> IslandEngine::agree(const Signature& mine, const Context& context) {
  std::vector<Signature> all;
  call(context, [&](const Voyage& voyage) {
    all = meeting_.hold(mine, 0, voyage);
    check_same_call(all, place());
  });
  return all;
}

Route IslandEngine::post(const Message& message, const Context& context, MessageDone done) {
  link_.check();
  if (message.peer == ANYNPU_ANY_SOURCE) {
    receive_from_any(message, context, std::move(done));
    return Route::kComposed;
  }
  if (!layout_.is_mate(message.peer)) {
    mail_.post(message, context.timeout, std::move(done));
    return Route::kComposed;
  }
  ++local_messages_;
  post_locally(
      message, context,
      [this, done = std::move(done)](int peer, const std::exception_ptr& error) {
        done(peer, error ? std::make_exception_ptr(link_.fail(to_error(error))) : nullptr);
        --local_messages_;
      },
      nullptr);
  return Route::kNative;
}

void IslandEngine::post_locally(Message message, const Context& context, MessageDone done,
                                Claim claim) {
  if (message.peer != ANYNPU_ANY_SOURCE) message.peer = layout_.seat_of(message.peer);
  local_->post_natively(
      message, context,
      [this, done = std::move(done)](int seat, const std::exception_ptr& error) {
        done(seat >= 0 ? layout_.mates()[seat] : seat, error);
        mail_.notify();
      },
      std::move(claim));
}

void IslandEngine::receive_from_any(const Message& message, const Context& context,
                                    MessageDone done) {
  using Side = AnySource::Side;
  const auto shared = std::make_shared<AnySource>(std::move(done));
  const uint64_t id = mail_.post(
      message, context.timeout,
      [shared](int peer, const std::exception_ptr& error) {
        std::exchange(shared->done, nullptr)(peer, error);
      },
      [shared] { return shared->claim(Side::kOutside); });
  if (shared->claimed == Side::kOutside) return;
  const auto end_inside = [this, shared, id](int peer, const std::exception_ptr& error) {
    if (!shared->claim(Side::kInside)) return;
    shared->done(peer, error ? std::make_exception_ptr(link_.fail(to_error(error))) : nullptr);
    mail_.withdraw(id);
  };
  try {
    post_locally(message, context, end_inside, [shared] { return shared->claim(Side::kInside); });
  } catch (...) {
    end_inside(ANYNPU_ANY_SOURCE, std::current_exception());
  }
}

void IslandEngine::progress(const std::function<bool()>& finished, Milliseconds at_most) {
  if (mail_.is_idle()) return local_->progress(finished, at_most);
  // Both kinds are pending: the island's then advance on its own thread.
  const bool has_local = local_messages_ > 0;
  if (has_local) local_->progress(finished, Milliseconds(0));
  mail_.progress(finished, at_most, !has_local);
}

void IslandEngine::abort(const std::string& reason) noexcept {
  link_.fail({ANYNPU_ABORTED, reason});
}

void IslandEngine::check_health() {
  link_.check();
  try {
    local_->check_health();
  } catch (const Error& error) {
    throw link_.fail(error);
  }
}

std::vector<int> IslandEngine::departed_ranks() { return link_.departed_ranks(); }

}  // namespace anynpu::group
