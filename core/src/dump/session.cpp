#include "dump/session.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <system_error>

#include "anynpu/dump.h"

namespace anynpu {
namespace {

constexpr int kFormatVersion = 1;

struct Sessions {
  std::mutex mutex;
  bool config_is_read = false;
  std::shared_ptr<DumpSession> from_config;
  std::vector<std::shared_ptr<DumpSession>> started;
  std::atomic<int> rank = -1;

  [[nodiscard]] std::shared_ptr<DumpSession> innermost() const {
    return started.empty() ? from_config : started.back();
  }
};

Sessions& sessions() {
  static auto* const all = new Sessions;
  return *all;
}

int dump_rank() {
  const char* from_launcher = std::getenv("RANK");
  if (sessions().rank >= 0 || from_launcher == nullptr) return std::max(sessions().rank.load(), 0);
  return static_cast<int>(std::strtol(from_launcher, nullptr, 10));
}

}  // namespace

std::atomic<bool> Recording::wanted = true;

std::shared_ptr<DumpSession> DumpSession::current() {
  Sessions& all = sessions();
  const std::scoped_lock lock(all.mutex);
  if (!all.config_is_read) {
    const std::optional<DumpConfig> config = active_config().dump;
    if (all.from_config) all.from_config->pause();
    all.from_config = config ? std::make_shared<DumpSession>(*config) : nullptr;
    all.config_is_read = true;
  }
  Recording::wanted = all.innermost() != nullptr;
  return all.innermost();
}

void Recording::config_changed() {
  const std::scoped_lock lock(sessions().mutex);
  sessions().config_is_read = false;
  Recording::wanted = true;
}

void start_dump(const std::optional<DumpConfig>& config) {
  if (const auto problem = config ? config->problem() : std::nullopt) {
    fail(ANYNPU_INVALID_ARGUMENT, "dump: {}", *problem);
  }
  auto session = config ? std::make_shared<DumpSession>(*config) : nullptr;
  const std::scoped_lock lock(sessions().mutex);
  if (const auto outer = sessions().innermost()) outer->pause();
  sessions().started.push_back(std::move(session));
  Recording::wanted = true;
}

void stop_dump() {
  const std::scoped_lock lock(sessions().mutex);
  if (sessions().started.empty()) fail(ANYNPU_INVALID_ARGUMENT, "no dump was started");
  if (const auto inner = sessions().innermost()) inner->pause();
  sessions().started.pop_back();
  Recording::wanted = true;
}

bool is_dumping() { return Recording::wanted && DumpSession::current() != nullptr; }

void set_dump_rank(int rank) { sessions().rank = rank; }

DumpSession::DumpSession(DumpConfig config) : config_(std::move(config)) {
  std::error_code error;
  std::filesystem::create_directories(config_.dir, error);
  if (!error && access(config_.dir.c_str(), W_OK | X_OK) != 0) {
    error.assign(errno, std::generic_category());
  }
  if (!error) return;
  if (error != std::errc::no_space_on_device && error.value() != EDQUOT) {
    fail(ANYNPU_INVALID_ARGUMENT, "dump: cannot write to the folder {}: {}", config_.dir.string(),
         error.message());
  }
  give_up(error.message());
}

bool DumpSession::takes(std::string_view name) const {
  return !ended_ && (config_.ops.empty() || std::ranges::count(config_.ops, name) > 0) &&
         !origin_.is_forked();
}

bool DumpSession::prepare(const Plugin& plugin, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (ended_) return false;
  try {
    if (!files_) {
      const int rank = dump_rank();
      files_.emplace(config_.dir, std::format("rank{}", rank), config_.max_mib << 20);
      files_->append_line({{"format", "anynpu-dump"}, {"version", kFormatVersion}, {"rank", rank}});
    }
    files_->check_room(bytes);
  } catch (const std::system_error& error) {
    give_up(error.what());
    return false;
  }
  if (plugin.dump.start != nullptr && dumping_plugins_.insert(&plugin).second) {
    const std::filesystem::path folder = files_->folder() / plugin.name;
    mkdir(folder.c_str(), 0700);  // the plugin reports a folder that it can't use
    if (plugin.dump.start(folder.c_str()) != ANYNPU_OK) {
      log(ANYNPU_LOG_WARNING, std::format("the SDK's dump is off: {}", plugin.abi.last_error()));
    }
  }
  return true;
}

void DumpSession::write(Json record, const std::vector<NamedTensor>& tensors) {
  const std::scoped_lock lock(mutex_);
  if (ended_) return;
  try {
    record["index"] = next_index_;
    if (config_.tensors) {
      const std::string file = std::format("{:06}.safetensors", next_index_);
      files_->write_safetensors(file, tensors);
      record["tensors"] = file;
    }
    files_->append_line(record);
    ++next_index_;
  } catch (const std::system_error& error) {
    give_up(error.what());
  }
}

void DumpSession::give_up(std::string_view reason) {
  if (ended_.exchange(true)) return;
  log(ANYNPU_LOG_WARNING, std::format("the dump to {} has stopped, and the job goes on: {}",
                                      config_.dir.string(), reason));
  const std::scoped_lock lock(mutex_);
  if (files_) files_->mark_stopped();
  pause();
}

void DumpSession::pause() {
  const std::scoped_lock lock(mutex_);
  for (const Plugin* plugin : std::exchange(dumping_plugins_, {})) {
    if (plugin->dump.stop() != ANYNPU_OK) log(ANYNPU_LOG_WARNING, plugin->abi.last_error());
  }
}

}  // namespace anynpu
