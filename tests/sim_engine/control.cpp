#include "sim_engine/control.h"

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <sstream>

namespace sim {
namespace {

template <typename T>
using ByName = std::map<std::string, T, std::less<>>;

struct Injection {
  int code = 0;
  int skip = 0;
  int times = 1;
};

std::optional<std::string> variable(std::string_view setting) {
  std::string name = "ANYNPU_SIM_";
  for (const char letter : setting) name += static_cast<char>(std::toupper(letter));
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}

ByName<Injection> injections_from_environment() {
  ByName<Injection> injections;
  std::istringstream items(variable("inject").value_or(""));
  for (std::string item; std::getline(items, item, ',');) {
    std::ranges::replace(item, ':', ' ');
    std::istringstream fields(item);
    std::string call;
    Injection injection;
    fields >> call >> injection.code >> injection.skip >> injection.times;
    injections[call] = injection;
  }
  return injections;
}

struct Control {
  std::mutex mutex;
  ByName<std::optional<std::string>> settings;
  ByName<Injection> injections = injections_from_environment();
  ByName<int64_t> calls;
  ByName<int64_t> live;
  std::string violations;
};

Control& control() {
  static auto* const instance = new Control;
  return *instance;
}

std::optional<std::string> setting(std::string_view name) {
  const std::scoped_lock lock(control().mutex);
  auto& settings = control().settings;
  const auto found = settings.find(name);
  return (found != settings.end() ? found : settings.emplace(name, variable(name)).first)->second;
}

thread_local std::string last_failure;
thread_local std::string answer;

const char* as_lines(const ByName<int64_t>& counts) {
  const std::scoped_lock lock(control().mutex);
  answer.clear();
  for (const auto& [name, count] : counts) {
    if (count != 0) answer += std::format("{} {}\n", name, count);
  }
  return answer.c_str();
}

}  // namespace

void flag(const std::string& violation) {
  std::fprintf(stderr, "[simulator] violation: %s\n", violation.c_str());
  if (text_setting("on_violation", "abort") != "count") std::abort();
  const std::scoped_lock lock(control().mutex);
  control().violations += violation + "\n";
}

std::string text_setting(std::string_view name, std::string_view otherwise) {
  return setting(name).value_or(std::string(otherwise));
}

double number_setting(std::string_view name, double otherwise) {
  const auto value = setting(name);
  return value ? std::stod(*value) : otherwise;
}

std::optional<int> enter(std::string_view call) {
  const std::scoped_lock lock(control().mutex);
  ++control().calls[std::string(call)];
  const auto found = control().injections.find(call);
  if (found == control().injections.end()) return std::nullopt;
  Injection& injection = found->second;
  if (injection.skip > 0) {
    --injection.skip;
    return std::nullopt;
  }
  if (injection.times == 0) return std::nullopt;
  if (injection.times > 0) --injection.times;
  last_failure = std::format("{}: injected failure", call);
  return injection.code;
}

void report(std::string_view call, const Failure& failure) {
  last_failure = std::format("{}: {}", call, failure.what());
  std::fprintf(stderr, "[simulator] %s\n", last_failure.c_str());
}

std::string take_last_failure() { return std::exchange(last_failure, {}); }

void count_live(const std::string& kind, int64_t change) {
  const std::scoped_lock lock(control().mutex);
  control().live[kind] += change;
}

void* new_handle() {
  static std::atomic<uintptr_t> next = uintptr_t{0x51} << 48U;  // past any address space
  return reinterpret_cast<void*>(next += 16);
}

}  // namespace sim

using sim::control;

void anynpu_sim_set(const char* name, const char* value) {
  const std::scoped_lock lock(control().mutex);
  control().settings.erase(name);
  if (value != nullptr) control().settings.emplace(name, value);
}

void anynpu_sim_inject(const char* call, int code, int skip, int times) {
  const std::scoped_lock lock(control().mutex);
  control().injections[call] = {.code = code, .skip = skip, .times = times};
}

const char* anynpu_sim_calls() { return sim::as_lines(control().calls); }

const char* anynpu_sim_live() { return sim::as_lines(control().live); }

const char* anynpu_sim_violations() {
  const std::scoped_lock lock(control().mutex);
  sim::answer = std::exchange(control().violations, {});
  return sim::answer.c_str();
}
