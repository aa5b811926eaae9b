#include "group/islands/peer_monitor.h"

#include <pthread.h>

#include <cstring>
#include <utility>

namespace anynpu::group {
namespace {

constexpr Milliseconds kMarkQueryTime{400};
constexpr Milliseconds kLingerAfterFailure{500};
constexpr Milliseconds kLingerWhenLeaving{2000};

// Starts the notice that a rank sends when it goes. The failure's text follows.
struct NoticeHead {
  anynpu_status status;  // ANYNPU_OK for a rank that leaves in good order
  int32_t is_exiting;
};

std::pair<NoticeHead, Error> parse_notice(const std::string& text) {
  NoticeHead head{};
  std::memcpy(&head, text.data(), sizeof(head));
  return {head, Error(head.status, text.substr(sizeof(head)))};
}

}  // namespace

PeerMonitor::PeerMonitor(const Place& place, std::shared_ptr<Transport> transport)
    : place_(place), transport_(std::move(transport)), states_(place.size()) {}

void PeerMonitor::start_watching(Callbacks callbacks) {
  callbacks_ = std::move(callbacks);
  watcher_ = std::thread([this] { watch(); });
  pthread_setname_np(watcher_.native_handle(), "anynpu-islands");
  // A rank that exited without a notice would look killed, and could lose what it had just sent.
  ExitList<PeerMonitor>::add(this);
}

// The watching thread does the work: the exiting one has already lost its thread-local state.
void PeerMonitor::leave_at_exit() {
  {
    const std::lock_guard lock(mutex_);
    is_exiting_ = true;
  }
  wake_watcher_.notify_one();
  closed_.wait(false);
}

void PeerMonitor::leave() {
  ExitList<PeerMonitor>::remove(this);
  break_with({ANYNPU_ABORTED, "the group has been destroyed"}, true);
  watcher_.join();
}

Transfer PeerMonitor::send(int peer, int channel, std::span<const std::byte> data) {
  try {
    return {transport_->send(peer, channel, data), peer};
  } catch (const std::exception& symptom) {
    throw loss_of(peer, symptom.what());
  }
}

Transfer PeerMonitor::receive(int peer, int channel, std::span<std::byte> data) {
  try {
    return {transport_->receive(peer, channel, data), peer};
  } catch (const std::exception& symptom) {
    throw loss_of(peer, symptom.what());
  }
}

bool PeerMonitor::try_wait(Transfer& transfer) {
  {
    const std::lock_guard lock(mutex_);
    check();
    awaited_.push_back(&transfer);
  }
  bool finished = false;
  std::optional<std::string> symptom;
  try {
    finished = transfer.operation->wait();
  } catch (const std::exception& error) {
    symptom.emplace(error.what());
  }
  {
    const std::lock_guard lock(mutex_);
    std::erase(awaited_, &transfer);
  }
  if (symptom) throw loss_of(transfer.peer, *symptom);
  if (!finished && transfer.ticks_since_departure > kGraceTicks) {
    throw loss_of(transfer.peer, "a message was cut short");
  }
  return finished;
}

void PeerMonitor::begin_call(Milliseconds timeout) {
  check();
  timeout_ = timeout;
  note_step();
  transport_->set_mark(++calls_);
  stage_ = CallStage::kArriving;
}

void PeerMonitor::note_all_arrived() {
  note_step();
  stage_ = CallStage::kMoving;
}

void PeerMonitor::wait(Transfer& transfer, const Context& context) {
  while (!try_wait(transfer)) check_interrupt(context);
  note_step();
}

void PeerMonitor::end_call() { stage_ = CallStage::kIdle; }

void PeerMonitor::uncount_call() { transport_->set_mark(--calls_); }

void PeerMonitor::check() const {
  if (broken_.load(std::memory_order_acquire)) throw Error(failure_->status(), failure_->what());
}

Error PeerMonitor::fail(const Error& error) {
  // A failed peer's own notice gives a better reason than the lost connection does.
  if (error.status() == ANYNPU_PEER_FAILED) adopt_failures();
  break_with(error, false);
  return {failure_->status(), failure_->what()};
}

void PeerMonitor::break_with(const Error& error, bool is_leaving) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  failure_.emplace(error.status(), error.what());
  is_leaving_ = is_leaving;
  broken_.store(true, std::memory_order_release);

  const bool shared = concerns_group(error.status());
  const NoticeHead head{is_leaving ? ANYNPU_OK
                        : shared   ? error.status()
                                   : ANYNPU_PEER_FAILED,
                        is_exiting_ ? 1 : 0};
  std::string text(reinterpret_cast<const char*>(&head), sizeof(head));
  if (!shared && !is_leaving)
    text += std::format("rank {} aborted the group: ", place_.labels[place_.rank]);
  text += error.what();
  transport_->send_notice(text.substr(0, Transport::kMaxNoticeBytes));
  for (Transfer* transfer : awaited_) transfer->operation->wake();
  wake_watcher_.notify_one();
}

std::optional<PeerMonitor::Departure> PeerMonitor::departure_of(int peer) {
  const auto notice = peer != place_.rank ? transport_->notice_of(peer) : std::nullopt;
  if (!notice) return std::nullopt;
  if (notice->text.empty()) return Departure{note_departure(peer, ANYNPU_PEER_LOST), false, 0};
  const auto [head, failure] = parse_notice(notice->text);
  if (head.status == ANYNPU_OK) {
    return Departure{note_departure(peer, ANYNPU_PEER_LEFT), true, notice->mark};
  }
  states_[peer] = ANYNPU_PEER_BROKEN;
  break_with(failure, false);
  return Departure{failure, false, 0};
}

Error PeerMonitor::note_departure(int peer, anynpu_peer_state state) {
  // Once this rank has closed its own connections, every peer looks lost.
  if (!broken_) states_[peer] = state;
  return departure_error(place_.labels[peer], state);
}

void PeerMonitor::adopt_failures() {
  for (int peer = 0; peer < place_.size() && !broken_; ++peer) departure_of(peer);
}

// If another group on the same connections has told the peers that this rank is going, this group
// ends in the same way.
void PeerMonitor::follow_own_notice() {
  const auto notice = broken_ ? std::nullopt : transport_->notice_of(place_.rank);
  if (!notice) return;
  for (int peer = 0; peer < place_.size(); ++peer) departure_of(peer);  // for state_of()
  const auto [head, failure] = parse_notice(notice->text);
  if (head.status != ANYNPU_OK) {
    break_with(failure, false);
    return;
  }
  if (head.is_exiting != 0) {
    const std::lock_guard lock(mutex_);
    is_exiting_ = true;
  }
  break_with({ANYNPU_ABORTED, failure.what()}, true);
}

Error PeerMonitor::loss_of(int peer, std::string_view symptom) {
  follow_own_notice();
  const auto departure = broken_ ? std::nullopt : departure_of(peer);
  if (broken_) return {failure_->status(), failure_->what()};
  if (departure) return departure->error;
  log(ANYNPU_LOG_DEBUG, symptom);
  return note_departure(peer, ANYNPU_PEER_LOST);
}

void PeerMonitor::watch() {
  std::unique_lock lock(mutex_);
  while (!wake_watcher_.wait_for(lock, kPollInterval, [&] { return failure_ || is_exiting_; })) {
    lock.unlock();
    tick();
    callbacks_.tick();
    lock.lock();
  }
  const bool is_exiting = is_exiting_;
  lock.unlock();
  if (is_exiting) break_with({ANYNPU_ABORTED, "the process is exiting"}, true);
  // In this order, the island's other ranks have the notice when their own waits fail.
  transport_->close(is_leaving_ ? kLingerWhenLeaving : kLingerAfterFailure);
  closed_ = true;
  closed_.notify_all();
  if (!is_exiting) callbacks_.ended(*failure_, is_leaving_);
}

void PeerMonitor::tick() {
  follow_own_notice();
  std::vector<std::optional<Departure>> departures(place_.size());
  for (int peer = 0; peer < place_.size(); ++peer) departures[peer] = departure_of(peer);
  {
    const std::lock_guard lock(mutex_);
    for (Transfer* transfer : awaited_) {
      if (departures[transfer->peer]) ++transfer->ticks_since_departure;
      transfer->operation->wake();
    }
  }

  const CallStage stage = stage_;
  const uint64_t call = calls_;
  const Milliseconds timeout = timeout_;
  const uint64_t steps = steps_;
  if (std::exchange(seen_steps_, steps) != steps || stage == CallStage::kIdle) {
    stuck_since_ = Clock::now();
    ticks_with_dead_peer_ = 0;
    return;
  }
  // Once all have arrived, whoever needs a missing rank is waiting for it directly.
  const Departure* dead = nullptr;
  for (const auto& departure : departures) {
    if (!departure || stage != CallStage::kArriving) continue;
    if (departure->is_orderly && departure->calls < call) fail(departure->error);
    if (!departure->is_orderly) dead = &*departure;
  }
  if (dead != nullptr && ++ticks_with_dead_peer_ > kGraceTicks) fail(dead->error);
  if (broken_ || Clock::now() - stuck_since_ < timeout) return;
  const Error error = name_late_ranks(call, timeout);
  adopt_failures();  // a rank that timed out just before has not answered
  fail(error);
}

// The rank that this one waits for may itself be waiting, so all are asked how far they are.
Error PeerMonitor::name_late_ranks(uint64_t call, Milliseconds timeout) {
  const auto marks = transport_->read_marks(kMarkQueryTime);
  std::vector<int> late;
  for (int peer = 0; peer < place_.size(); ++peer) {
    if (marks[peer].value_or(0) < call) late.push_back(peer);
  }
  return timeout_error(
      timeout.count(),
      late.empty() ? "data, though every rank is in the call" : name_ranks(late, place_), place_);
}

}  // namespace anynpu::group
