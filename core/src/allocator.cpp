#include "anynpu/allocator.h"

#include <malloc.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "allocator_pages.h"
#include "allocator_pool.h"
#include "anynpu/runtime.h"
#include "anynpu/types.h"
#include "tracker/work_tracker.h"
#include "warn.h"

namespace anynpu {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kBlockStep = 512;
constexpr size_t kSpareBytes = 32;
constexpr size_t kLargestSmallBlock = kMiB / 4;
constexpr size_t kSegmentStep = 2 * kMiB;
constexpr size_t kResidentSlack = 8 * kMiB;
// As in glibc's malloc, larger blocks go back to the system when they are freed.
constexpr size_t kKeptScratch = 32 * kMiB;
constexpr size_t kKeptResults = 4;
constexpr size_t kLargestRequest = size_t{1} << 60;  // so that rounding cannot overflow

constexpr auto kGauges = std::to_array({&MemoryStats::blocks, &MemoryStats::requested_bytes,
                                        &MemoryStats::allocated_bytes, &MemoryStats::active_bytes,
                                        &MemoryStats::segments, &MemoryStats::reserved_bytes});

void add(Gauge& gauge, size_t amount) {
  gauge.current += static_cast<int64_t>(amount);
  gauge.added += static_cast<int64_t>(amount);
  gauge.peak = std::max(gauge.peak, gauge.current);
}

void remove(Gauge& gauge, size_t amount) {
  gauge.current -= static_cast<int64_t>(amount);
  gauge.removed += static_cast<int64_t>(amount);
}

std::string in_mib(auto bytes) {
  return std::format("{:.2f} MiB", static_cast<double>(bytes) / kMiB);
}

// As is_idle(), but work that a failure has dropped counts as done.
bool has_drained(const Context& context) {
  const DeviceGuard guard(context);
  WorkTracker& tracker = WorkTracker::of(context);
  return tracker.was_dropped(tracker.dependencies_of(context.stream)).has_value() &&
         tracker.query(context.stream, nullptr);
}

struct Use {
  int device;
  anynpu_stream* stream;

  bool operator==(const Use&) const = default;
};

struct Loan {
  Block* block;
  size_t requested;
  std::vector<Use> uses;  // on other streams than the block's own
};

// A freed block, and the point that another stream must pass before its reuse.
struct Marker {
  Block* block;
  std::unique_ptr<Event> event;
};

}  // namespace

struct Allocator::State {
  const Plugin& plugin;
  const int device;
  const Purpose purpose;
  size_t largest_freed = 0;  // of results
  const bool pinned = purpose == Purpose::kPinned;
  const bool host_memory = plugin.has(ANYNPU_HOST_MEMORY);
  Allocator* older = nullptr;  // the list of all allocators

  // Never held while waiting for the device: that would stop the thread that aborts a hung stream.
  std::mutex mutex;
  BlockPool pool;
  std::unordered_map<const void*, Loan> loans;
  std::map<anynpu_stream*, std::deque<Marker>> markers;
  MemoryStats stats;
  ResidentPages resident;  // with host memory
  size_t most_needed = 0;  // since the cache was last emptied
  size_t small_segment_bytes = 0;

  // The methods from here to lend() need the mutex.

  void drop_hold(Block* block) noexcept {
    if (--block->holds > 0) return;
    remove(stats.active_bytes, block->size);
    pool.give_back(block);
  }

  void drop_passed_markers() {
    for (auto entry = markers.begin(); entry != markers.end();) {
      std::deque<Marker>& queue = entry->second;
      for (; !queue.empty() && queue.front().event->has_passed(); queue.pop_front()) {
        drop_hold(queue.front().block);
      }
      entry = queue.empty() ? markers.erase(entry) : std::next(entry);
    }
  }

  void discard_holes(size_t keep) {
    pool.visit_free(ResidentPages::kPageSize, [&](const Block& hole) {
      resident.discard(hole.data, hole.size, keep);
      return resident.bytes() > keep;
    });
  }

  // Holes between blocks would otherwise cost up to a quarter more RAM than the blocks ever need.
  void limit_resident(const Block& lent) {
    const size_t before = resident.bytes();
    resident.touch(lent.data, lent.size);
    most_needed = std::max<size_t>(most_needed, stats.allocated_bytes.current);
    const size_t limit = most_needed + (most_needed / 16) + kResidentSlack;
    if (resident.bytes() > std::max(before, limit)) discard_holes(limit);
  }

  void* lend(Block* block, size_t requested) {
    loans.emplace(block->data, Loan{.block = block, .requested = requested});
    add(stats.blocks, 1);
    add(stats.requested_bytes, requested);
    add(stats.allocated_bytes, block->size);
    add(stats.active_bytes, block->size);
    if (host_memory && !block->kind.small) limit_resident(*block);
    if (!host_memory) WorkTracker::of(plugin, device).reuse(block->data, block->size);
    return block->data;
  }

  void* lend_cached(BlockClass kind, size_t size, size_t requested) {
    const std::scoped_lock lock(mutex);
    drop_passed_markers();
    Block* block = pool.take(kind, size);
    return block != nullptr ? lend(block, requested) : nullptr;
  }

  // Null when the plugin has no memory left.
  void* lend_new(size_t segment_size, BlockClass kind, size_t size, size_t requested) {
    // What malloc has cached, such as a model before its move to the device, is of no use to us.
    if (host_memory && !kind.small) malloc_trim(0);
    const DeviceGuard guard(plugin, device);
    void* data = nullptr;
    const anynpu_status status =
        (pinned ? plugin.runtime.pinned_alloc : plugin.runtime.device_alloc)(segment_size, &data);
    if (status == ANYNPU_OUT_OF_MEMORY) return nullptr;
    plugin.check(status);
    const std::scoped_lock lock(mutex);
    add(stats.segments, 1);
    add(stats.reserved_bytes, segment_size);
    if (kind.small) small_segment_bytes += segment_size;
    pool.add({.kind = kind, .data = data, .size = segment_size});
    return lend(pool.take(kind, size), requested);
  }

  // Neighbours in a segment can merge, so segments grow with the cache to limit fragmentation.
  size_t segment_size_for(size_t size) {
    if (size <= kLargestSmallBlock) return kSegmentStep;
    const std::scoped_lock lock(mutex);
    const size_t usual =
        std::clamp<size_t>(stats.reserved_bytes.current / 4, 16 * kMiB, 256 * kMiB);
    return round_up(std::max(size, usual), kSegmentStep);
  }

  // `wait` must see to it that the work queued on the segments so far has finished.
  template <typename Predicate, typename Wait>
  void release(const Predicate& wanted, const Wait& wait) {
    std::unique_lock lock(mutex);
    std::vector<Segment> segments = pool.remove_unused(wanted);
    for (const Segment& segment : segments) resident.forget(segment.data, segment.size);
    lock.unlock();
    if (segments.empty()) return;
    try {
      const DeviceGuard guard(plugin, device);
      wait();
      for (; !segments.empty(); segments.pop_back()) free_segment(segments.back());
    } catch (...) {
      lock.lock();
      for (const Segment& segment : segments) pool.add(segment);
      throw;
    }
  }

  void free_segment(const Segment& segment) {
    const auto free = pinned ? plugin.runtime.pinned_free : plugin.runtime.device_free;
    plugin.check(free(segment.data, segment.size));
    const std::scoped_lock lock(mutex);
    remove(stats.segments, 1);
    remove(stats.reserved_bytes, segment.size);
    if (segment.kind.small) small_segment_bytes -= segment.size;
  }

  // Comes before each free of a result, and returns how many bytes of holes may stay in RAM.
  size_t spare_after_result(const Block& block) {
    if (block.size >= kKeptScratch) ResidentPages::offer(block.data, block.size);
    largest_freed = std::max(largest_freed, block.size);
    return (kKeptResults * largest_freed) + kResidentSlack;
  }

  // Follows each free of a scratch block or result. Takes over the held mutex.
  void trim(size_t freed, size_t spare, std::unique_lock<std::mutex> lock) {
    const size_t limit = stats.allocated_bytes.current + spare;
    if (freed > kLargestSmallBlock && resident.bytes() > limit) discard_holes(limit);
    if (stats.blocks.current > 0 || small_segment_bytes <= kResidentSlack) return;
    lock.unlock();
    warn_on_failure([&] { release([](BlockClass kind) { return kind.small; }, [] {}); });
  }

  void hold_until_passed(Block* block, const Use& use) {
    try {
      auto event = std::make_unique<Event>(plugin, use.device);
      event->record(use.stream);
      const std::scoped_lock lock(mutex);
      markers[use.stream].push_back({block, std::move(event)});
      ++block->holds;
    } catch (const Error&) {
      drain({.plugin = &plugin, .device = use.device, .stream = use.stream});
    }
  }

  // When nothing fits, the unused large segments are all too small and the next one can serve
  // their sizes too. Dropping them keeps the cache flat while sizes grow.
  void release_outgrown(BlockClass kind) {
    const Context owner{.plugin = &plugin, .device = device, .stream = kind.stream};
    const bool queued = kind.stream != nullptr;
    if (kind.small || (queued && !has_drained(owner))) return;
    release([&](BlockClass other) { return other == kind; },
            [&] {
              if (queued) drain(owner);
            });
  }
};

Allocator::Allocator(const Plugin& plugin, int device, Purpose purpose)
    : state_(new State{.plugin = plugin, .device = device, .purpose = purpose}) {}

Allocator& Allocator::find(const Plugin& plugin, int device, Purpose purpose) {
  static std::atomic<Allocator*> newest = nullptr;
  static std::mutex list_mutex;
  const auto search = [&] {
    Allocator* entry = newest.load(std::memory_order_acquire);
    for (; entry != nullptr; entry = entry->state_->older) {
      const State& state = *entry->state_;
      if (&state.plugin == &plugin && state.device == device && state.purpose == purpose) break;
    }
    return entry;
  };
  if (Allocator* found = search()) return *found;

  // A child must not inherit a lock that another thread holds.
  static constexpr auto lock_all = [] {
    list_mutex.lock();
    for (Allocator* a = newest; a != nullptr; a = a->state_->older) a->state_->mutex.lock();
  };
  static constexpr auto unlock_all = [] {
    for (Allocator* a = newest; a != nullptr; a = a->state_->older) a->state_->mutex.unlock();
    list_mutex.unlock();
  };
  [[maybe_unused]] static const int registered = pthread_atfork(lock_all, unlock_all, unlock_all);

  const std::scoped_lock lock(list_mutex);
  if (Allocator* found = search()) return *found;
  auto* created = new Allocator(plugin, device, purpose);
  created->state_->older = newest;
  newest.store(created, std::memory_order_release);
  return *created;
}

Allocator& Allocator::of(const Plugin& plugin, int device) {
  return find(plugin, device, Purpose::kDevice);
}

Allocator& Allocator::pinned(const Plugin& plugin, int device) {
  return find(plugin, device, Purpose::kPinned);
}

Allocator& Allocator::scratch(const Plugin& plugin) { return find(plugin, 0, Purpose::kScratch); }
Allocator& Allocator::results(const Plugin& plugin) { return find(plugin, 0, Purpose::kResults); }

void* Allocator::allocate(size_t bytes, anynpu_stream* stream) {
  if (bytes == 0) return nullptr;
  State& state = *state_;
  if (bytes <= kLargestRequest) {
    const size_t size =
        round_up(bytes + (state.host_memory || state.pinned ? 0 : kSpareBytes), kBlockStep);
    const BlockClass kind{.stream = state.host_memory ? nullptr : stream,
                          .small = size <= kLargestSmallBlock};
    if (void* data = state.lend_cached(kind, size, bytes)) return data;
    state.release_outgrown(kind);
    if (void* data = state.lend_new(state.segment_size_for(size), kind, size, bytes)) return data;

    empty_cache();
    {
      const std::scoped_lock lock(state.mutex);
      ++state.stats.retries;
    }
    if (void* data = state.lend_cached(kind, size, bytes)) return data;
    if (void* data = state.lend_new(size, kind, size, bytes)) return data;
  }
  const anynpu_device_info info = device_info(state.plugin, state.device);
  const std::scoped_lock lock(state.mutex);
  ++state.stats.failures;
  fail(ANYNPU_OUT_OF_MEMORY,
       "{} device {} is out of {}memory: tried to allocate {}, with {} in use and {} reserved by "
       "anynpu; the device has {} free of {}",
       state.plugin.name, state.device, state.pinned ? "pinned host " : "", in_mib(bytes),
       in_mib(state.stats.allocated_bytes.current), in_mib(state.stats.reserved_bytes.current),
       in_mib(info.free_bytes), in_mib(info.total_bytes));
}

bool Allocator::free(void* data) noexcept {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  const auto entry = state.loans.extract(data);
  if (entry.empty()) return false;
  const Loan& loan = entry.mapped();
  remove(state.stats.blocks, 1);
  remove(state.stats.requested_bytes, loan.requested);
  remove(state.stats.allocated_bytes, loan.block->size);
  if (!loan.uses.empty()) {
    lock.unlock();
    try {
      for (const Use& use : loan.uses) state.hold_until_passed(loan.block, use);
    } catch (const std::exception& error) {
      // Nothing can tell when the stream is done with the block, so it is never reused.
      log(ANYNPU_LOG_WARNING, std::format("could not recycle device memory: {}", error.what()));
      return true;
    }
    lock.lock();
  }
  const size_t freed = loan.block->size;
  const bool is_result = state.purpose == Purpose::kResults;
  const size_t spare = is_result              ? state.spare_after_result(*loan.block)
                       : freed > kKeptScratch ? 0
                                              : kKeptScratch + kResidentSlack;
  state.drop_hold(loan.block);
  if (is_result || state.purpose == Purpose::kScratch) state.trim(freed, spare, std::move(lock));
  return true;
}

bool Allocator::record_stream(const void* data, int device, anynpu_stream* stream) {
  State& state = *state_;
  const std::scoped_lock lock(state.mutex);
  const auto found = state.loans.find(data);
  if (found == state.loans.end()) return false;
  Loan& loan = found->second;
  const Use use{.device = device, .stream = stream};
  const bool ordered = state.host_memory || stream == loan.block->kind.stream;
  if (!ordered && std::ranges::find(loan.uses, use) == loan.uses.end()) loan.uses.push_back(use);
  return true;
}

bool Allocator::contains(const void* address) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->pool.contains(address);
}

void Allocator::empty_cache() {
  State& state = *state_;
  drain_device(state.plugin, state.device);
  {
    const std::scoped_lock lock(state.mutex);
    state.drop_passed_markers();
    state.discard_holes(0);
    state.most_needed = 0;
  }
  // Another thread may have queued work on a block and freed it since the first wait.
  state.release([](BlockClass) { return true; }, [&] { drain_device(state.plugin, state.device); });
}

void Allocator::release_stream(anynpu_stream* stream) {
  state_->release([&](BlockClass kind) { return kind.stream == stream; }, [] {});
}

MemoryStats Allocator::stats() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->stats;
}

void Allocator::reset_peak_stats() {
  const std::scoped_lock lock(state_->mutex);
  for (const auto member : kGauges) (state_->stats.*member).peak = (state_->stats.*member).current;
}

void Allocator::reset_accumulated_stats() {
  const std::scoped_lock lock(state_->mutex);
  MemoryStats& stats = state_->stats;
  for (const auto member : kGauges) (stats.*member).added = (stats.*member).removed = 0;
  stats.retries = stats.failures = 0;
}

}  // namespace anynpu
