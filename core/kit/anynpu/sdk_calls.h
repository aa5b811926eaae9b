// Checked calls into an SDK, owners for its handles, and clean-up. Header-only.
#pragma once

#include <exception>
#include <optional>
#include <utility>

#include "anynpu/plugin_support.h"

#pragma GCC visibility push(hidden)
namespace anynpu::sdk {

// Calls a Function of sdk_library.h whose code is 0 on success, or throws MakeError(name, code).
template <auto MakeError>
inline constexpr auto kCheckedCall = [](const auto& function, auto... args) {
  const auto code = function(args...);
  if (code != decltype(code){}) throw MakeError(function.name(), code);
};

// For clean-up, which has no caller to throw to.
template <typename Body>
void warn_on_failure(const Body& body) noexcept {
  try {
    body();
  } catch (const std::exception& error) {
    support::log(ANYNPU_LOG_WARNING, error.what());
  }
}

// Runs every step of a clean-up, even after one has failed, and then reports the first failure.
class Cleanup {
 public:
  // Whether the step succeeded.
  template <typename Step>
  bool run(const Step& step) {
    try {
      step();
      return true;
    } catch (...) {
      if (!failure_) failure_ = std::current_exception();
      return false;
    }
  }

  void finish() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  std::exception_ptr failure_;
};

// Calls `release`, which may throw, on its handle exactly once.
template <typename Handle>
class Owned {
 public:
  Owned(Handle handle, void (*release)(Handle)) : handle_(handle), release_(release) {}
  Owned(Owned&& other) noexcept
      : handle_(other.handle_), release_(std::exchange(other.release_, nullptr)) {}
  Owned& operator=(Owned&&) = delete;
  ~Owned() {
    warn_on_failure([&] { reset(); });
  }

  [[nodiscard]] Handle get() const { return handle_; }
  // As the destructor, but a failure reaches the caller.
  void reset() {
    if (release_ != nullptr) std::exchange(release_, nullptr)(handle_);
  }

 private:
  Handle handle_;
  void (*release_)(Handle);
};

// Makes a device current on this thread for a while. Enter(device) does so, and returns what
// Restore needs to put the thread back as it was, or nothing if there is nothing to undo.
template <typename State, auto Enter, auto Restore>
class DeviceScope {
 public:
  template <typename Device>
  explicit DeviceScope(Device&& device) {  // NOLINT(bugprone-forwarding-reference-overload)
    if (const std::optional<State> previous = Enter(device)) restore_.emplace(*previous, Restore);
  }

 private:
  std::optional<Owned<State>> restore_;
};

}  // namespace anynpu::sdk
#pragma GCC visibility pop
