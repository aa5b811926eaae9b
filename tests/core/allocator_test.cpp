#include "anynpu/allocator.h"

#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "anynpu/error.h"
#include "anynpu/workspace.h"

namespace anynpu {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

// A device whose memory is only addresses, and whose streams advance when a test says so.
struct FakeStream {
  int queued = 0;
  int finished = 0;

  anynpu_stream* handle() { return reinterpret_cast<anynpu_stream*>(this); }
  static FakeStream& of(anynpu_stream* stream) { return *reinterpret_cast<FakeStream*>(stream); }
};

struct FakeEvent {
  FakeStream* stream = nullptr;
  int position = 0;

  static FakeEvent& of(anynpu_event* event) { return *reinterpret_cast<FakeEvent*>(event); }
};

struct FakeDevice {
  size_t capacity = 4096 * kMiB;
  size_t used = 0;
  uintptr_t next_address = kMiB;
  int live_events = 0;
  bool refuses = false;  // to free memory or create events
  std::array<FakeStream, 2> streams;
};

FakeDevice fake;
std::mutex fake_mutex;

template <typename Body>
anynpu_status locked(const Body& body) {
  const std::scoped_lock lock(fake_mutex);
  body();
  return ANYNPU_OK;
}

anynpu_status fake_alloc(size_t bytes, void** data) {
  const std::scoped_lock lock(fake_mutex);
  if (fake.used + bytes > fake.capacity) return ANYNPU_OUT_OF_MEMORY;
  fake.used += bytes;
  *data = reinterpret_cast<void*>(std::exchange(fake.next_address, fake.next_address + bytes));
  return ANYNPU_OK;
}

anynpu_status fake_free(void*, size_t bytes) {
  if (fake.refuses) return ANYNPU_DEVICE_ERROR;
  return locked([&] { fake.used -= bytes; });
}

constexpr anynpu_runtime_table kRuntime{
    .device_info =
        [](anynpu_device_info* info) { return locked([&] { info->total_bytes = fake.capacity; }); },
    .get_device = [](int32_t* device) { return *device = 0, ANYNPU_OK; },
    .device_synchronize =
        [] {
          return locked([] {
            for (FakeStream& stream : fake.streams) stream.finished = stream.queued;
          });
        },
    .device_alloc = fake_alloc,
    .device_free = fake_free,
    .pinned_alloc = fake_alloc,
    .pinned_free = fake_free,
    .stream_query =
        [](anynpu_stream* stream, int32_t* done) {
          return locked(
              [&] { *done = FakeStream::of(stream).finished == FakeStream::of(stream).queued; });
        },
    .stream_synchronize =
        [](anynpu_stream* stream) {
          return locked([&] { FakeStream::of(stream).finished = FakeStream::of(stream).queued; });
        },
    .event_create =
        [](int32_t, anynpu_event** event) {
          if (fake.refuses) return ANYNPU_DEVICE_ERROR;
          *event = reinterpret_cast<anynpu_event*>(new FakeEvent());
          return locked([] { ++fake.live_events; });
        },
    .event_destroy =
        [](anynpu_event* event) {
          delete &FakeEvent::of(event);
          return locked([] { --fake.live_events; });
        },
    .event_record =
        [](anynpu_event* event, anynpu_stream* stream) {
          return locked([&] {
            FakeEvent::of(event) = {&FakeStream::of(stream), FakeStream::of(stream).queued};
          });
        },
    .event_query =
        [](anynpu_event* event, int32_t* done) {
          const FakeEvent& mark = FakeEvent::of(event);
          return locked([&] { *done = mark.stream->finished >= mark.position; });
        },
};

// Allocators live forever and are keyed by their plugin, so each test gets its own.
const Plugin& new_plugin(uint32_t features = 0) {
  const anynpu_plugin abi{.features = features, .last_error = [] { return "refused"; }};
  return *new Plugin{.name = "fake", .abi = abi, .runtime = kRuntime};
}

class AllocatorTest : public testing::Test {
 protected:
  AllocatorTest() { fake = {}; }

  const Plugin& plugin = new_plugin();
  Allocator& allocator = Allocator::of(plugin, 0);
  anynpu_stream* first = fake.streams[0].handle();
  anynpu_stream* second = fake.streams[1].handle();
};

TEST_F(AllocatorTest, ReusesABlockOnItsOwnStreamOnly) {
  ++fake.streams[0].queued;
  void* block = allocator.allocate(1000, first);
  allocator.free(block);
  EXPECT_NE(allocator.allocate(1000, second), block);
  EXPECT_EQ(allocator.allocate(1000, first), block);
}

TEST_F(AllocatorTest, HostMemoryIsSharedByAllStreams) {
  Allocator& host = Allocator::of(new_plugin(ANYNPU_HOST_MEMORY), 0);
  void* block = host.allocate(512, first);
  EXPECT_EQ(host.stats().allocated_bytes.current, 512);
  ++fake.streams[1].queued;
  host.record_stream(block, 0, second);
  host.free(block);
  EXPECT_EQ(host.allocate(512, second), block);
}

TEST_F(AllocatorTest, ARecordedStreamDelaysReuseUntilItHasPassed) {
  for (const auto& [cache, own] :
       {std::pair(&allocator, first), {&Allocator::pinned(plugin, 0), nullptr}}) {
    void* block = cache->allocate(100, own);
    ASSERT_TRUE(cache->record_stream(block, 0, second));
    ++fake.streams[1].queued;
    cache->free(block);
    EXPECT_EQ(cache->stats().allocated_bytes.current, 0);
    EXPECT_EQ(cache->stats().active_bytes.current, 512);
    EXPECT_NE(cache->allocate(100, own), block);
    ++fake.streams[1].finished;
    EXPECT_EQ(cache->allocate(100, own), block);
    EXPECT_EQ(fake.live_events, 0);
  }
}

TEST_F(AllocatorTest, IgnoresPointersThatAreNotItsOwn) {
  auto* block = static_cast<std::byte*>(allocator.allocate(100, first));
  EXPECT_EQ(allocator.allocate(0, first), nullptr);
  EXPECT_FALSE(allocator.free(nullptr));
  EXPECT_FALSE(allocator.free(block + 8));
  EXPECT_FALSE(allocator.record_stream(&fake, 0, second));
  EXPECT_TRUE(allocator.contains(block + 8));
  EXPECT_FALSE(allocator.contains(block - 1));
  EXPECT_FALSE(allocator.contains(block + fake.used));
}

TEST_F(AllocatorTest, RandomBlocksNeverOverlapAndMergeAgain) {
  std::mt19937 random(1);
  std::map<uintptr_t, size_t> live;
  for (int step = 0; step < 20000; ++step) {
    if (live.size() > random() % 200) {
      const auto victim = std::next(live.begin(), random() % live.size());
      ASSERT_TRUE(allocator.free(reinterpret_cast<void*>(victim->first)));
      live.erase(victim);
      continue;
    }
    const size_t bytes = 1 + (random() % (size_t{1} << (random() % 26)));
    const auto start =
        reinterpret_cast<uintptr_t>(allocator.allocate(bytes, step % 3 ? first : second));
    const size_t spare = 32;
    ASSERT_EQ(start % 64, 0);
    const auto after = live.lower_bound(start);
    ASSERT_TRUE(after == live.end() || start + bytes + spare <= after->first);
    ASSERT_TRUE(after == live.begin() ||
                std::prev(after)->first + std::prev(after)->second <= start);
    live[start] = bytes + spare;
  }
  for (const auto& [start, bytes] : live) allocator.free(reinterpret_cast<void*>(start));
  EXPECT_EQ(allocator.stats().reserved_bytes.current, fake.used);
  allocator.empty_cache();
  EXPECT_EQ(fake.used, 0);
}

TEST_F(AllocatorTest, StaysFlatWhileSizesGrow) {
  for (size_t bytes = kMiB; bytes <= 300 * kMiB; bytes += 100001) {
    allocator.free(allocator.allocate(bytes, first));
  }
  EXPECT_LE(allocator.stats().reserved_bytes.peak, 302 * kMiB);
}

TEST_F(AllocatorTest, KeepsSegmentsThatABusyStreamMayUse) {
  allocator.free(allocator.allocate(20 * kMiB, first));
  ++fake.streams[0].queued;
  allocator.allocate(40 * kMiB, first);
  EXPECT_EQ(allocator.stats().segments.removed, 0);
  EXPECT_EQ(fake.streams[0].finished, 0);
}

TEST_F(AllocatorTest, EmptiesTheCacheBeforeItGivesUp) {
  fake.capacity = 101 * kMiB;
  void* block = allocator.allocate(60 * kMiB, second);
  allocator.record_stream(block, 0, first);
  ++fake.streams[0].queued;
  allocator.free(block);
  EXPECT_NE(allocator.allocate(100 * kMiB, first), nullptr);
  EXPECT_EQ(allocator.stats().retries, 1);

  for (const size_t bytes : {2 * kMiB, SIZE_MAX}) {
    EXPECT_THAT([&] { allocator.allocate(bytes, first); },
                testing::Throws<Error>(testing::AllOf(
                    testing::Property(&Error::status, ANYNPU_OUT_OF_MEMORY),
                    testing::Property(&Error::what, testing::HasSubstr("100.00 MiB in use")))));
  }
  EXPECT_EQ(allocator.stats().failures, 2);
  EXPECT_NE(allocator.allocate(1000, first), nullptr);
}

TEST_F(AllocatorTest, LosesNothingWhenThePluginFails) {
  void* block = allocator.allocate(100, first);
  allocator.record_stream(block, 0, second);
  ++fake.streams[1].queued;
  fake.refuses = true;
  allocator.free(block);
  EXPECT_EQ(fake.streams[1].finished, 1);
  EXPECT_THROW(allocator.empty_cache(), Error);
  fake.refuses = false;
  allocator.empty_cache();
  EXPECT_EQ(fake.used, 0);
}

TEST_F(AllocatorTest, CountsAndResets) {
  void* kept = allocator.allocate(100, first);
  allocator.free(allocator.allocate(1000, first));
  EXPECT_THAT(allocator.stats().requested_bytes, testing::FieldsAre(100, 1100, 1100, 1000));
  EXPECT_THAT(allocator.stats().allocated_bytes, testing::FieldsAre(512, 2048, 2048, 1536));
  allocator.reset_peak_stats();
  allocator.reset_accumulated_stats();
  allocator.free(kept);
  EXPECT_THAT(allocator.stats().blocks, testing::FieldsAre(0, 1, 0, 1));
}

TEST_F(AllocatorTest, WorkspaceGoesBackAndIsReleasedWithItsStream) {
  allocator.free(allocator.allocate(100, first));
  const size_t before = fake.used;
  {
    Workspace workspace({.plugin = &plugin, .stream = second});
    const anynpu_call call = workspace.call();
    EXPECT_NE(call.workspace(call.user, kMiB), nullptr);
    EXPECT_EQ(call.workspace(call.user, 2 * fake.capacity), nullptr);
  }
  EXPECT_EQ(allocator.stats().blocks.current, 0);
  allocator.free(allocator.allocate(100, first));
  allocator.release_stream(second);
  EXPECT_EQ(fake.used, before);
}

size_t resident_mib(void* data, size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE);
  std::vector<unsigned char> pages(bytes / page);
  // It fails for memory that is no longer mapped.
  if (mincore(data, bytes, pages.data()) != 0) return 0;
  return std::ranges::count_if(pages, [](int flags) { return flags & 1; }) * page / kMiB;
}

// Fills `count` temporaries, frees them together, and tells how much of them is still in RAM.
size_t mib_left_by(size_t count, size_t bytes) {
  std::vector<void*> blocks(count);
  {
    Workspace workspace({.plugin = &host_plugin()});
    for (void*& block : blocks) block = std::memset(workspace.allocate(bytes), 7, bytes);
  }
  size_t total = 0;
  for (void* block : blocks) total += resident_mib(block, bytes);
  return total;
}

TEST(HostWorkspace, KeepsOnlyWhatAMidSizeCallNeeds) {
  EXPECT_LE(mib_left_by(1, 96 * kMiB), 4);
  EXPECT_EQ(mib_left_by(2, 12 * kMiB), 24);
  EXPECT_LE(mib_left_by(12, 8 * kMiB), 40);

  const Allocator& scratch = Allocator::scratch(host_plugin());
  const int64_t before = scratch.stats().reserved_bytes.current;
  mib_left_by(200, kMiB / 8);
  EXPECT_LE(scratch.stats().reserved_bytes.current, before);
}

TEST(HostAllocator, HolesDoNotStayInRam) {
  Allocator& host = Allocator::of(host_plugin(), 1);
  const auto filled = [&](size_t bytes) {
    return std::memset(host.allocate(bytes, nullptr), 7, bytes);
  };
  void* segment = filled(64 * kMiB);
  host.free(segment);
  const auto* pin = static_cast<char*>(filled(kMiB));
  ASSERT_EQ(pin, segment);
  filled(64 * kMiB);
  EXPECT_LE(resident_mib(segment, 64 * kMiB), 16);
  host.empty_cache();
  EXPECT_LE(resident_mib(segment, 64 * kMiB), 4);
  EXPECT_EQ(std::count(pin, pin + kMiB, 7), kMiB);
}

TEST_F(AllocatorTest, AForkedChildInheritsNoLock) {
  allocator.free(allocator.allocate(100, first));
  const auto churn = [&](const std::stop_token& stop) {
    while (!stop.stop_requested()) allocator.free(allocator.allocate(100, first));
  };
  {
    const std::array threads{std::jthread(churn), std::jthread(churn)};
    for (int round = 0; round < 20; ++round) {
      const pid_t child = fork();
      if (child == 0) {
        alarm(120);
        // Calls nothing that allocates on the heap, which sanitizers may leave locked.
        _exit(Allocator::of(plugin, 0).stats().segments.current == 1 ? 0 : 1);
      }
      int status = -1;
      waitpid(child, &status, 0);
      ASSERT_EQ(status, 0);
    }
  }
  EXPECT_EQ(allocator.stats().blocks.current, 0);
}

}  // namespace
}  // namespace anynpu
