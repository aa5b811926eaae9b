#include "device/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>
#include <vector>

#include "device/streams.h"

namespace anynpu::torch_ext::device {
namespace {

// PyTorch's distributed code keeps offsets at multiples of this.
constexpr uint64_t kOffsetStep = 4;

class SeedAndOffset final : public c10::GeneratorImpl {
 public:
  explicit SeedAndOffset(c10::Device device)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { state_ = {.seed = seed}; }
  uint64_t current_seed() const override { return state_.seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(RngState), "an npu RNG state has ", sizeof(RngState),
                " bytes, but got ", state.numel());
    std::memcpy(&state_, state.data(), sizeof(RngState));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof(RngState)}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof(RngState));
    return state.getIntrusivePtr();
  }

 private:
  struct RngState {
    uint64_t seed;
    uint64_t offset;
  };

  SeedAndOffset* clone_impl() const override {
    auto* copy = new SeedAndOffset(device());
    copy->state_ = state_;
    return copy;
  }

  RngState state_{.seed = c10::default_rng_seed_val};
};

// SplitMix64's output function.
uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Seeding the CPU's Mersenne Twister keeps only 32 bits, with which two ops of one training run
// would soon draw the same numbers. So fill its whole state.
at::mt19937_data_pod twister_state(uint64_t seed, uint64_t offset) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  at::mt19937_data_pod pod{.seed_ = seed, .left_ = 1, .seeded_ = true};
  uint64_t counter = scramble(scramble(seed + kGoldenRatio) ^ offset);
  for (size_t i = 0; i < pod.state_.size(); i += 2) {
    const uint64_t bits = scramble(counter += kGoldenRatio);
    std::memcpy(&pod.state_.at(i), &bits, sizeof(bits));
  }
  return pod;
}

}  // namespace

at::Generator new_generator(c10::Device device) {
  return at::make_generator<SeedAndOffset>(resolve(device));
}

const at::Generator& default_generator(c10::Device device) {
  static const auto* const generators = [] {
    auto* all = new std::vector<at::Generator>();
    for (c10::DeviceIndex index = 0; index < count(); ++index) {
      all->push_back(new_generator({kType, index}));
    }
    return all;
  }();
  return generators->at(resolve(device).index());
}

at::Generator draw_cpu_generator(const std::optional<at::Generator>& given, c10::Device device) {
  at::Generator source = given && given->defined() ? *given : default_generator(device);
  TORCH_CHECK(source.device().type() == kType,
              "Expected a 'npu' device type for generator but "
              "found '",
              source.device().type(), "'");
  std::unique_lock lock(source.mutex());
  const uint64_t seed = source.current_seed();
  const uint64_t offset = source.get_offset();
  source.set_offset(offset + kOffsetStep);
  lock.unlock();

  // Constructing either of these would run the slow seeding, so each thread keeps its own.
  thread_local at::mt19937 engine;
  thread_local const at::Generator drawn = at::detail::createCPUGenerator();
  engine.set_data(twister_state(seed, offset));
  auto* cpu = drawn.get<at::CPUGeneratorImpl>();
  cpu->set_engine(engine);
  cpu->set_next_float_normal_sample(std::nullopt);
  cpu->set_next_double_normal_sample(std::nullopt);
  return drawn;
}

}  // namespace anynpu::torch_ext::device
