#include "group/islands/link.h"

#include <pthread.h>

#include <cstring>
#include <utility>

namespace anynpu::group {
namespace {

constexpr Milliseconds kRollCallTime{400};
constexpr Milliseconds kLingerAfterFailure{500};
constexpr Milliseconds kLingerWhenLeaving{2000};
constexpr std::string_view kVanished = "has exited, was killed or was cut off";

// Followed by the failure's text.
struct FarewellHead {
  int64_t status;  // ANYNPU_OK for a rank that leaves in good order
  uint64_t calls;
};

// These say what happened to the group, so every rank can raise them as they are.
bool is_shared(anynpu_status status) {
  return status == ANYNPU_TIMEOUT || status == ANYNPU_MISMATCH || status == ANYNPU_PEER_FAILED;
}

}  // namespace

Link::Link(const Place& place, std::shared_ptr<Transport> transport)
    : place_(place), transport_(std::move(transport)) {}

void Link::start_watching(Observer observer) {
  observer_ = std::move(observer);
  watcher_ = std::thread([this] { watch(); });
  pthread_setname_np(watcher_.native_handle(), "anynpu-islands");
  // A rank that exited without a farewell would look killed, and could lose what it had just sent.
  ExitList<Link>::add(this);
}

// The watching thread does the work: the exiting one has already lost its thread-local state.
void Link::leave_at_exit() {
  {
    const std::lock_guard lock(mutex_);
    is_exiting_ = true;
  }
  broke_.notify_one();
  closed_.wait(false);
}

void Link::leave() {
  ExitList<Link>::remove(this);
  break_with({ANYNPU_ABORTED, "the group has been destroyed"}, true);
  watcher_.join();
}

Transfer Link::send(int peer, int channel, std::span<const std::byte> data) {
  try {
    return {transport_->send(peer, channel, data), peer};
  } catch (const std::exception& symptom) {
    throw loss_of(peer, symptom.what());
  }
}

Transfer Link::receive(int peer, int channel, std::span<std::byte> data) {
  try {
    return {transport_->receive(peer, channel, data), peer};
  } catch (const std::exception& symptom) {
    throw loss_of(peer, symptom.what());
  }
}

bool Link::try_wait(Transfer& transfer) {
  {
    const std::lock_guard lock(mutex_);
    check();
    awaited_.push_back(&transfer);
  }
  bool finished = false;
  std::optional<std::string> symptom;
  try {
    finished = transfer.request->wait();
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

void Link::begin_call(Milliseconds timeout) {
  check();
  timeout_ = timeout;
  note_step();
  transport_->set_mark(++calls_);
  stage_ = Stage::kMeeting;
}

void Link::note_all_arrived() {
  note_step();
  stage_ = Stage::kMoving;
}

void Link::wait(Transfer& transfer, const Context& context) {
  while (!try_wait(transfer)) check_interrupt(context);
  note_step();
}

void Link::end_call() { stage_ = Stage::kIdle; }

void Link::uncount_call() { transport_->set_mark(--calls_); }

void Link::check() const {
  if (broken_.load(std::memory_order_acquire)) throw Error(failure_->status(), failure_->what());
}

Error Link::fail(const Error& error) {
  // A peer that has failed knows better why.
  if (error.status() == ANYNPU_PEER_FAILED) adopt_failures();
  break_with(error, false);
  return {failure_->status(), failure_->what()};
}

void Link::break_with(const Error& error, bool is_leaving) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  failure_.emplace(error.status(), error.what());
  is_leaving_ = is_leaving;
  broken_.store(true, std::memory_order_release);

  const bool shared = is_shared(error.status());
  const FarewellHead head{is_leaving ? ANYNPU_OK
                          : shared   ? error.status()
                                     : ANYNPU_PEER_FAILED,
                          calls_};
  std::string words(reinterpret_cast<const char*>(&head), sizeof(head));
  if (!shared) words += std::format("rank {} aborted the group: ", place_.labels[place_.rank]);
  words += error.what();
  transport_->say_farewell(words.substr(0, Transport::kMaxFarewellBytes));
  for (Transfer* transfer : awaited_) transfer->request->wake();
  broke_.notify_one();
}

std::optional<Link::Departure> Link::departure_of(int peer) {
  const auto words = peer != place_.rank ? transport_->farewell_of(peer) : std::nullopt;
  if (!words) return std::nullopt;
  if (words->empty()) return Departure{gone(peer, kVanished), false, 0};
  FarewellHead head{};
  std::memcpy(&head, words->data(), sizeof(head));
  if (head.status == ANYNPU_OK)
    return Departure{gone(peer, "has left the group"), true, head.calls};
  const Error failure(static_cast<anynpu_status>(head.status), words->substr(sizeof(head)));
  break_with(failure, false);
  return Departure{failure, false, 0};
}

Error Link::gone(int peer, std::string_view how) const {
  return {ANYNPU_PEER_FAILED, std::format("rank {} {}", place_.labels[peer], how)};
}

void Link::adopt_failures() {
  for (int peer = 0; peer < place_.size() && !broken_; ++peer) departure_of(peer);
}

Error Link::loss_of(int peer, std::string_view symptom) {
  const auto departure = broken_ ? std::nullopt : departure_of(peer);
  if (broken_) return {failure_->status(), failure_->what()};
  if (departure) return departure->error;
  log(ANYNPU_LOG_DEBUG, symptom);
  return gone(peer, kVanished);
}

void Link::watch() {
  std::unique_lock lock(mutex_);
  while (!broke_.wait_for(lock, kPollInterval, [&] { return failure_ || is_exiting_; })) {
    lock.unlock();
    tick();
    observer_.tick();
    lock.lock();
  }
  const bool is_exiting = is_exiting_;
  lock.unlock();
  if (is_exiting) break_with({ANYNPU_ABORTED, "the process is exiting"}, true);
  // In this order, the island's other ranks have the farewell when their own waits fail.
  transport_->close(is_leaving_ ? kLingerWhenLeaving : kLingerAfterFailure);
  closed_ = true;
  closed_.notify_all();
  if (!is_exiting) observer_.ended(*failure_, is_leaving_);
}

void Link::tick() {
  std::vector<std::optional<Departure>> departures(place_.size());
  for (int peer = 0; peer < place_.size(); ++peer) {
    departures[peer] = departure_of(peer);
    if (departures[peer]) departed_.add(peer);
  }
  {
    const std::lock_guard lock(mutex_);
    for (Transfer* transfer : awaited_) {
      if (departures[transfer->peer]) ++transfer->ticks_since_departure;
      transfer->request->wake();
    }
  }

  const Stage stage = stage_;
  const uint64_t call = calls_;
  const Milliseconds timeout = timeout_;
  const uint64_t steps = steps_;
  if (std::exchange(seen_steps_, steps) != steps || stage == Stage::kIdle) {
    stuck_since_ = Clock::now();
    ticks_with_dead_peer_ = 0;
    return;
  }
  // Once all have arrived, whoever needs a missing rank is waiting for it directly.
  const Departure* dead = nullptr;
  for (const auto& departure : departures) {
    if (!departure || stage != Stage::kMeeting) continue;
    if (departure->is_orderly && departure->calls < call) fail(departure->error);
    if (!departure->is_orderly) dead = &*departure;
  }
  if (dead != nullptr && ++ticks_with_dead_peer_ > kGraceTicks) fail(dead->error);
  if (broken_ || Clock::now() - stuck_since_ < timeout) return;
  const Error error = timeout_error(call, timeout);
  adopt_failures();  // a rank that timed out just before has not answered
  fail(error);
}

// The rank that this one waits for may itself be waiting, so all are asked how far they are.
Error Link::timeout_error(uint64_t call, Milliseconds timeout) {
  const auto marks = transport_->read_marks(kRollCallTime);
  std::vector<int> late;
  for (int peer = 0; peer < place_.size(); ++peer) {
    if (marks[peer].value_or(0) < call) late.push_back(peer);
  }
  return {ANYNPU_TIMEOUT, std::format("rank {} timed out after {} ms waiting for {}",
                                      place_.labels[place_.rank], timeout.count(),
                                      late.empty() ? "data, though every rank is in the call"
                                                   : name_ranks(late, place_))};
}

}  // namespace anynpu::group
