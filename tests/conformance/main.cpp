// Checks a plugin against plugin.h, and core on top of it.
#include <getopt.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <csignal>
#include <cstring>
#include <iostream>
#include <set>
#include <system_error>

#include "anynpu/config.h"
#include "suite.h"

namespace anynpu::conformance {
namespace {

constexpr std::string_view kUsage = R"(Usage: anynpu-conformance [options] [CONFIG]

Checks the plugin that CONFIG chooses (default: ANYNPU_CONFIG, else the cpu plugin).

  --ranks N       the largest group, if there are that many devices (3)
  --filter TEXT   only the cases whose "section: name" contains TEXT
  --timeout S     the longest wait for a peer, in seconds (120)
  --routes FILE   also fail a case that takes another route than FILE gives it
  --variant NAME  the chip and SDK whose rules in that file apply
  --verbose       also list the other cases, each with its route
)";

int parse_number(std::string_view option, std::string_view text, int most) {
  int value = 0;
  const auto parsed = std::from_chars(text.begin(), text.end(), value);
  if (parsed.ptr != text.end() || value < 1 || value > most) {
    fail(ANYNPU_INVALID_ARGUMENT, "{} is '{}'; expected a number from 1 to {}", option, text, most);
  }
  return value;
}

// The plugin is only ever loaded in these processes, so a crash is reported like any failure.
bool run_in_processes(int count, const std::function<void(int)>& body) {
  std::set<pid_t> running;
  for (int index = 0; index < count; ++index) {
    const pid_t child = fork();
    if (child < 0) throw std::system_error(errno, std::generic_category(), "fork");
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      try {
        body(index);
      } catch (const std::exception& error) {
        std::cerr << std::format("rank {}: {}\n", index, error.what());
        std::exit(1);
      }
      std::exit(0);
    }
    running.insert(child);
  }
  bool succeeded = true;
  for (int status = 0; !running.empty();) {
    running.erase(wait(&status));
    if (status == 0 || !succeeded) continue;
    succeeded = false;
    if (WIFSIGNALED(status))
      std::cerr << std::format("a rank ended: {}\n", strsignal(WTERMSIG(status)));
    for (const pid_t child : running) kill(child, SIGKILL);
  }
  return succeeded;
}

int run(int argc, char** argv) {
  constexpr std::array<option, 8> kOptions{{{"ranks", required_argument, nullptr, 'r'},
                                            {"filter", required_argument, nullptr, 'f'},
                                            {"timeout", required_argument, nullptr, 't'},
                                            {"routes", required_argument, nullptr, 'p'},
                                            {"variant", required_argument, nullptr, 'c'},
                                            {"verbose", no_argument, nullptr, 'v'},
                                            {"help", no_argument, nullptr, 'h'}}};
  Settings settings;
  std::optional<std::string> routes;
  std::string variant;
  for (int key = 0; (key = getopt_long(argc, argv, "hv", kOptions.data(), nullptr)) != -1;) {
    if (key == 'r') settings.ranks = parse_number("--ranks", optarg, 16);
    if (key == 'f') settings.filter = optarg;
    if (key == 't') settings.timeout_s = parse_number("--timeout", optarg, 86'400);
    if (key == 'p') routes = optarg;
    if (key == 'c') variant = optarg;
    if (key == 'v') settings.verbose = true;
    if (key == 'h' || key == '?') {
      std::cout << kUsage;
      return key == 'h' ? 0 : 2;
    }
  }
  if (argc - optind > 1)
    fail(ANYNPU_INVALID_ARGUMENT, "got {} configs; expected one", argc - optind);
  if (routes) settings.pins.emplace(*routes, variant);
  if (optind < argc) configure(argv[optind]);

  std::string folder = std::filesystem::temp_directory_path() / "anynpu-conformance-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr)
    throw std::system_error(errno, std::generic_category(), folder);
  settings.folder = folder;
  const bool finished =
      run_in_processes(settings.ranks, [&](int rank) { run_as_rank(settings, rank); }) &&
      run_in_processes(1, [&](int /*index*/) { run_as_threads(settings); });
  const bool passed = print_report(settings);
  std::filesystem::remove_all(folder);
  return finished && passed ? 0 : 1;
}

}  // namespace
}  // namespace anynpu::conformance

int main(int argc, char** argv) {
  try {
    return anynpu::conformance::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "anynpu-conformance: " << error.what() << '\n';
    return 2;
  }
}
