// Runs cases and keeps their outcomes in a file that all ranks append to.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "anynpu/error.h"
#include "anynpu/stats.h"
#include "pins.h"

namespace anynpu::conformance {

// Thrown by a case that the plugin declines.
struct Unsupported {};
// Thrown by a case whose calls succeeded with a wrong result. The ranks are still in step.
struct WrongResult {
  std::string text;
};

template <typename... Args>
void require(bool condition, std::format_string<Args...> text, Args&&... args) {
  if (!condition) throw WrongResult{std::format(text, std::forward<Args>(args)...)};
}

// A case has the worst route that its thread notes while it runs.
void note_route(Route route);

struct Settings {
  std::filesystem::path folder;  // for the outcomes and the rendezvous
  std::string filter;
  int ranks = 3;
  int timeout_s = 120;
  bool verbose = false;
  std::optional<Pins> pins;
};

class Section {
 public:
  // With `has_peers`, a failed call ends the section, as it may have broken the communicator.
  Section(const Settings& settings, std::string title, int rank, bool has_peers)
      : settings_(settings), title_(std::move(title)), rank_(rank), has_peers_(has_peers) {}

  void check(const std::string& name, const std::function<void()>& body);
  // For what the cases need: it ignores the filter, and ends the section unless it passes.
  bool set_up(const std::string& name, const std::function<void()>& body);

 private:
  bool attempt(const std::string& name, const std::function<void()>& body);

  const Settings& settings_;
  std::string title_;
  int rank_;
  bool has_peers_;
  bool ended_ = false;
};

// Prints each failure and a table of counts. A case has the worst outcome of its ranks, and fails
// on another route than its pinned one.
bool print_report(const Settings& settings);

}  // namespace anynpu::conformance
