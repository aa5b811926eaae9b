#include "group/device/group_health.h"

#include <algorithm>

#include "group/device/communicator.h"

namespace anynpu::group {
namespace {

// Whatever broke the group, to later callers it is communication that failed.
Error as_group_failure(const Error& error) {
  const anynpu_status status = error.status();
  const bool is_kept =
      status == ANYNPU_TIMEOUT || status == ANYNPU_PEER_FAILED || status == ANYNPU_MISMATCH;
  return {is_kept ? status : ANYNPU_ABORTED, error.what()};
}

}  // namespace

void GroupHealth::add(const std::shared_ptr<Communicator>& communicator) {
  {
    const std::lock_guard lock(mutex_);
    communicators_.push_back(communicator);
  }
  if (is_broken_) communicator->abort(*failure_);
}

Error GroupHealth::fail(const Error& error) noexcept {
  std::unique_lock lock(mutex_);
  if (failure_) return *failure_;
  failure_ = as_group_failure(error);
  is_broken_ = true;
  const auto communicators = communicators_;
  lock.unlock();
  host_->abort(error.what());  // first: it tells the peers why, which an SDK can't
  for (const auto& entry : communicators) {
    if (const auto communicator = entry.lock()) communicator->abort(*failure_);
  }
  return *failure_;
}

Error GroupHealth::fail_from_device(const Error& symptom, Milliseconds patience) {
  const bool has_peers = host_->size() > 1;
  for (const Backoff backoff; has_peers && !is_broken_; backoff.pause()) {
    try {
      host_->check_health();
      // A rank that has left in good order explains nothing by itself.
      const auto states = host_->peer_states();
      const auto lost = std::ranges::find(states, ANYNPU_PEER_LOST);
      if (lost != states.end()) {
        throw departure_error(host_->place().labels[lost - states.begin()], *lost);
      }
    } catch (const Error& cause) {
      return fail(cause);
    }
    if (backoff.elapsed() >= patience) break;
  }
  return fail(symptom);
}

void GroupHealth::check() const {
  if (is_broken_) throw Error(*failure_);
}

void GroupHealth::check_present(std::span<const int> ranks) const {
  const auto states = host_->peer_states();
  for (int rank = 0; rank < host_->size(); ++rank) {
    if (states[rank] == ANYNPU_PEER_PRESENT) continue;
    if (!ranks.empty() && std::ranges::count(ranks, rank) == 0) continue;
    host_->check_health();  // has the reason that a failed rank gave
    throw departure_error(host_->place().labels[rank], states[rank]);
  }
}

}  // namespace anynpu::group
