#include "backend/process.h"

#include <pthread.h>

#include <atomic>
#include <utility>

#include "anynpu/error.h"

namespace anynpu::torch_ext {
namespace {

std::atomic<std::exception_ptr (*)()> signal_runner = nullptr;
thread_local std::exception_ptr pending_interrupt;

int forks = 0;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

void set_signal_runner(std::exception_ptr (*run_handlers)()) { signal_runner = run_handlers; }

bool interrupted() {
  const auto run_handlers = signal_runner.load();
  if (!pending_interrupt && run_handlers != nullptr) pending_interrupt = run_handlers();
  return pending_interrupt != nullptr;
}

void rethrow_interrupt() {
  if (pending_interrupt) std::rethrow_exception(std::exchange(pending_interrupt, nullptr));
}

void fail_interrupted() { fail(ANYNPU_INTERRUPTED, "a wait was interrupted"); }

Origin::Origin() : forks_(forks) {}

bool Origin::is_forked() const { return forks != forks_; }

void Origin::check() const {
  if (is_forked()) {
    fail(ANYNPU_ABORTED, "a forked child can't use a process group that its parent made");
  }
}

}  // namespace anynpu::torch_ext
