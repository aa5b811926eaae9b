#include "report.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>

namespace anynpu::conformance {
namespace {

// From best to worst. A case that only started is the one in which its process ended.
enum Outcome : int { kNative, kComposed, kHost, kUnsupported, kStarted, kFailed };
static_assert(kHost == static_cast<int>(Route::kHost));

thread_local Route worst_route = Route::kNative;

void append(const Settings& settings, Outcome outcome, int rank, const std::string& section,
            const std::string& name, std::string detail = {}) {
  std::ranges::replace(detail, '\n', ' ');
  std::ofstream(settings.folder / "outcomes", std::ios::app)
      << std::format("{} {} {}\t{}\t{}\n", int{outcome}, rank, section, name, detail);
}

}  // namespace

void note_route(Route route) { worst_route = std::max(worst_route, route); }

bool Section::attempt(const std::string& name, const std::function<void()>& body) {
  if (ended_) return false;
  append(settings_, kStarted, rank_, title_, name);
  alarm(2 * settings_.timeout_s);  // ends a call that ignores its deadline
  try {
    worst_route = Route::kNative;
    body();
    append(settings_, static_cast<Outcome>(worst_route), rank_, title_, name);
    return true;
  } catch (const Unsupported&) {
    append(settings_, kUnsupported, rank_, title_, name);
  } catch (const WrongResult& wrong) {
    append(settings_, kFailed, rank_, title_, name, wrong.text);
  } catch (const std::exception& error) {
    append(settings_, kFailed, rank_, title_, name, error.what());
    ended_ = has_peers_;
  }
  return false;
}

void Section::check(const std::string& name, const std::function<void()>& body) {
  if ((title_ + ": " + name).find(settings_.filter) != std::string::npos) attempt(name, body);
}

bool Section::set_up(const std::string& name, const std::function<void()>& body) {
  ended_ = !attempt(name, body);
  return !ended_;
}

bool print_report(const Settings& settings) {
  using Result = std::pair<int, std::string>;
  std::map<std::pair<std::string, std::string>, std::map<int, Result>> cases;
  std::ifstream file(settings.folder / "outcomes");
  int outcome = 0;
  int rank = 0;
  for (std::string section, name, detail;
       file >> outcome >> rank >> std::ws && std::getline(file, section, '\t') &&
       std::getline(file, name, '\t') && std::getline(file, detail);) {
    cases[{section, name}][rank] = {outcome, outcome == kStarted ? "did not finish" : detail};
  }

  std::map<std::string, std::array<int, 3>> counts;
  std::array<int, 3> total{};
  for (const auto& [key, ranks] : cases) {
    const auto worst =
        std::ranges::max_element(ranks, {}, [](const auto& entry) { return entry.second.first; });
    const auto& [section, name] = key;
    auto [result, failure] = worst->second;
    const std::string_view route = result <= kHost ? kRouteNames.at(result) : "unsupported";
    if (settings.pins && result <= kUnsupported) {
      failure = settings.pins->objection(section, name, route);
      if (!failure.empty()) result = kFailed;
    }
    const int column = result <= kHost ? 0 : result == kUnsupported ? 1 : 2;
    ++counts[section].at(column);
    ++total.at(column);
    if (result > kUnsupported) {
      std::cout << std::format("FAILED {}: {}: on rank {}: {}\n", section, name, worst->first,
                               failure);
    } else if (settings.verbose) {
      std::cout << std::format("{} {}: {}\n", route, section, name);
    }
  }
  const auto print_row = [](std::string_view title, const auto& row) {
    std::cout << std::format("| {:<30} | {:>6} | {:>11} | {:>6} |\n", title, row[0], row[1],
                             row[2]);
  };
  print_row("Section", std::array{"passed", "unsupported", "failed"});
  std::cout << std::format("|{0:-<32}|{0:->8}|{0:->13}|{0:->8}|\n", "");
  for (const auto& [section, row] : counts) print_row(section, row);
  print_row("Total", total);
  return total[2] == 0 && total[0] > 0;
}

}  // namespace anynpu::conformance
