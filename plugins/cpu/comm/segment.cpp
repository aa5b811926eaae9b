#include "plugins/cpu/comm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

namespace anynpu::cpu {
namespace {

int set_lock(int file, int rank, int16_t type) {
  flock lock{.l_type = type, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
  return fcntl(file, F_SETLK, &lock);
}

}  // namespace

SharedSegment::SharedSegment(int ranks)
    : ranks_(ranks), file_(checked(memfd_create("anynpu", MFD_CLOEXEC), "create shared memory")) {
  checked(fchmod(file(), S_IRUSR | S_IWUSR), "protect shared memory");
  checked(ftruncate(file(), static_cast<off_t>(bytes())), "size shared memory");
  map();
}

SharedSegment::SharedSegment(int ranks, FileDescriptor file)
    : ranks_(ranks), file_(std::move(file)) {
  struct stat status{};
  checked(fstat(file_.get(), &status), "inspect shared memory");
  if (static_cast<size_t>(status.st_size) != bytes()) {
    fail(ANYNPU_MISMATCH, "the ranks differ in group size or in their version of the cpu plugin");
  }
  map();
}

void SharedSegment::map() {
  base_ = mmap(nullptr, bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, file(), 0);
  checked(base_ == MAP_FAILED ? -1 : 0, "map shared memory");
}

SharedSegment::~SharedSegment() { munmap(base_, bytes()); }

size_t SharedSegment::bytes() const {
  return ranks_ * (sizeof(Member) + (ranks_ * (sizeof(RingCounters) + ring_bytes())));
}

RingCounters& SharedSegment::ring(int from, int to) const {
  auto* rings = static_cast<std::byte*>(base_) + (ranks_ * sizeof(Member));
  const size_t index = (from * ranks_) + to;
  return *reinterpret_cast<RingCounters*>(rings + (index * (sizeof(RingCounters) + ring_bytes())));
}

void SharedSegment::hold(int rank) {
  checked(set_lock(file(), rank, F_WRLCK), "lock shared memory");
  held_here_[rank] = true;
}

// Tries the lock, because old releases of gVisor lack the commands that only ask. A read lock does
// not hinder others who try at the same time.
bool SharedSegment::is_held(int rank) const {
  if (held_here_[rank] || set_lock(file(), rank, F_RDLCK) < 0) return true;
  set_lock(file(), rank, F_UNLCK);
  return false;
}

}  // namespace anynpu::cpu
