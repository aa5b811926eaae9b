#include <cstdio>
#include <cstdlib>
#include <format>
#include <mutex>

#include "anynpu/registry.h"

namespace anynpu {
namespace {

struct Logger {
  std::mutex mutex;
  LogSink sink;
};

Logger& logger() {
  static auto* const instance = new Logger;
  return *instance;
}

}  // namespace

void set_log_sink(LogSink sink) {
  const std::scoped_lock lock(logger().mutex);
  logger().sink = std::move(sink);
}

void log(anynpu_log_level level, std::string_view message) {
  if (level == ANYNPU_LOG_DEBUG && std::getenv("ANYNPU_DEBUG") == nullptr) return;
  std::unique_lock lock(logger().mutex);
  const LogSink sink = logger().sink;
  lock.unlock();
  if (sink) {
    sink(level, message);
  } else {
    std::fputs(std::format("anynpu: {}\n", message).c_str(), stderr);
  }
}

}  // namespace anynpu
