// What plugins written in C++ have in common. Header-only: a plugin does not link core.
#pragma once

#include <cstdint>
#include <exception>
#include <new>
#include <optional>
#include <string>
#include <string_view>

#include "anynpu/error.h"
#include "anynpu/plugin.h"
#include "anynpu/types.h"

// Hidden, so that each plugin in a process has its own host and error text.
#pragma GCC visibility push(hidden)
namespace anynpu::support {

inline std::string& error_text() {
  thread_local std::string text;
  return text;
}
inline const char* last_error() { return error_text().c_str(); }

template <typename Body>
anynpu_status catch_errors(const Body& body) noexcept {
  try {
    body();
    return ANYNPU_OK;
  } catch (const Error& error) {
    error_text() = error.what();
    return error.status();
  } catch (const std::bad_alloc&) {
    error_text() = "out of host memory";
    return ANYNPU_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    error_text() = error.what();
    return ANYNPU_INTERNAL;
  } catch (...) {
    error_text() = "unknown exception";
    return ANYNPU_INTERNAL;
  }
}

// Makes a table slot of a void function that throws: `.copy = guarded<copy>`.
template <auto Function, typename... Args>
anynpu_status guarded(Args... args) noexcept {
  return catch_errors([&] { Function(args...); });
}

// The same for a `supports` slot, where failing means "no".
template <auto Function, typename... Args>
int guarded_query(Args... args) noexcept {
  bool answer = false;
  catch_errors([&] { answer = Function(args...); });
  return answer ? 1 : 0;
}

// The plugin's init() stores its argument here.
inline const anynpu_host* host = nullptr;

inline std::optional<std::string> text_option(const char* name) {
  const char* value = host != nullptr ? host->option(host, name) : nullptr;
  return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}
inline int64_t integer_option(const char* name, int64_t otherwise) {
  const auto value = text_option(name);
  return value ? std::stoll(*value) : otherwise;
}
inline bool bool_option(const char* name, bool otherwise) {
  const auto value = text_option(name);
  return value ? *value == "true" : otherwise;
}

inline void log(anynpu_log_level level, const std::string& message) {
  if (host != nullptr) host->log(host, level, message.c_str());
}

inline void* workspace(const anynpu_call& call, size_t bytes) {
  if (bytes == 0) return nullptr;
  void* data = call.workspace(call.user, bytes);
  if (data == nullptr) fail(ANYNPU_OUT_OF_MEMORY, "no memory for {} bytes of workspace", bytes);
  return data;
}

inline Tensor workspace_tensor(const anynpu_call& call, anynpu_dtype dtype,
                               std::span<const int64_t> shape) {
  Tensor tensor = contiguous_tensor(nullptr, dtype, shape);
  tensor.data = workspace(call, extent_bytes(tensor));
  return tensor;
}

inline void publish(const anynpu_rendezvous& store, const std::string& key,
                    std::string_view value) {
  const anynpu_status status = store.set(store.user, key.c_str(), value.data(), value.size());
  if (status != ANYNPU_OK) fail(status, "could not write '{}' to the rendezvous store", key);
}
inline std::string look_up(const anynpu_rendezvous& store, const std::string& key) {
  const void* value = nullptr;
  size_t bytes = 0;
  const anynpu_status status = store.get(store.user, key.c_str(), &value, &bytes);
  if (status != ANYNPU_OK) fail(status, "could not read '{}' from the rendezvous store", key);
  return {static_cast<const char*>(value), bytes};
}

}  // namespace anynpu::support
#pragma GCC visibility pop
