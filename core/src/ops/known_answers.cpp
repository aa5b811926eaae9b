#include "ops/known_answers.h"

#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "ops/rules.h"
#include "warn.h"

namespace anynpu {
namespace {

// The calls that one kernel is taken to serve: the kind, the reduction, the first input's and
// output's dtypes, and which inputs there are.
using Variant = std::tuple<anynpu_op_kind, anynpu_reduce_op, anynpu_dtype, anynpu_dtype, size_t>;

Variant variant_of(const Op& op) {
  const anynpu_dtype output = op.outputs[0].dtype;
  return {op.kind, op.reduce, op.input_count > 0 ? op.inputs[0].dtype : output, output,
          std::min(op.input_count, row_of(op.kind).inputs.size() + 1)};
}

// Runs samples by the plugin's tables alone, since core's streams wait for this check.
class SampleRunner {
 public:
  SampleRunner(const Plugin& plugin, int device)
      : plugin_(plugin), device_(device), block_(allocate(reference::SampleCall::kBytes)) {}

  // Adds the sample's variant if the plugin takes the sample and gets it wrong.
  void check(const reference::Sample& sample, std::set<Variant>& left_out) {
    reference::SampleCall call(sample, block_.get());
    const Op& op = call.op();
    if (plugin_.ops.supports(&op) == 0 || left_out.contains(variant_of(op))) return;
    const auto subject = [&] {
      const auto [kind, reduce, from, to, inputs] = variant_of(op);
      return std::format("{}{} {} on device {}", name_of(from),
                         from != to ? std::format(" to {}", name_of(to)) : "", sample.name,
                         device_);
    };
    const auto leave_out = [&](anynpu_log_level level, std::string_view reason) {
      left_out.insert(variant_of(op));
      log(level, std::format("{}: its {} is not used: {}", plugin_.name, subject(), reason));
    };
    try {
      if (gives_answer(call)) return;
    } catch (const Error& error) {
      if (sample.is_required || error.status() == ANYNPU_OUT_OF_MEMORY) throw;
      if (error.status() == ANYNPU_UNSUPPORTED) return leave_out(ANYNPU_LOG_DEBUG, error.what());
      // The failure may have spoilt the stream. If a required sample fails on a new one too, the
      // device has stopped working, which says nothing of this kernel.
      stream_.reset();
      check(reference::samples(ANYNPU_FLOAT32).front(), left_out);
      return leave_out(ANYNPU_LOG_WARNING, error.what());
    }
    if (sample.is_required) {
      fail(ANYNPU_UNAVAILABLE,
           "the {} plugin gave a wrong answer to a known {}. This release of the SDK may number "
           "its options differently; the plugin's check against the SDK's headers shows where.",
           plugin_.name, subject());
    }
    leave_out(ANYNPU_LOG_WARNING, "it gave a wrong answer to a known problem");
  }

 private:
  template <typename Handle, typename Release>
  std::shared_ptr<Handle> own(Handle* handle, Release release) const {
    return {handle, [this, release](Handle* owned) {
              warn_on_failure([&] { plugin_.check(release(owned)); });
            }};
  }

  [[nodiscard]] std::shared_ptr<void> allocate(size_t bytes) const {
    void* data = nullptr;
    plugin_.check(plugin_.runtime.device_alloc(bytes + 32, &data));
    return own(data,
               [=, this](void* block) { return plugin_.runtime.device_free(block, bytes + 32); });
  }

  static void* lend_workspace(void* self, size_t bytes) noexcept {
    auto& runner = *static_cast<SampleRunner*>(self);
    void* data = nullptr;
    warn_on_failure([&] { data = runner.workspace_.emplace_back(runner.allocate(bytes)).get(); });
    return data;
  }

  bool gives_answer(reference::SampleCall& call) {
    constexpr size_t kBytes = reference::SampleCall::kBytes;
    const anynpu_runtime_table& runtime = plugin_.runtime;
    if (!stream_) {
      anynpu_stream* created = nullptr;
      plugin_.check(runtime.stream_create(0, &created));
      stream_ = own(created, runtime.stream_destroy);
    }
    anynpu_stream* stream = stream_.get();
    const anynpu_call launch{.stream = stream,
                             .threads = 1,
                             .timeout_ms = 60'000,
                             .user = this,
                             .workspace = lend_workspace,
                             .interrupted = [](void*) { return 0; }};
    try {
      plugin_.check(
          runtime.copy(block_.get(), call.image(), kBytes, ANYNPU_HOST_TO_DEVICE, stream));
      plugin_.check(plugin_.ops.launch(&call.op(), &launch));
      plugin_.check(
          runtime.copy(call.image(), block_.get(), kBytes, ANYNPU_DEVICE_TO_HOST, stream));
      plugin_.check(runtime.stream_synchronize(stream));
    } catch (const Error&) {
      runtime.stream_synchronize(stream);  // queued steps still use the image and the workspace
      throw;
    }
    workspace_.clear();
    return call.is_right();
  }

  const Plugin& plugin_;
  int device_;
  std::shared_ptr<void> block_;
  std::vector<std::shared_ptr<void>> workspace_;
  std::shared_ptr<anynpu_stream> stream_;
};

std::set<Variant> find_wrong_variants(const Plugin& plugin, int device) {
  const DeviceGuard guard(plugin, device);
  SampleRunner runner(plugin, device);
  std::set<Variant> left_out;
  for (const anynpu_dtype dtype : reference::kSampleDtypes) {
    for (const reference::Sample& sample : reference::samples(dtype))
      runner.check(sample, left_out);
  }
  return left_out;
}

const std::set<Variant>& wrong_variants(const Plugin& plugin, int device) {
  using Key = std::pair<const Plugin*, int>;
  struct Finding {
    std::mutex mutex;  // held while the device is checked, which need not hold up the others
    std::optional<std::set<Variant>> left_out;
  };
  thread_local std::pair<Key, const std::set<Variant>*> latest;
  const Key key{&plugin, device};
  if (latest.first == key) return *latest.second;

  static auto* const findings = new std::map<Key, Finding>;
  static std::mutex mutex;
  std::unique_lock lock(mutex);
  Finding& finding = (*findings)[key];
  lock.unlock();
  const std::scoped_lock checking(finding.mutex);
  if (!finding.left_out) finding.left_out = find_wrong_variants(plugin, device);
  latest = {key, &*finding.left_out};
  return *latest.second;
}

// The cpu plugin calls no SDK.
bool needs_known_answers(const Plugin& plugin) {
  return plugin.ops.supports != nullptr &&
         (!plugin.has(ANYNPU_HOST_MEMORY) || &plugin != &host_plugin());
}

}  // namespace

void check_known_answers(const Plugin& plugin, int device) {
  if (needs_known_answers(plugin)) wrong_variants(plugin, device);
}

bool is_left_out(const Op& op, const Context& context) {
  return needs_known_answers(*context.plugin) &&
         wrong_variants(*context.plugin, context.device).contains(variant_of(op));
}

}  // namespace anynpu
