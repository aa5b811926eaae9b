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
enum Outcome : int { kPassed, kUnsupported, kStarted, kFailed };

void append(const Settings& settings, Outcome outcome, int rank, const std::string& section,
            const std::string& name, std::string detail = {}) {
  std::ranges::replace(detail, '\n', ' ');
  std::ofstream(settings.folder / "outcomes", std::ios::app)
      << std::format("{} {} {}\t{}\t{}\n", int{outcome}, rank, section, name, detail);
}

}  // namespace

bool Section::attempt(const std::string& name, const std::function<void()>& body) {
  if (ended_) return false;
  append(settings_, kStarted, rank_, title_, name);
  alarm(2 * settings_.timeout_s);  // ends a call that ignores its deadline
  try {
    body();
    append(settings_, kPassed, rank_, title_, name);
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
    const int column = std::min<int>(worst->second.first, kStarted);
    ++counts[key.first].at(column);
    ++total.at(column);
    if (column == kStarted) {
      std::cout << std::format("FAILED {}: {}: on rank {}: {}\n", key.first, key.second,
                               worst->first, worst->second.second);
    } else if (settings.verbose) {
      std::cout << std::format("{} {}: {}\n", column == kPassed ? "passed" : "unsupported",
                               key.first, key.second);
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
