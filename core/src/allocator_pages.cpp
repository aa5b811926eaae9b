#include "allocator_pages.h"

#include <sys/mman.h>

namespace anynpu {
namespace {

uintptr_t page_of(const void* data, size_t offset) {
  return (reinterpret_cast<uintptr_t>(data) + offset) / ResidentPages::kPageSize;
}

}  // namespace

void ResidentPages::touch(const void* data, size_t size) {
  for (uintptr_t page = page_of(data, 0); page <= page_of(data, size - 1); ++page) {
    pages_.insert(page);
  }
}

void ResidentPages::discard(const void* data, size_t size, size_t keep) {
  const uintptr_t first = page_of(data, kPageSize - 1);
  auto after = pages_.lower_bound(page_of(data, size));
  while (bytes() > keep && after != pages_.begin() && *std::prev(after) >= first) {
    madvise(reinterpret_cast<void*>(*std::prev(after) * kPageSize), kPageSize, MADV_DONTNEED);
    after = pages_.erase(std::prev(after));
  }
}

void ResidentPages::offer(const void* data, size_t size) {
  const uintptr_t first = page_of(data, kPageSize - 1);
  madvise(reinterpret_cast<void*>(first * kPageSize), (page_of(data, size) - first) * kPageSize,
          MADV_FREE);
}

void ResidentPages::forget(const void* data, size_t size) {
  pages_.erase(pages_.lower_bound(page_of(data, 0)), pages_.upper_bound(page_of(data, size - 1)));
}

}  // namespace anynpu
